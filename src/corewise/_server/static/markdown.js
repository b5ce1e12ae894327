// Shows a model's Markdown. markdown-it only parses: its tokens become elements here, so no text is ever read as
// HTML, and nothing in it makes the browser fetch.

import { codeBlock } from "./code.js";
import { element, patchChildren } from "./dom.js";
import { formula, mathPlugin } from "./math.js";
import markdownIt from "./vendor/markdown-it.js";

const parser = markdownIt({ html: false, linkify: true }).use(mathPlugin);
parser.linkify.set({ fuzzyLink: false }); // or main.py would be a site in Paraguay
parser.validateLink = (url) => /^(https?:\/\/|mailto:)/i.test(url);

export class MarkdownView {
  #container;
  #text = "";
  #isWhole = true;
  #settledChars = 0;
  #settledBlocks = 0;

  constructor(container) {
    this.#container = container;
  }

  /**
   * While text grows, only its last two blocks are parsed again: an unfinished line may yet join the block before
   * it, but no earlier one. The finished text is parsed whole, since a link may be defined far from its use.
   */
  show(source, isGrowing) {
    const text = source.replace(/\r\n?/g, "\n");
    if (text === this.#text && (isGrowing || this.#isWhole)) return;
    if (!isGrowing || !text.startsWith(this.#text)) this.#settledChars = this.#settledBlocks = 0;
    [this.#text, this.#isWhole] = [text, !isGrowing];
    const tail = text.slice(this.#settledChars);
    const tokens = parser.parse(tail, {}).filter((token) => token.type !== "reference_definition");
    patchChildren(this.#container, [...build(tokens).childNodes], this.#settledBlocks);
    const blocks = tokens.filter((token) => token.level === 0 && token.nesting >= 0);
    if (blocks.length <= 2) return;
    this.#settledBlocks += blocks.length - 2;
    this.#settledChars += tail.split("\n", blocks.at(-2).map[0]).join("\n").length + 1;
  }
}

/** Each top-level block becomes exactly one node. */
function build(tokens, root = new DocumentFragment()) {
  const open = [root];
  for (const token of tokens) {
    const parent = open.at(-1);
    if (token.hidden) continue; // the paragraphs of a tight list
    if (token.nesting < 0) open.pop();
    else if (token.nesting > 0) open.push(opened(token, parent));
    else if (token.type === "inline") build(withCheckbox(token.children, parent), parent);
    else parent.append(...leaf(token, parent));
  }
  return root;
}

/** The tag is one of markdown-it's own, and attributes are copied one by one. */
function opened(token, parent) {
  const node = token.tag === "a" ? link(token.attrGet("href")) : element(token.tag);
  if (token.attrGet("start") !== null) node.start = token.attrGet("start");
  if (token.attrGet("style")) node.className = token.attrGet("style").replace("text-align:", "align-");
  if (token.type === "heading_open") node.ariaLevel = Math.min(6, Number(token.tag[1]) + 2); // under the turn's h2
  if (token.level === 0 && token.block) node.dir = "auto";
  parent.append(token.tag === "table" ? element("div", { className: "table" }, node) : node);
  return node;
}

function leaf(token, parent) {
  switch (token.type) {
    case "softbreak":
    case "hardbreak":
      return [element("br")];
    case "hr":
      return [element("hr")];
    case "code_inline":
      return [element("code", {}, token.content)];
    case "fence":
    case "code_block":
      return [codeBlock(token.content.replace(/\n$/, ""), token.info.trim().split(/\s/)[0])];
    case "math":
      return [formula(token.content, token.info === "display")];
    case "image": {
      // Loading it would tell its host whatever the model had put in the URL.
      const label = `Image: ${token.content || token.attrGet("src")}`;
      return [parent.closest("a") ? label : link(token.attrGet("src"), label)];
    }
    default:
      // A table's cell has no other way to break a line.
      if (!parent.closest("td, th")) return [token.content];
      return token.content.split(/<br ?\/?>/i).flatMap((line, index) => (index ? [element("br"), line] : [line]));
  }
}

/** The title shows where a link really leads. An empty destination gets past `validateLink`. */
function link(href, ...children) {
  return element("a", href ? { href, title: href, target: "_blank", rel: "noopener noreferrer" } : {}, ...children);
}

/** GitHub's task lists. */
function withCheckbox(tokens, parent) {
  const item = parent.closest("li");
  const mark = item && !item.textContent && tokens[0]?.type === "text" && /^\[([ xX])\] /.exec(tokens[0].content);
  if (!mark) return tokens;
  const isDone = mark[1] !== " ";
  const ariaLabel = isDone ? "Done" : "To do";
  parent.append(element("input", { type: "checkbox", disabled: true, defaultChecked: isDone, ariaLabel }));
  return [{ ...tokens[0], content: tokens[0].content.slice(mark[0].length) }, ...tokens.slice(1)];
}
