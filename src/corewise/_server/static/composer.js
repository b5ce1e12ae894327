// The message field and its attachments. Both are a view of the open chat's draft.

import { ask, runs, stop } from "./answers.js";
import { currentChat, detachImage, getChat, thread, updateChat } from "./chats.js";
import { byId, fromTemplate, isSendKey, isTouch, onAction, onSubmit, setGrowing, setText } from "./dom.js";
import { readImage, showImages } from "./images.js";
import { modelOf, takesImages } from "./models.js";
import { announce, showError } from "./notices.js";
import * as store from "./store.js";
import { followEnd, startEdit } from "./transcript.js";

const message = byId("message");
let attaching = Promise.resolve(); // files are read in order, and sending waits for them
let failedFiles = 0;

export function drawComposer() {
  const chat = currentChat();
  const model = modelOf(chat);
  const isRunning = runs.has(chat.id);
  setGrowing(message, chat.draft);
  showImages(byId("attachments"), chat.images, (image, id) => {
    const attachment = fromTemplate("attachment");
    attachment.prepend(image);
    attachment.dataset.id = id;
    return attachment;
  });
  if (!isRunning && document.activeElement === byId("stop")) focusMessage();
  byId("stop").hidden = !isRunning;
  byId("send").classList.toggle("idle", isRunning || !(chat.draft.trim() || chat.images.length));
  byId("attach").hidden = !takesImages(model);
  const usage = thread(chat).findLast(({ turn }) => turn.usage)?.turn.usage;
  const [used, size] = [usage?.prompt_tokens + usage?.completion_tokens, model?.max_model_len];
  setText(byId("context"), used && size ? `${used.toLocaleString("en")} of ${size.toLocaleString("en")} tokens` : "");
}

/** Not on a touch screen, where the keyboard would cover the answer. */
export function focusMessage() {
  if (!isTouch()) message.focus();
}

async function send() {
  const { id } = currentChat();
  focusMessage();
  const failedBefore = failedFiles;
  await attaching;
  if (failedFiles > failedBefore) return; // the message would go without an image that it was meant to have
  const chat = getChat(id);
  if (!chat.draft.trim() && !chat.images.length) return;
  if (chat.images.length && !checkImages(chat)) return;
  const parent = thread(chat).at(-1)?.turn.id;
  ask({ chat: id, parent, question: chat.draft, images: chat.images }, { chatChanges: { draft: "", images: [] } });
  followEnd();
  navigator.storage?.persist(); // or a browser that is short of disk may evict the chats
}

function checkImages(chat) {
  const model = modelOf(chat);
  if (model && !takesImages(model)) showError(`${model.id} takes no images. Choose a model that does.`);
  return !model || takesImages(model);
}

function attach(files) {
  const chat = currentChat();
  if (!checkImages(chat)) return;
  showError("");
  for (const file of files) {
    attaching = attaching.then(() => attachFile(chat.id, file)).catch((error) => {
      failedFiles += 1;
      showError(error.message);
    });
  }
}

async function attachFile(chatId, file) {
  const image = { id: store.newId("image"), name: file.name, url: await readImage(file) };
  store.put(image);
  updateChat(chatId, { images: [...getChat(chatId).images, image.id] });
  announce(`Attached ${file.name}`);
}

onSubmit(byId("composer"), send);
onAction(byId("composer"), {
  stop: () => stop(currentChat().id),
  attach: () => byId("files").click(),
  detach(button) {
    detachImage(currentChat(), button.parentElement.dataset.id);
    focusMessage();
  },
});
onAction(byId("examples"), {
  example({ textContent }) {
    const { id, draft } = currentChat();
    updateChat(id, { draft: [draft, textContent].filter(Boolean).join("\n\n") });
    send();
  },
});
message.addEventListener("input", () => updateChat(currentChat().id, { draft: message.value }));
message.addEventListener("keydown", (event) => {
  if (isSendKey(event)) send();
  else if (event.key === "ArrowUp" && !message.value) startEdit(thread(currentChat()).at(-1)?.turn);
  else return;
  event.preventDefault();
});

byId("files").addEventListener("change", ({ target }) => {
  attach([...target.files]);
  target.value = ""; // or the same file could not be picked again
});
document.addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  // Office programs put a picture of the copied text beside it.
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attach([...files]);
});
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault(); // or the browser would leave the page to show the file
    byId("composer").classList.toggle("dropping", type === "dragover");
    if (type === "drop") attach([...event.dataTransfer.files]);
  });
}
