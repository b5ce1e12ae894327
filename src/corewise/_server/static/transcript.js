// The open chat's turns: drawing them, keeping the newest text in view, and what their buttons do.

import { ask, continueAnswer, questionOf, retry, runs } from "./answers.js";
import { currentChat, deleteTurn, openChat, thread, updateChat } from "./chats.js";
import { byId, isSendKey, isTouch, onAction } from "./dom.js";
import { copy, offerUndo } from "./notices.js";
import { TurnView } from "./turn.js";

// The browser may share its CPU with the model, so text is not drawn for every token, and less often if it is slow.
const MIN_DRAW_INTERVAL_MS = 50;
const REST_PER_DRAW = 8;

const transcript = byId("transcript");
const scroller = byId("scroller");
const views = []; // by position, so that a button keeps the focus when its turn changes version
let shownChatId = null;
let drawTimer = null;
let isFollowing = true;
let lastScrollTop = 0;

export function drawTranscript() {
  const chat = currentChat();
  const steps = thread(chat);
  const run = runs.get(chat.id);
  const cutIndex = steps.findIndex(({ turn }) => turn.id === chat.cut);
  const isOtherChat = chat.id !== shownChatId;
  shownChatId = chat.id;
  for (const view of views.splice(isOtherChat ? 0 : steps.length)) view.element.remove();
  steps.forEach((step, index) => {
    if (!views[index]) transcript.append((views[index] = new TurnView()).element);
    const edit = chat.edit?.turn === step.turn.id ? chat.edit.text : undefined;
    const place = { isLast: index === steps.length - 1, isCut: index === cutIndex, isLeftOut: index <= cutIndex };
    views[index].draw({ ...step, ...place, run, edit });
  });
  if (isOtherChat) followEnd();
  if (run) drawTimer ??= setTimeout(drawLiveAnswer, MIN_DRAW_INTERVAL_MS);
}

function drawLiveAnswer() {
  const run = runs.get(shownChatId);
  drawTimer = null;
  if (!run) return;
  const started = performance.now();
  if (!document.hidden) views.find((view) => view.turn.id === run.turn.id)?.drawAnswer(run.turn, run);
  void transcript.offsetHeight; // lays the text out now, so that its cost counts
  drawTimer = setTimeout(drawLiveAnswer, Math.max(MIN_DRAW_INTERVAL_MS, REST_PER_DRAW * (performance.now() - started)));
}

export function followEnd() {
  scroller.scrollTop = scroller.scrollHeight;
  lastScrollTop = scroller.scrollTop;
  setFollowing(true);
}

function setFollowing(follows) {
  isFollowing = follows;
  byId("to-end").hidden = follows;
}

// Only the reader's scrolling up stops the following. A change of size, in the text or around it, never does.
scroller.addEventListener("scroll", () => {
  if (scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8) setFollowing(true);
  else if (scroller.scrollTop < lastScrollTop) setFollowing(false);
  lastScrollTop = scroller.scrollTop;
});
const sizes = new ResizeObserver(() => isFollowing && followEnd());
for (const box of [scroller, transcript]) sizes.observe(box);
byId("to-end").addEventListener("click", () => {
  followEnd();
  scroller.focus();
});

const viewOf = (node) => views.find((view) => view.element.contains(node));
const leaveTurn = () => (isTouch() ? scroller : byId("message")).focus(); // its buttons are about to go

export function startEdit(turn) {
  if (!turn || runs.has(turn.chat)) return;
  updateChat(turn.chat, { edit: { turn: turn.id, text: turn.question } });
  views.find((view) => view.turn.id === turn.id).element.querySelector("textarea").focus();
}

function submitEdit({ turn }) {
  const question = currentChat().edit.text;
  if (!question.trim() && !turn.images.length) return;
  generating(() => ask({ ...questionOf(turn), question }, { chatChanges: { edit: null } }));
}

function cancelEdit({ turn }) {
  leaveTurn();
  updateChat(turn.chat, { edit: null });
}

function generating(start) {
  leaveTurn();
  start();
  followEnd();
}

function showVersion({ turn, versions }, step) {
  const version = versions[versions.indexOf(turn) + step];
  if (version) updateChat(turn.chat, { leaf: version.id });
}

const actions = {
  copyQuestion: ({ turn }, button) => copy(turn.question, button),
  copyAnswer: ({ turn }, button) => copy(turn.answer, button),
  copyCode: (_, button) => copy(button.closest(".code").querySelector("code").textContent, button),
  edit: ({ turn }) => startEdit(turn),
  submitEdit,
  cancelEdit,
  delete: ({ turn }) => offerUndo("Message and answer deleted", deleteTurn(turn)),
  previous: (view) => showVersion(view, -1),
  next: (view) => showVersion(view, 1),
  retry: ({ turn }) => generating(() => retry(turn)),
  continue: ({ turn }) => generating(() => continueAnswer(turn)),
  makeRoom: ({ turn }) => generating(() => retry(turn, { makeRoom: true })),
  uncut: ({ turn }) => updateChat(turn.chat, { cut: null }),
  askAfresh({ turn: { question, images } }) {
    const { model } = currentChat();
    openChat();
    generating(() => ask({ chat: currentChat().id, question, images }, { chatChanges: { model } }));
  },
};
const withView = ([name, action]) => [name, (button) => action(viewOf(button), button)];
onAction(transcript, Object.fromEntries(Object.entries(actions).map(withView)));

transcript.addEventListener("input", ({ target }) => {
  updateChat(shownChatId, { edit: { turn: viewOf(target).turn.id, text: target.value } });
});
transcript.addEventListener("keydown", (event) => {
  if (!event.target.matches("textarea")) return;
  if (isSendKey(event)) submitEdit(viewOf(event.target));
  else if (event.key === "Escape" && !event.isComposing) cancelEdit(viewOf(event.target));
  else return;
  event.preventDefault();
});
// Opening the reasoning is a wish to read it, and not to be taken past it.
transcript.addEventListener("click", ({ target }) => {
  if (target.matches("summary") && !target.parentElement.open && scroller.scrollTop) setFollowing(false);
});
