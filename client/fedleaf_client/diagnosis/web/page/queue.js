// Gives each waiting photo its answer. The records are the queue, so it goes on wherever a closed tab left it.
import { ask } from "./looker.js";
import { changePhoto, livePlants } from "./plants.js";
import { settings } from "./settings.js";
import { onChange, put, stores } from "./store.js";
import { waitingPhotos } from "./verdict.js";

const RETRY_MS = 3000;
// A photo too large for the phone's memory ends the tab, and must not do so each time that the app opens.
const MAX_TRIES = 3;

let busy = false;

// `report` is given the worker's reply if its `trouble` holds the queue up, and nothing once that is over.
export function startQueue(report) {
  onChange(() => work(report));
  work(report);
}

// A lost connection is tried again. Any other trouble stops the queue until the page is reloaded.
async function work(report) {
  if (busy) return;
  busy = true;
  const loaded = await ask("load");
  const stopped = loaded.trouble ? loaded : await drain(report);
  report(stopped);
  if (!stopped) busy = false;
  if (stopped?.trouble !== "no_connection") return;
  setTimeout(() => {
    busy = false;
    work(report);
  }, RETRY_MS);
}

async function drain(report) {
  for (let next = nextWaiting(); next; next = nextWaiting()) {
    const stopped = await look(next.plant.id, next.photo);
    if (stopped) return stopped;
    report();
  }
}

// The latest plant first, since the user is waiting for that one.
function nextWaiting() {
  const plant = livePlants().findLast((candidate) => waitingPhotos(candidate).length);
  return plant && { plant, photo: waitingPhotos(plant)[0] };
}

// Returns the worker's reply if that has trouble.
async function look(plantId, photo) {
  const change = async (changes) => {
    if (stores.plants.has(plantId)) await changePhoto(plantId, photo.id, changes);
  };
  const { original, copy } = stores.pictures.get(photo.id) ?? {};
  if (!original && !copy) return change({ error: "unreadable" });
  if (photo.tries >= MAX_TRIES) return change({ error: "too_large" });
  if (settings.on_device) await change({ tries: photo.tries + 1 });
  const { answer, pictures, error, ...reply } = await ask("diagnose", original ?? copy);
  if (reply.trouble) return reply;
  if (error) return change({ tries: 0, error });
  if (stores.pictures.has(photo.id)) put("pictures", { ...pictures, id: photo.id, copy: copy ?? pictures.copy });
  return change({ tries: 0, answer: { ...answer, model: settings.model.id } });
}
