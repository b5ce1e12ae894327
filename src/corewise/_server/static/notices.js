// What the page tells its user: announcements, errors, copying, and the offer to undo.

import { byId, onAction, setText } from "./dom.js";

let undoable = []; // { text, undo }, latest last

/** For screen readers only. */
export function announce(text) {
  byId("announcement").textContent = text;
}

export function showError(text) {
  setText(byId("error"), text);
}

/** The offer has no time limit, and undoing brings back the one before. */
export function offerUndo(text, undo) {
  setUndoable([...undoable, { text, undo }]);
  announce(`${text}. Undo is available.`);
  byId("undo").focus();
}

export function dismissUndo() {
  setUndoable([]);
}

function setUndoable(offers) {
  undoable = offers;
  if (!offers.length && byId("toast").contains(document.activeElement)) byId("scroller").focus();
  byId("toast").hidden = !offers.length;
  setText(byId("toast-text"), offers.at(-1)?.text ?? "");
}

export async function copy(text, button) {
  const isCopied = await writeClipboard(text);
  if (!isCopied) return showError("The browser did not allow copying. Select the text and copy it.");
  announce("Copied");
  button.classList.add("done");
  setTimeout(() => button.classList.remove("done"), 1500);
}

/** A page that is served over plain HTTP, as to a phone on the same network, has only the older way. */
function writeClipboard(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text).then(() => true, () => false);
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  const isCopied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  return isCopied;
}

onAction(byId("toast"), {
  undo() {
    undoable.at(-1).undo();
    setUndoable(undoable.slice(0, -1));
    announce("Restored");
  },
  dismiss: dismissUndo,
});
