// Getting answers. Each chat has at most one on its way, which goes on while another chat is open.

import { ApiError, streamChat } from "./api.js";
import { addTurn, getChat, historyOf, updateChat } from "./chats.js";
import { apiKey, modelOf, refreshModels } from "./models.js";
import { announce, dismissUndo, showError } from "./notices.js";
import { checkSettings, sampling, systemMessages } from "./settings.js";
import * as store from "./store.js";

const SAVE_INTERVAL_MS = 1000;
const TOO_LONG = ["context_length_exceeded", "request_too_large"];

/** By chat id: `{ turn, controller, sentAt, savedAt, isLoading }`. `turn` grows in place, ahead of the store's. */
export const runs = new Map();

/** Whether the turn was refused, or cut off, for lack of room. */
export const isOutOfRoom = (turn) => turn.ending === "context" || TOO_LONG.includes(turn.error?.code);

/**
 * Adds a turn and answers it. An `answer` in `fields` is continued. With `makeRoom`, earlier turns are left out
 * until the rest fits.
 */
export function ask(fields, { chatChanges, makeRoom = false } = {}) {
  if (runs.has(fields.chat) || !checkSettings()) return;
  showError("");
  dismissUndo();
  const turn = addTurn(fields, chatChanges);
  const run = { turn, controller: new AbortController(), sentAt: performance.now(), savedAt: 0 };
  runs.set(turn.chat, run);
  store.notify();
  announce("Answering");
  (makeRoom ? generateInLessRoom(run) : generate(run)).then(
    (ending) => finish(run, ending),
    ({ message, code }) => finish(run, "failed", { message, code }),
  );
}

/** As a new version, unless the old one has no text to keep. */
export function retry(turn, options) {
  const reused = turn.ending && !turn.answer && !turn.reasoning && { id: turn.id, created: turn.created };
  ask({ ...questionOf(turn), ...reused }, options);
}

export function continueAnswer(turn) {
  ask({ ...questionOf(turn), answer: turn.answer, reasoning: turn.reasoning });
}

export const questionOf = ({ chat, parent, question, images }) => ({ chat, parent, question, images });

export function stop(chatId, ending = "stopped") {
  if (runs.has(chatId)) finish(runs.get(chatId), ending);
}

/** Leaves out the older half each time. The freed room then lasts, and so does the server's cached prefix. */
async function generateInLessRoom(run) {
  const { id, cut } = getChat(run.turn.chat);
  while (true) {
    const earlier = historyOf(run.turn);
    if (earlier.length) updateChat(id, { cut: earlier[Math.ceil(earlier.length / 2) - 1].id });
    try {
      return await generate(run);
    } catch (error) {
      if (!TOO_LONG.includes(error.code)) throw error;
      if (earlier.length > 1) continue;
      updateChat(id, { cut });
      run.turn.isTooLongAlone = true;
      throw error;
    }
  }
}

async function generate(run) {
  const { turn, controller: { signal } } = run;
  await refreshModels(signal); // each time, since a restarted server may hold others
  const model = modelOf(getChat(turn.chat));
  const turns = await Promise.all([...historyOf(turn), turn].map(messagesOf));
  signal.throwIfAborted();
  updateChat(turn.chat, { model: model.id });
  const fields = { model: model.id, messages: [...systemMessages(), ...turns.flat()], ...sampling() };
  if (turn.answer) fields.continue_final_message = true;
  Object.assign(turn, { model: model.id, pieces: 0, isTooLongAlone: turns.length === 1 });
  Object.assign(run, { sentAt: performance.now(), isLoading: model.loaded === false });
  if (run.isLoading) announce(`Loading ${model.id}`);
  let ending = "stop";
  for await (const { choices, usage } of streamChat(fields, apiKey(), signal)) {
    if (usage) turn.usage = usage;
    ending = choices[0]?.finish_reason ?? ending;
    addPiece(run, choices[0]?.delta ?? {});
  }
  const used = turn.usage?.prompt_tokens + turn.usage?.completion_tokens;
  return ending === "length" && used >= model.max_model_len ? "context" : ending;
}

/** Reasoning is left out: chat templates expect only the answers of earlier turns. */
async function messagesOf({ question, images, answer }) {
  const parts = (await Promise.all(images.map(store.getImage))).map((image) => {
    if (!image) throw new ApiError("An image in this chat is no longer stored. Delete its message to go on.");
    return { type: "image_url", image_url: { url: image.url } };
  });
  const content = parts.length ? [...parts, ...(question ? [{ type: "text", text: question }] : [])] : question;
  return [{ role: "user", content }, ...(answer ? [{ role: "assistant", content: answer }] : [])];
}

function addPiece(run, delta) {
  const { turn } = run;
  const reasoning = delta.reasoning_content ?? delta.reasoning;
  if (!delta.content && !reasoning) return;
  const now = performance.now();
  turn.answer += delta.content ?? "";
  turn.reasoning += reasoning ?? "";
  turn.pieces += 1;
  turn.ttftMs ??= now - run.sentAt;
  turn.decodeMs = now - run.sentAt - turn.ttftMs;
  if (now - run.savedAt < SAVE_INTERVAL_MS) return;
  run.savedAt = now;
  if (isKept(turn)) store.put(turn);
}

/** Screen readers get the answer once and whole, not token by token. */
function finish(run, ending, error) {
  const { turn } = run;
  if (runs.get(turn.chat) !== run) return;
  runs.delete(turn.chat);
  run.controller.abort();
  if (!isKept(turn)) return store.notify();
  store.put({ ...turn, ending, error });
  announce(error?.message ?? (ending === "stopped" ? "The answer stopped." : turn.answer));
}

const isKept = ({ id }) => store.get(id) && !store.get(id).deleted;

store.onChange(() => {
  for (const run of runs.values()) if (!isKept(run.turn)) finish(run, "stopped"); // another tab deleted it
});
