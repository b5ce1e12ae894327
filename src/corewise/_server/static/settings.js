// The settings panel, which all chats share. An empty control is not sent, so the model's own default applies.

import { byId, onAction } from "./dom.js";
import { offerUndo } from "./notices.js";
import { showPanel } from "./panels.js";
import * as store from "./store.js";

const form = byId("settings-form");
const fields = [...form.elements].filter((field) => field.name);
const saved = () => store.get("settings")?.values ?? {};
const save = (values) => store.put({ id: "settings", values });

/** False, with the fault pointed out, if a control holds something that cannot be sent. */
export function checkSettings() {
  if (!form.checkValidity()) showPanel("settings", true);
  return form.reportValidity();
}

export function systemMessages() {
  const content = saved().system;
  return content?.trim() ? [{ role: "system", content }] : [];
}

export function sampling() {
  const filled = fields.filter(({ name, value }) => name !== "system" && value !== "");
  return Object.fromEntries(filled.map(({ name, type, value }) => [name, type === "number" ? Number(value) : value]));
}

export function drawSettings() {
  for (const field of fields) {
    const value = saved()[field.name] ?? "";
    if (field.value !== value) field.value = value;
  }
  for (const slider of form.querySelectorAll("[type=range]")) {
    slider.value = slider.previousElementSibling.value || slider.defaultValue;
  }
  byId("toggle-settings").classList.toggle("changed", fields.some((field) => field.value));
}

form.addEventListener("input", ({ target }) => {
  const field = target.type === "range" ? target.previousElementSibling : target;
  save({ ...saved(), [field.name]: target.value });
});
onAction(form, {
  restore() {
    const before = saved();
    form.reset(); // also clears what a number field cannot parse
    save({});
    offerUndo("Defaults restored", () => save(before));
  },
});
