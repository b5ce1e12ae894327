// The settings panel. A control that is left empty is not sent, so the model's own default applies.

const panel = document.getElementById("settings");
const form = document.getElementById("settings-form");
const toggle = document.getElementById("toggle-settings");
const roomForPanel = matchMedia("(min-width: 56rem)");

/** False, with the fault pointed out, if a control holds something that cannot be sent. */
export function checkSettings() {
  if (!form.checkValidity()) showPanel(true);
  return form.reportValidity();
}

export function systemMessages() {
  const content = form.elements.system.value;
  return content.trim() ? [{ role: "system", content }] : [];
}

export function sampling() {
  const filled = [...new FormData(form)].filter(([, value]) => value !== "");
  return Object.fromEntries(filled.map(([name, value]) => [name, Number(value)]));
}

/** On a narrow screen the panel takes the chat's place. */
export function uncoverChat() {
  if (!roomForPanel.matches) showPanel(false);
}

function showPanel(shown) {
  panel.hidden = !shown;
  toggle.ariaExpanded = String(shown);
}

for (const slider of form.querySelectorAll("[type=range]")) {
  const field = slider.previousElementSibling;
  slider.addEventListener("input", () => (field.value = slider.value));
  field.addEventListener("input", () => (slider.value = field.value || slider.defaultValue));
}
toggle.addEventListener("click", () => showPanel(panel.hidden));
roomForPanel.addEventListener("change", () => showPanel(roomForPanel.matches));
showPanel(roomForPanel.matches);
