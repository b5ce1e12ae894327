// The two side panels. On a narrow screen, one at a time takes the chat's place.

import { byId } from "./dom.js";

const PANELS = ["chats", "settings"];
const isWide = matchMedia("(min-width: 60rem)");

export function showPanel(id, shown) {
  if (shown) uncoverChat();
  byId(id).hidden = !shown;
  byId(`toggle-${id}`).ariaExpanded = String(shown);
}

export function uncoverChat() {
  if (!isWide.matches) for (const id of PANELS) showPanel(id, false);
}

function reset() {
  uncoverChat();
  showPanel("chats", isWide.matches);
}

for (const id of PANELS) byId(`toggle-${id}`).addEventListener("click", () => showPanel(id, byId(id).hidden));
isWide.addEventListener("change", reset);
reset();
