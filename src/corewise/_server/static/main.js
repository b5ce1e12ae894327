// Starts the page. Every part is drawn from the store, whenever this tab or another changes it.

import { retry, runs, stop } from "./answers.js";
import { currentChat, openChat, thread } from "./chats.js";
import { drawComposer, focusMessage } from "./composer.js";
import { byId, onAction, onSubmit } from "./dom.js";
import { drawPicker, refreshModels } from "./models.js";
import { announce, showError } from "./notices.js";
import { uncoverChat } from "./panels.js";
import { drawSettings } from "./settings.js";
import { downloadChat, drawSidebar } from "./sidebar.js";
import * as store from "./store.js";
import { drawTranscript } from "./transcript.js";

function draw() {
  drawSidebar();
  drawPicker();
  drawTranscript();
  drawComposer();
  drawSettings();
  byId("unsaved").hidden = !store.isFailing();
}

async function connect() {
  try {
    await refreshModels();
  } catch (error) {
    showError(error.message);
    return false;
  }
  showError("");
  return true;
}

onSubmit(byId("key-form"), async () => {
  if (!(await connect())) return;
  focusMessage();
  const last = thread(currentChat()).at(-1)?.turn;
  if (last?.error?.code === "invalid_api_key") retry(last);
});
byId("new-chat").addEventListener("click", () => {
  openChat();
  uncoverChat();
  announce("New chat");
  focusMessage();
});
onAction(byId("unsaved"), { download: () => downloadChat(currentChat()), save: store.writeRefused });
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing && !event.defaultPrevented) stop(currentChat().id);
});
document.addEventListener("visibilitychange", () => {
  if (!document.hidden && byId("key-form").hidden) connect(); // the server may have started, or have new models
});
addEventListener("hashchange", draw);
addEventListener("beforeunload", (event) => store.isFailing() && event.preventDefault());
addEventListener("pagehide", () => {
  for (const chatId of runs.keys()) stop(chatId, "failed");
  store.stashUnsaved();
});

store.onChange(draw);
draw();
document.body.classList.remove("starting");
focusMessage();
connect();
