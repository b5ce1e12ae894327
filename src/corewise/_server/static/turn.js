// One question and its answer, with the speed at which the answer reaches this browser.

import { showText } from "./text.js";

const ENDINGS = { length: "Cut off at the token limit", stopped: "Stopped", failed: "Interrupted" };

export class Turn {
  element = document.getElementById("turn").content.firstElementChild.cloneNode(true);
  answer = "";
  #reasoning = "";
  #finishReason = null;
  #usage = null;
  #pieces = 0;
  #sentAt = performance.now();
  #firstAt = null;
  #lastAt = null;

  constructor(question) {
    this.question = question;
    this.element.ariaBusy = "true";
    this.#part(".question").textContent = question;
    this.#part(".copy").addEventListener("click", (event) => this.#copy(event.target));
  }

  /** Reasoning is left out: chat templates expect only the answers of earlier turns. */
  get messages() {
    return [{ role: "user", content: this.question }, { role: "assistant", content: this.answer }];
  }

  get isEmpty() {
    return this.#pieces === 0;
  }

  startClock() {
    this.#sentAt = performance.now();
  }

  add({ choices: [choice], usage }) {
    this.#usage = usage ?? this.#usage;
    this.#finishReason = choice?.finish_reason ?? this.#finishReason;
    const answer = choice?.delta.content ?? "";
    const reasoning = choice?.delta.reasoning_content ?? choice?.delta.reasoning ?? "";
    if (!answer && !reasoning) return;
    if (answer && !this.answer) this.#part(".reasoning").open = false;
    this.answer += answer;
    this.#reasoning += reasoning;
    this.#pieces += 1;
    this.#lastAt = performance.now();
    this.#firstAt ??= this.#lastAt;
  }

  /** `reason` is "stopped" or "failed" if the server did not end the answer itself. */
  finish(reason = this.#finishReason) {
    this.draw();
    this.element.ariaBusy = "false";
    this.#part(".ending").textContent = ENDINGS[reason] ?? (this.answer ? "" : "The answer is empty");
    this.#part(".copy").hidden = !(this.answer && navigator.clipboard); // absent over plain HTTP
    if (this.isEmpty) this.#figure(".ttft", null);
  }

  draw() {
    this.#part(".reasoning").hidden = !this.#reasoning.trim();
    showText(this.#part(".reasoning p"), this.#reasoning.trim());
    showText(this.#part(".answer"), this.answer);
    this.#drawFigures();
  }

  /** A piece can hold several tokens, so counts are marked as estimates until the server gives its own. */
  #drawFigures() {
    const tokens = this.#usage?.completion_tokens ?? this.#pieces;
    const about = this.#usage ? "" : "~";
    const waitMs = (this.#firstAt ?? performance.now()) - this.#sentAt;
    const rate = (1000 * (tokens - 1)) / (this.#lastAt - this.#firstAt);
    const cached = this.#usage?.prompt_tokens_details?.cached_tokens;
    this.#figure(".ttft", waitMs < 1000 ? `${waitMs.toFixed(0)} ms` : `${(waitMs / 1000).toFixed(1)} s`);
    this.#figure(".rate", this.#lastAt > this.#firstAt ? about + rate.toFixed(1) : null);
    this.#figure(".count", tokens ? about + tokens : null);
    this.#figure(".cached", cached ? `${cached} of ${this.#usage.prompt_tokens}` : null);
  }

  #figure(selector, value) {
    this.#part(selector).hidden = value === null;
    this.#part(`${selector} b`).textContent = value;
  }

  async #copy(button) {
    const copied = navigator.clipboard.writeText(this.answer);
    button.textContent = await copied.then(() => "Copied", () => "Not copied");
    setTimeout(() => (button.textContent = "Copy"), 1500);
  }

  #part(selector) {
    return this.element.querySelector(selector);
  }
}
