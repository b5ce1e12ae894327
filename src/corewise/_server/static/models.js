// The model picker, and the API key that listing models may need. The key lasts only as long as the tab.

import { ApiError, listModels } from "./api.js";
import { currentChat, updateChat } from "./chats.js";
import { byId, patchChildren } from "./dom.js";
import { showError } from "./notices.js";
import * as store from "./store.js";

const picker = byId("model");
const keyField = byId("key");
let models = [];

/** What the field holds, whether or not it was confirmed. */
export const apiKey = () => keyField.value.trim();

export const takesImages = (model) => Boolean(model?.features?.includes("vision"));

/** The chat's own model if the server has it, else the last one picked, else one that needs no loading. */
export function modelOf(chat) {
  const named = (id) => models.find((model) => model.id === id);
  return named(chat.model) ?? named(store.get("picked")?.model) ?? models.find((model) => model.loaded) ?? models[0];
}

export async function refreshModels(signal) {
  const key = apiKey();
  const listed = await listModels(key, signal).catch((error) => {
    if (error.code === "invalid_api_key") askForKey();
    throw error;
  });
  models = listed.filter(({ kind = "chat" }) => kind === "chat");
  store.session.set("key", key);
  byId("key-form").hidden = true;
  store.notify();
  if (!models.length) throw new ApiError("This server has no chat model. Get one with corewise pull.");
}

export function drawPicker() {
  const options = models.map(({ id }) => new Option(label(id), id));
  patchChildren(picker, options.length ? options : [new Option("No model", "")]);
  picker.disabled = !models.length;
  const id = modelOf(currentChat())?.id ?? "";
  if (picker.value !== id) picker.value = id;
}

/** Without the owner or folder, which is all that a phone would have room for, unless that tells two apart. */
function label(id) {
  const last = (name) => name.split("/").findLast(Boolean) ?? name;
  return models.some((other) => other.id !== id && last(other.id) === last(id)) ? id : last(id);
}

function askForKey() {
  byId("key-form").hidden = false;
  keyField.focus();
  keyField.select();
}

keyField.value = store.session.get("key") ?? "";
picker.addEventListener("change", () => {
  const model = picker.value;
  updateChat(currentChat().id, { model });
  store.put({ id: "picked", model });
  showError("");
});
