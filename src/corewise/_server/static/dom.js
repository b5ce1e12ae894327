// Building and updating elements. Strings only ever become text nodes: the page's policy forbids parsing HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function fromTemplate(id) {
  return document.importNode(byId(id).content.firstElementChild, true);
}

/** Leaves equal text alone, which keeps the selection and does not wake a screen reader. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Sets a textarea inside a `.growing` box, whose hidden copy of the text gives both their height. */
export function setGrowing(textarea, text) {
  if (textarea.value !== text) textarea.value = text;
  textarea.parentElement.dataset.text = text.slice(0, 5000);
}

/** Makes `parent`'s children from `start` on equal to `nodes`. Those that stay keep their selection and focus. */
export function patchChildren(parent, nodes, start = 0) {
  const shown = [...parent.childNodes].slice(start);
  nodes.forEach((node, index) => (shown[index] ? patch(shown[index], node) : parent.append(node)));
  for (const extra of shown.slice(nodes.length)) extra.remove();
}

function patch(shown, node) {
  if (shown.isEqualNode(node)) return;
  if (shown instanceof Text && node instanceof Text && node.data.startsWith(shown.data)) {
    shown.appendData(node.data.slice(shown.length));
  } else if (shown instanceof Element && shown.cloneNode().isEqualNode(node.cloneNode())) {
    patchChildren(shown, [...node.childNodes]);
  } else shown.replaceWith(node);
}

export function onSubmit(form, action) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}

/** Runs `actions[name]` for a click on a button with that `data-action` inside `container`. */
export function onAction(container, actions) {
  container.addEventListener("click", (event) => {
    const button = event.target.closest("[data-action]");
    // The second click of a double click would hit whatever the first has moved under the pointer.
    if (!button || (event.detail > 1 && !("repeats" in button.dataset))) return;
    actions[button.dataset.action]?.(button);
  });
}

export const isTouch = () => matchMedia("(pointer: coarse)").matches;

/** Enter also confirms an input method's word (229 in Safari), and a touch keyboard has no Shift+Enter. */
export function isSendKey(event) {
  return event.key === "Enter" && !(event.shiftKey || event.isComposing || event.keyCode === 229 || isTouch());
}
