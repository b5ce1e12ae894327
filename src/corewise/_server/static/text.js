// Shows a model's text. Code, bold and headings get a style, but every character stays a text node:
// nothing is parsed as HTML, and nothing becomes a link or an image.

// Each is an element's name, and a pattern of three groups: opening mark, content, closing mark.
const STYLES = [
  ["pre", /(^ *```[^`\n]*\n)([^]*?)(^ *``` *$\n{0,2}|(?![^]))/],
  ["code", /(`)([^`\n]+)(`)/],
  ["strong", /((?<![\w*])\*\*)([^\s*`][^*`\n]*)(\*\*(?!\w))/],
  ["strong", /(^#{2,6} )([^*`\n]+$)()/],
];
const STYLED = new RegExp(STYLES.map(([, pattern]) => pattern.source).join("|"), "gm");

/** Replaces only the nodes that changed, so that a selection survives while text streams in. */
export function showText(container, text) {
  const nodes = [...textNodes(text)];
  nodes.forEach((node, index) => {
    const shown = container.childNodes[index];
    if (!shown) container.append(node);
    else if (shown instanceof Text && node instanceof Text && node.data.startsWith(shown.data)) {
      shown.appendData(node.data.slice(shown.length));
    } else if (!shown.isEqualNode(node)) shown.replaceWith(node);
  });
  while (container.childNodes.length > nodes.length) container.lastChild.remove();
}

function* textNodes(text) {
  let end = 0;
  for (const match of text.matchAll(STYLED)) {
    const style = STYLES.findIndex((_, index) => match[1 + 3 * index] !== undefined);
    const [opening, content, closing] = match.slice(1 + 3 * style);
    const element = document.createElement(STYLES[style][0]);
    element.append(hiddenMark(opening), content, hiddenMark(closing));
    yield new Text(text.slice(end, match.index));
    yield element;
    end = match.index + match[0].length;
  }
  yield new Text(text.slice(end));
}

function hiddenMark(textContent) {
  return Object.assign(document.createElement("span"), { textContent, hidden: true });
}
