// The conversation: sending, stopping, errors, and the API key, which lives only as long as the page.

import { modelName, streamChat } from "./api.js";
import { checkSettings, sampling, systemMessages, uncoverChat } from "./settings.js";
import { Turn } from "./turn.js";

const DRAW_INTERVAL_MS = 50; // not every token: the browser may share its CPU with the model
const byId = (id) => document.getElementById(id);
const message = byId("message");
const scroller = byId("scroller");

let turns = [];
let key = "";
let running = null; // the AbortController of the answer on its way

async function send() {
  if (running || !message.value.trim() || !checkSettings()) return;
  const turn = new Turn(message.value);
  setMessage("");
  setRunning(new AbortController());
  byId("transcript").append(turn.element);
  scroller.scrollTop = scroller.scrollHeight;
  const drawing = setInterval(() => followingEnd(() => turn.draw()), DRAW_INTERVAL_MS);
  const failure = await receive(turn, running.signal).catch((error) => error);
  const stopped = running.signal.aborted;
  clearInterval(drawing);
  setRunning(null);
  if (!turn.element.isConnected) return; // a new chat has begun
  if (failure && turn.isEmpty) withdraw(turn);
  else keep(turn, failure && (stopped ? "stopped" : "failed"));
  if (failure && !stopped) showError(failure);
}

async function receive(turn, signal) {
  const model = await connect(signal); // each time, since a restarted server may hold another model
  const history = turns.flatMap((earlier) => earlier.messages);
  const messages = [...systemMessages(), ...history, { role: "user", content: turn.question }];
  announce("Answering");
  turn.startClock();
  for await (const chunk of streamChat({ model, messages, ...sampling() }, key, signal)) turn.add(chunk);
}

/** Screen readers get the answer once and whole, not token by token. */
function keep(turn, reason) {
  turns.push(turn);
  followingEnd(() => turn.finish(reason));
  announce(reason ? `The answer ${reason}.` : turn.answer);
}

/** A question that got no answer goes back to be edited or sent again. */
function withdraw(turn) {
  turn.element.remove();
  setMessage([turn.question, message.value].filter(Boolean).join("\n\n"));
  announce("Your message is back in the message field.");
}

function newChat() {
  running?.abort();
  turns = [];
  byId("transcript").replaceChildren();
  byId("error").textContent = "";
  announce("New chat");
  uncoverChat();
  message.focus();
}

async function connect(signal) {
  byId("error").textContent = "";
  const name = await modelName(key, signal);
  byId("model").textContent = name;
  byId("key-form").hidden = true;
  document.title = `${name} · corewise`;
  return name;
}

function showError(error) {
  if (error.status !== 401) {
    byId("error").textContent = error.message;
    return;
  }
  byId("error").textContent = key ? "That API key was not accepted." : "This server needs an API key.";
  byId("key-form").hidden = false;
  byId("key").focus();
  byId("key").select();
}

function announce(text) {
  byId("announcement").textContent = text;
}

function setRunning(controller) {
  running = controller;
  if (document.activeElement.matches("#send, #stop")) message.focus();
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
}

function setMessage(text) {
  message.value = text;
  fitMessage();
}

function fitMessage() {
  message.style.height = "auto";
  message.style.height = `${message.scrollHeight}px`;
}

/** Keeps the newest text in view, unless the reader has scrolled up. */
function followingEnd(change) {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
  change();
  if (atEnd) scroller.scrollTop = scroller.scrollHeight;
}

function onSubmit(id, action) {
  byId(id).addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}

onSubmit("composer", send);
onSubmit("key-form", () => {
  key = byId("key").value.trim();
  connect().then(() => message.focus(), showError);
});
message.addEventListener("input", fitMessage);
message.addEventListener("keydown", (event) => {
  // Enter also confirms an input method's word, and a touch keyboard has no Shift+Enter.
  const typing = event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches;
  if (event.key !== "Enter" || typing) return;
  event.preventDefault();
  send();
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing) running?.abort();
});
byId("stop").addEventListener("click", () => running?.abort());
byId("new-chat").addEventListener("click", newChat);
for (const example of byId("examples").children) {
  example.addEventListener("click", () => {
    setMessage([message.value, example.textContent].filter(Boolean).join("\n\n"));
    message.focus();
    send();
  });
}
connect().catch(showError);
