// A chat is a tree of turns, each a question and its answer. An edit or a retry adds a sibling, so it destroys
// nothing, and two tabs that answer at once write different records.
//
//   chat: { id, updated, title, model, draft, images, edit: { turn, text }, leaf, cut }
//   turn: { id, chat, parent, created, question, images, answer, reasoning, model, ending, error, usage, ... }
//
// `images` are ids. `leaf` picks the branch that is shown, and `cut` is the last turn that the model is not sent.

import * as store from "./store.js";

/** The open chat is named in the URL, so each tab has its own and a reload returns to it. */
export function currentChat() {
  if (!/^#chat-\w+$/.test(location.hash)) history.replaceState(null, "", `#${store.newId("chat")}`);
  return getChat(location.hash.slice(1));
}

export function openChat(id = store.newId("chat")) {
  history.pushState(null, "", `#${id}`);
  store.notify();
}

export function getChat(id) {
  return store.get(id) ?? { id, updated: Date.now(), draft: "", images: [] };
}

export function updateChat(id, changes) {
  store.put({ ...getChat(id), ...changes });
}

/** The chats that hold anything, newest first, as `{ chat, turns, title }`. */
export function listChats() {
  const turnsByChat = Map.groupBy(store.all("turn").filter((turn) => !turn.deleted), (turn) => turn.chat);
  return store
    .all("chat")
    .map((chat) => ({ chat, turns: turnsByChat.get(chat.id) ?? [] }))
    .filter(({ chat, turns }) => turns.length || chat.draft.trim() || chat.images.length)
    .map(({ chat, turns }) => ({ chat, turns, title: titleOf(chat, turns) }))
    .sort((a, b) => b.chat.updated - a.chat.updated);
}

export function titleOf(chat, turns) {
  const first = turns.reduce((oldest, turn) => (turn.created < oldest.created ? turn : oldest), turns[0]);
  const text = chat.title || (first?.question ?? chat.draft);
  return text.trimStart().slice(0, 100).replace(/\s+/g, " ").trim() || "Image";
}

/** The branch that is shown: each turn, with all its `versions` in order of age. */
export function thread(chat) {
  const turns = new Map(turnsOf(chat.id).map((turn) => [turn.id, turn]));
  const parentOf = (turn) => {
    do turn = turns.get(turn.parent);
    while (turn?.deleted);
    return turn;
  };
  const kept = [...turns.values()].filter((turn) => !turn.deleted).sort((a, b) => a.created - b.created);
  const children = Map.groupBy(kept, parentOf);
  const chosen = new Set();
  for (let turn = turns.get(chat.leaf); turn; turn = parentOf(turn)) chosen.add(turn);
  const steps = [];
  for (let versions = children.get(undefined); versions; versions = children.get(steps.at(-1).turn)) {
    steps.push({ turn: versions.find((turn) => chosen.has(turn)) ?? versions.at(-1), versions });
  }
  return steps;
}

/** The turns that the model is sent before `turn`. */
export function historyOf(turn) {
  const { cut } = getChat(turn.chat);
  const earlier = [];
  for (let each = store.get(turn.parent); each && (each.id !== cut || each.deleted); each = store.get(each.parent)) {
    if (!each.deleted) earlier.push(each);
  }
  return earlier.reverse();
}

/** Adds a turn and shows its branch. `chatChanges` are written with it, so a draft is never lost halfway. */
export function addTurn(fields, chatChanges = {}) {
  const turn = { id: store.newId("turn"), created: Date.now(), answer: "", reasoning: "", ...fields };
  store.put(turn, { ...getChat(turn.chat), ...chatChanges, leaf: turn.id, updated: Date.now() });
  return turn;
}

// Each of these returns a function that undoes it.

/** The turn's place in the tree stays, so that later turns keep theirs. */
export function deleteTurn(turn) {
  const { id, chat, parent, created } = turn;
  return replace([turn], [{ id, chat, parent, created, deleted: true }]);
}

export function deleteChat(id) {
  const before = [getChat(id), ...turnsOf(id)];
  return replace(before, before.map(removal));
}

export function detachImage(chat, image) {
  return replace([chat], [{ ...chat, images: chat.images.filter((id) => id !== image) }]);
}

/** Also frees the images that only `before` used. They are read first, for the undo. */
function replace(before, after) {
  store.put(...after);
  const imagesOf = (records) => records.flatMap((record) => record.images ?? []);
  const used = new Set(imagesOf([...store.all("chat"), ...store.all("turn")]));
  const unused = [...new Set(imagesOf(before))].filter((id) => !used.has(id));
  const images = Promise.all(unused.map(store.getImage));
  store.put(...unused.map((id) => removal({ id })));
  return async () => store.put(...(await images).filter(Boolean), ...before);
}

const removal = ({ id }) => ({ id, removed: true });
const turnsOf = (chatId) => store.all("turn").filter((turn) => turn.chat === chatId);
