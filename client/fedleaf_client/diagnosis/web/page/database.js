// The records on disk, in IndexedDB. docs/app.md describes their format.
import { HOME } from "./settings.js";

// A change to the records' layout raises this, and adds its step to `upgrade`.
const FORMAT = 1;
export const NAME = `fedleaf ${HOME.pathname}`;

function upgrade(database, oldFormat) {
  if (oldFormat < 1) {
    for (const store of ["plants", "pictures", "models", "reserve"])
      database.createObjectStore(store, { keyPath: "id" });
  }
}

function open() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open(NAME, FORMAT);
    request.onupgradeneeded = (event) => upgrade(request.result, event.oldVersion);
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

// Each transaction has a connection of its own, since a phone may close one while it is locked.
async function transact(mode, makeRequests) {
  const database = await open();
  try {
    const transaction = database.transaction(database.objectStoreNames, mode, { durability: "strict" });
    const requests = makeRequests(transaction);
    await new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error ?? new DOMException("", "AbortError"));
    });
    return requests.map((request) => request.result);
  } finally {
    database.close();
  }
}

// A list of all records for each of these stores.
export function readAll(stores) {
  return transact("readonly", (transaction) => stores.map((store) => transaction.objectStore(store).getAll()));
}

export async function isEmpty(store) {
  const [count] = await transact("readonly", (transaction) => [transaction.objectStore(store).count()]);
  return count === 0;
}

// Makes all these changes or none. A change without a `record` deletes.
export function write(changes) {
  return transact("readwrite", (transaction) =>
    changes.map(({ store, id, record }) =>
      record ? transaction.objectStore(store).put(record) : transaction.objectStore(store).delete(id),
    ),
  );
}
