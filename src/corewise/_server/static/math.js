// TeX between $, $$, \( \) or \[ \]: two rules for markdown-it, and MathML by Temml, which index.html loads.

import { element } from "./dom.js";

const MAX_LINES = 100;
const CLOSERS = { $$: "$$", "\\[": "\\]" };
// Lengths are bounded so that unclosed marks take linear time. Prices and shell variables must stay text, so a
// single $ hugs its formula and no word follows, or else the formula holds something that prose would not.
const INLINE = [
  [/\$\$([^`]{1,2000}?)\$\$/y, "display"],
  [/\\\[([^`]{1,2000}?)\\\]/y, "display"],
  [/\\\(([^`]{1,2000}?)\\\)/y, "inline"],
  [/(?<![\w$])\$(?!\s)([^$`\n]{1,500})(?<![\s\\])\$(?![\w{(])/y, "inline"],
  [/\$ ([a-zA-Z]|(?=[^$\n]{0,500}[\\^_=])[^$`\n]{1,500}) \$(?!\w)/y, "inline"],
];

export function mathPlugin(parser) {
  parser.inline.ruler.before("escape", "math", inlineRule);
  parser.block.ruler.before("fence", "math", blockRule, { alt: ["paragraph", "blockquote", "list"] });
}

function inlineRule(state, silent) {
  if (!"$\\".includes(state.src[state.pos])) return false;
  for (const [pattern, info] of INLINE) {
    pattern.lastIndex = state.pos;
    const match = pattern.exec(state.src);
    if (!match || pattern.lastIndex > state.posMax) continue;
    if (!silent) Object.assign(state.push("math", "", 0), { content: match[1], info });
    state.pos = pattern.lastIndex;
    return true;
  }
  return false;
}

/** Without this, a formula's line that starts with "+" or is "=" would make a list or a heading. */
function blockRule(state, first, end, silent) {
  const line = (index) => state.src.slice(state.bMarks[index] + state.tShift[index], state.eMarks[index]).trimEnd();
  const closer = CLOSERS[line(first).slice(0, 2)];
  if (!closer) return false;
  const lines = [];
  for (let index = first; index < Math.min(end, first + MAX_LINES) && !state.isEmpty(index); index++) {
    const text = line(index).slice(index === first ? 2 : 0);
    lines.push(text);
    if (!text.includes(closer)) continue;
    if (text.indexOf(closer) !== text.length - 2) return false;
    if (silent) return true;
    state.line = index + 1;
    const content = lines.join("\n").slice(0, -2);
    Object.assign(state.push("math", "", 0), { content, info: "display", map: [first, state.line] });
    return true;
  }
  return false;
}

/** Untrusted, Temml refuses \href, \includegraphics, \style and the like. What it cannot read stays as written. */
export function formula(tex, isDisplay) {
  const box = element("span", { className: isDisplay ? "math display" : "math" });
  try {
    temml.render(tex, box, { displayMode: isDisplay, throwOnError: true, trust: false, maxSize: [20, 200] });
  } catch {
    return element("code", {}, tex);
  }
  for (const node of box.querySelectorAll("[id], [href]")) {
    for (const name of ["id", "href"]) node.removeAttribute(name); // \label and \ref could name the page's own
  }
  return box;
}
