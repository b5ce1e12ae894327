// The list of saved chats: searching, renaming, downloading and deleting.

import { runs, stop } from "./answers.js";
import { currentChat, deleteChat, getChat, listChats, openChat, thread, titleOf, updateChat } from "./chats.js";
import { byId, element, fromTemplate, onAction, setText } from "./dom.js";
import { offerUndo } from "./notices.js";
import { uncoverChat } from "./panels.js";
import { getImage } from "./store.js";

const list = byId("chat-list");
const rows = new Map(); // by chat id

export function drawSidebar() {
  const chats = listChats();
  const openId = currentChat().id;
  const query = byId("search").value.trim().toLowerCase();
  const found = query ? chats.filter((entry) => holds(entry, query)) : chats;
  const ids = new Set(found.map(({ chat }) => chat.id));
  for (const [id, row] of rows) if (!ids.has(id) && rows.delete(id)) row.remove();
  let next = list.firstElementChild;
  for (const { chat, turns, title } of found) {
    const row = rows.get(chat.id) ?? newRow(chat.id);
    if (row === next) next = row.nextElementSibling;
    else list.insertBefore(row, next);
    const link = row.firstElementChild;
    setText(link, title);
    link.ariaCurrent = chat.id === openId ? "page" : null;
    row.classList.toggle("draft", !turns.length);
    row.classList.toggle("running", runs.has(chat.id));
  }
  setText(byId("no-chats"), found.length ? "" : query ? "No chat holds that text." : "Your chats will be listed here.");
  const open = chats.find(({ chat, turns }) => chat.id === openId && turns.length);
  document.title = open ? `${open.title} · corewise` : "corewise";
}

function holds({ chat, turns, title }, query) {
  const texts = [title, chat.draft, ...turns.flatMap((turn) => [turn.question, turn.answer])];
  return texts.some((text) => text.toLowerCase().includes(query));
}

function newRow(id) {
  const row = fromTemplate("chat-row");
  row.dataset.id = id;
  row.firstElementChild.href = `#${id}`;
  rows.set(id, row);
  return row;
}

/** The branch that is shown, as one Markdown file with its images inside. */
export async function downloadChat(chat) {
  const turns = thread(chat).map(({ turn }) => turn);
  const title = titleOf(chat, turns);
  const parts = [`# ${title}`];
  const pictures = async (ids) => (await Promise.all(ids.map(getImage))).map((image) => image && `![](${image.url})`);
  for (const { images, question, model, reasoning, answer } of turns) {
    parts.push("## You", ...(await pictures(images)), question);
    if (reasoning || answer) parts.push(`## ${model}`, reasoning && reasoning.trim().replace(/^/gm, "> "), answer);
  }
  if (chat.draft || chat.images.length) parts.push("## Draft", ...(await pictures(chat.images)), chat.draft);
  const href = URL.createObjectURL(new Blob([parts.filter(Boolean).join("\n\n"), "\n"], { type: "text/markdown" }));
  element("a", { href, download: `${title.slice(0, 50)}.md` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function rename(row) {
  const link = row.firstElementChild;
  const field = element("input", { value: link.textContent, ariaLabel: "Title", maxLength: 100 });
  field.addEventListener("keydown", (event) => {
    if (!["Enter", "Escape"].includes(event.key) || event.isComposing) return;
    event.preventDefault();
    if (event.key === "Escape") field.value = link.textContent;
    link.focus();
  });
  field.addEventListener("blur", () => {
    field.remove();
    if (field.value !== link.textContent) updateChat(row.dataset.id, { title: field.value.trim() });
  });
  row.append(field);
  field.focus();
  field.select();
}

function remove(id) {
  const wasOpen = id === currentChat().id;
  stop(id);
  const undo = deleteChat(id);
  if (wasOpen) openChat();
  offerUndo("Chat deleted", async () => {
    await undo();
    if (wasOpen) openChat(id);
  });
}

onAction(list, {
  rename: (button) => rename(button.closest("li")),
  download: (button) => downloadChat(getChat(button.closest("li").dataset.id)),
  delete: (button) => remove(button.closest("li").dataset.id),
});
list.addEventListener("click", ({ target }) => target.matches("a") && uncoverChat());
byId("search").addEventListener("input", drawSidebar);
