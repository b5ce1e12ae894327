// Shows one question and its answer, with the speed at which the answer reached this browser.

import { isOutOfRoom } from "./answers.js";
import { fromTemplate, setGrowing, setText } from "./dom.js";
import { showImages } from "./images.js";
import { MarkdownView } from "./markdown.js";

const ENDINGS = {
  length: "Cut off at the token limit",
  context: "Cut off at the end of the context",
  stopped: "Stopped",
  failed: "Interrupted",
};

const duration = (ms) => (ms < 1000 ? `${ms.toFixed(0)} ms` : `${(ms / 1000).toFixed(1)} s`);

export class TurnView {
  element = fromTemplate("turn");
  turn;
  versions;
  #answer = new MarkdownView(this.#part(".answer"));
  #reasoning = new MarkdownView(this.#part(".reasoning .markdown"));
  #state = [];
  #isThinking = false;

  constructor() {
    this.#part(".reasoning").addEventListener("toggle", () => this.#drawReasoning(this.turn));
  }

  /** `run` is the chat's answer on its way, if any. `edit` is this question's new text while it is edited. */
  draw({ turn, versions, run, edit, isLast, isCut, isLeftOut }) {
    const state = [turn, versions.indexOf(turn), versions.length, run, edit, isLast, isCut, isLeftOut];
    [this.turn, this.versions] = [turn, versions];
    if (state.every((value, index) => value === this.#state[index])) return;
    this.#state = state;
    const isLive = run?.turn.id === turn.id;
    this.element.ariaBusy = String(isLive);
    this.element.classList.toggle("left-out", isLeftOut);
    this.#show(".cut", isCut);
    this.#drawQuestion(turn, edit);
    this.#drawEnding(turn, isLive, isLast && !run);
    for (const button of this.element.querySelectorAll("[data-changes-chat]")) button.disabled = Boolean(run);
    this.#show(".versions", versions.length > 1);
    this.#text(".versions span", `${versions.indexOf(turn) + 1} / ${versions.length}`);
    this.#part("[data-action=previous]").ariaDisabled = String(turn === versions[0]);
    this.#part("[data-action=next]").ariaDisabled = String(turn === versions.at(-1));
    if (isLive) this.drawAnswer(run.turn, run);
    else this.drawAnswer(turn);
  }

  drawAnswer(turn, run) {
    const isThinking = Boolean(run && turn.reasoning && !turn.answer.trim());
    if (isThinking !== this.#isThinking) this.#part(".reasoning").open = this.#isThinking = isThinking;
    this.#show(".reasoning", turn.reasoning.trim());
    this.#text(".reasoning summary", isThinking ? "Thinking…" : "Reasoning");
    this.#drawReasoning(turn);
    this.#answer.show(turn.answer, !turn.ending);
    const waitedS = run && !turn.pieces ? Math.floor((performance.now() - run.sentAt) / 1000) : null;
    this.#show(".waiting", waitedS !== null);
    this.#text(".waiting span", run?.isLoading ? `Loading ${turn.model}…` : "Waiting for the first token…");
    this.#text(".waiting time", waitedS ? `${waitedS} s` : "");
    this.#drawFigures(turn);
  }

  #drawReasoning(turn) {
    if (this.#part(".reasoning").open) this.#reasoning.show(turn.reasoning, !turn.ending);
  }

  #drawQuestion(turn, edit) {
    showImages(this.#part(".images"), turn.images);
    this.#text(".question", turn.question);
    this.#show(".question", turn.question && edit === undefined);
    this.#show(".asked .actions", edit === undefined);
    this.#show(".editor", edit !== undefined);
    setGrowing(this.#part(".editor textarea"), edit ?? "");
  }

  /** A turn with no ending is being answered in another tab, or was when its tab crashed. */
  #drawEnding(turn, isLive, isOpenEnd) {
    const hasText = Boolean(turn.answer || turn.reasoning);
    const isFull = isOutOfRoom(turn);
    const canMakeRoom = isFull && !turn.isTooLongAlone;
    let ending = ENDINGS[turn.ending] ?? (turn.answer ? "" : "The answer is empty");
    if (!turn.ending) ending = isLive ? "" : "Unfinished";
    if (turn.error && !hasText) ending = "Not answered";
    let cause = turn.error?.message ?? "";
    if (canMakeRoom) cause = "This chat has grown too long for the model.";
    else if (isFull && turn.error) cause = `This message is too long even by itself. ${cause}`;
    this.#show(".outcome", ending);
    this.#part(".outcome").classList.toggle("failed", Boolean(turn.error));
    this.#text(".ending", ending);
    this.#text(".cause", cause);
    this.#show("[data-action=makeRoom]", isOpenEnd && canMakeRoom);
    this.#show("[data-action=askAfresh]", isOpenEnd && canMakeRoom);
    this.#show("[data-action=continue]", isOpenEnd && !isFull && turn.ending && turn.answer);
    this.#show(".outcome [data-action=retry]", !canMakeRoom);
    this.#show("footer [data-action=retry]", !ending || canMakeRoom);
    this.#show("[data-action=copyAnswer]", turn.answer);
    this.#show("footer .actions", !isLive);
  }

  /** A piece can hold several tokens, so counts are marked as estimates until the server gives its own. */
  #drawFigures({ model, usage, pieces, ttftMs, decodeMs }) {
    const tokens = usage?.completion_tokens ?? pieces;
    const about = usage ? "" : "~";
    const cached = usage?.prompt_tokens_details?.cached_tokens;
    const figures = {
      ".by": pieces && model,
      ".rate": decodeMs && `${about}${((1000 * (tokens - 1)) / decodeMs).toFixed(1)} tokens/s`,
      ".ttft": ttftMs && `${duration(ttftMs)} to first token`,
      ".count": tokens && `${about}${tokens} generated`,
      ".cached": cached && `${cached} of ${usage.prompt_tokens} prompt tokens cached`,
    };
    for (const [selector, text] of Object.entries(figures)) this.#text(selector, text || "");
  }

  #show(selector, isShown) {
    this.#part(selector).hidden = !isShown;
  }

  #text(selector, text) {
    setText(this.#part(selector), text);
  }

  #part(selector) {
    return this.element.querySelector(selector);
  }
}
