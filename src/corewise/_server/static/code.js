// Code blocks, coloured by highlight.js.

import { element, fromTemplate } from "./dom.js";
import hljs from "./vendor/highlight.js";

const MAX_COLOURED_CHARS = 30_000;

export function codeBlock(code, language) {
  const block = fromTemplate("code-block");
  const isColoured = code.length <= MAX_COLOURED_CHARS && hljs.getLanguage(language);
  block.querySelector(".language").append(language);
  // The public result is a string of HTML, which the page may not parse. `_emitter` holds the tree behind it.
  block.querySelector("code").append(isColoured ? coloured(hljs.highlight(code, { language })._emitter.root) : code);
  return block;
}

function coloured(node) {
  if (typeof node === "string") return node;
  const span = element("span", { className: node.scope ? `hl-${node.scope.split(".")[0]}` : "" });
  for (const child of node.children) span.append(coloured(child));
  return span;
}
