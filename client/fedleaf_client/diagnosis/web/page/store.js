// The records in memory, kept in step with the disk and with other tabs.
//
// A reserve of empty space lies beside them. When the disk refuses a write, the reserve makes way, so the user hears of
// a full store while all is still saved. What cannot be saved even then stays in memory, where it can be exported.
import * as database from "./database.js";

const RESERVE_BYTES = 16_000_000;
const FIRST_RETRY_MS = 2000;
const LONGEST_RETRY_MS = 60_000;

export const stores = { plants: new Map(), pictures: new Map(), models: new Map() };
// "ok", "low" once the reserve is spent, or "failed" while some change is not on disk.
export let health = "ok";

const unsaved = new Map();
const listeners = [];
const otherTabs = new BroadcastChannel(database.NAME);
let lastSave = Promise.resolve();
let hasReserve = false;
let retry;
let retryMs;

export async function load() {
  const names = Object.keys(stores);
  const lists = await database.readAll(names);
  for (const [place, name] of names.entries()) {
    for (const record of lists[place]) stores[name].set(record.id, record);
  }
  hasReserve = !(await database.isEmpty("reserve"));
  otherTabs.onmessage = hearOtherTab;
}

function hearOtherTab({ data: changes }) {
  changes.forEach(apply);
  announce();
}

// Listeners hear of a change only once it is saved or has failed, so the screen never runs ahead of the disk.
export function onChange(listener) {
  listeners.push(listener);
}

export function put(store, record) {
  remember({ store, id: record.id, record });
}

export function drop(store, id) {
  remember({ store, id });
}

// Writes all that was put or dropped. It never throws: `health` tells how it went.
export function save() {
  return inTurn(flush);
}

// Also takes the reserve back, if there is room. A browser frees deleted pictures late, so this goes on trying.
export function saveAndRefill(firstRetryMs = FIRST_RETRY_MS) {
  clearTimeout(retry);
  retry = undefined;
  retryMs = Math.min(firstRetryMs, LONGEST_RETRY_MS);
  return inTurn(async () => {
    const saved = await flush();
    if (saved && !hasReserve) await refillReserve();
    return saved;
  });
}

function inTurn(write) {
  lastSave = lastSave.then(write).then((saved) => {
    health = !saved ? "failed" : hasReserve ? "ok" : "low";
    if (health === "ok") retryMs = FIRST_RETRY_MS;
    else retry ??= setTimeout(() => saveAndRefill(1.2 * retryMs), retryMs);
    announce();
  });
  return lastSave;
}

function remember(change) {
  apply(change);
  unsaved.set(`${change.store}/${change.id}`, change);
}

function apply({ store, id, record }) {
  if (record) stores[store].set(id, record);
  else stores[store].delete(id);
}

function announce() {
  for (const listener of listeners) queueMicrotask(listener);
}

async function flush() {
  const pending = [...unsaved];
  const changes = pending.map(([, change]) => change);
  if (!changes.length) return true;
  try {
    await database.write(changes).catch((error) => writeAfterMakingRoom(changes, error));
  } catch {
    return false;
  }
  for (const [key, change] of pending) {
    if (unsaved.get(key) === change) unsaved.delete(key);
  }
  otherTabs.postMessage(changes);
  return true;
}

// A full store still takes a transaction that only deletes.
async function writeAfterMakingRoom(changes, error) {
  if (error.name === "QuotaExceededError") {
    await database.write([{ store: "reserve", id: 0 }, ...changes.filter((change) => !change.record)]);
    hasReserve = false;
  }
  await database.write(changes);
}

async function refillReserve() {
  const record = { id: 0, space: new Blob([new Uint8Array(RESERVE_BYTES)]) };
  hasReserve = await database.write([{ store: "reserve", id: 0, record }]).then(
    () => true,
    () => false,
  );
}
