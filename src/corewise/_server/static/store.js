// All that the page remembers, as records in IndexedDB. Each tab holds them in memory, apart from images, and
// tells the other tabs of its changes. Records are small and never mutated, and the later `stamp` wins.

const NAME = `corewise:${new URL(".", location).pathname}`;

const records = new Map(); // removed ones stay as markers, so that an older copy cannot return
const unsaved = new Map(); // being written, or refused
const refused = new Set(); // ids
const listeners = [];
const otherTabs = new BroadcastChannel(NAME);
let database = null;

export function newId(kind) {
  const [high, low] = crypto.getRandomValues(new Uint32Array(2)); // randomUUID is absent over plain HTTP
  return `${kind}-${high.toString(36)}${low.toString(36)}`;
}

export function get(id) {
  const record = records.get(id);
  return record?.removed ? undefined : record;
}

export function all(kind) {
  return [...records.values()].filter((record) => !record.removed && record.id.startsWith(`${kind}-`));
}

export async function getImage(id) {
  const record = unsaved.get(id) ?? (await result(database?.transaction("images").objectStore("images").get(id)));
  return record?.removed ? undefined : record;
}

/** `{ id, removed: true }` deletes a record. */
export function put(...changes) {
  const stamp = ({ id }) => Math.max(Date.now(), (records.get(id)?.stamp ?? 0) + 1);
  publish(changes.map((record) => ({ ...record, stamp: stamp(record) })));
}

export function onChange(listener) {
  listeners.push(listener);
}

export function notify() {
  for (const listener of listeners) listener();
}

/** Whether some changes exist only in this tab, because storage is full or switched off. */
export const isFailing = () => refused.size > 0;

/** For a page that is going away. Session storage is written at once, and has a quota of its own. */
export function stashUnsaved() {
  const waiting = [...unsaved.values()];
  if (!session.set("unsaved", waiting)) session.set("unsaved", waiting.filter((record) => !isImage(record)));
}

/** Values that survive a reload, but not the tab. Browsers throw if it is full or blocked. */
export const session = {
  get(name) {
    try {
      return JSON.parse(sessionStorage.getItem(`${NAME}${name}`));
    } catch {
      return null;
    }
  },
  set(name, value) {
    try {
      sessionStorage.setItem(`${NAME}${name}`, JSON.stringify(value));
      return true;
    } catch {
      return false;
    }
  },
};

const isImage = (record) => record.id.startsWith("image-");
const isNewer = (record) => record.stamp > (records.get(record.id)?.stamp ?? 0);

function publish(changes) {
  const shared = changes.filter((record) => !isImage(record));
  for (const record of shared) records.set(record.id, record);
  for (const record of changes) unsaved.set(record.id, record);
  write(changes);
  otherTabs.postMessage(shared);
  notify();
}

function receive(changes) {
  for (const record of changes.filter(isNewer)) {
    records.set(record.id, record);
    unsaved.delete(record.id);
    refused.delete(record.id);
  }
}

async function write(changes) {
  const wasFailing = isFailing();
  const isSaved = await transact(changes).then(() => true, () => false);
  for (const { id } of changes.filter((record) => unsaved.get(record.id) === record)) {
    if (isSaved) unsaved.delete(id);
    refused[isSaved ? "delete" : "add"](id);
  }
  if (isSaved && changes.some((record) => record.removed)) writeRefused();
  if (isFailing() !== wasFailing) notify();
}

/** One by one, so that an image that does not fit holds back no text. */
export function writeRefused() {
  for (const id of refused) write([unsaved.get(id)]);
}

function transact(changes) {
  return new Promise((resolve, reject) => {
    const transaction = database.transaction(["records", "images"], "readwrite");
    for (const record of changes) {
      const table = transaction.objectStore(isImage(record) ? "images" : "records");
      if (record.removed) table.delete(record.id);
      else table.put(record);
    }
    Object.assign(transaction, { oncomplete: resolve, onabort: reject }).commit();
  });
}

function result(request) {
  return request && new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

async function load() {
  const opening = indexedDB.open(NAME, 1);
  opening.onupgradeneeded = () => {
    for (const table of ["records", "images"]) opening.result.createObjectStore(table, { keyPath: "id" });
  };
  database = await result(opening);
  database.onversionchange = () => database.close(); // or this tab would block a later release's
  receive(await result(database.transaction("records").objectStore("records").getAll()));
}

otherTabs.onmessage = ({ data }) => {
  receive(data);
  notify();
};
await load().catch(console.warn); // the page still works, and its first write reports the fault
for (const record of (session.get("unsaved") ?? []).filter(isNewer)) publish([record]);
session.set("unsaved", []);
