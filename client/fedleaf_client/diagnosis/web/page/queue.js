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

// `report` is told the key of the trouble that holds the queue up, or nothing once it is over.
export function startQueue(report) {
  onChange(() => work(report));
  work(report);
}

async function work(report) {
  if (busy) return;
  busy = true;
  const { trouble } = await ask("load");
  const stopped = trouble ?? (await drain(report));
  report(stopped);
  if (!stopped) busy = false;
  if (stopped !== "no_connection") return;
  setTimeout(() => {
    busy = false;
    work(report);
  }, RETRY_MS);
}

async function drain(report) {
  for (let next = nextWaiting(); next; next = nextWaiting()) {
    const trouble = await look(next.plant.id, next.photo);
    if (trouble) return trouble;
    report();
  }
}

// The latest plant first, since the user is waiting for that one.
function nextWaiting() {
  const plant = livePlants().findLast((candidate) => waitingPhotos(candidate).length);
  return plant && { plant, photo: waitingPhotos(plant)[0] };
}

// Returns the trouble, if any.
async function look(plantId, photo) {
  const change = async (changes) => {
    if (stores.plants.has(plantId)) await changePhoto(plantId, photo.id, changes);
  };
  const { original, copy } = stores.pictures.get(photo.id) ?? {};
  if (!original && !copy) return change({ error: "unreadable" });
  if (photo.tries >= MAX_TRIES) return change({ error: "too_large" });
  if (settings.on_device) await change({ tries: photo.tries + 1 });
  const { answer, pictures, error, trouble } = await ask("diagnose", original ?? copy);
  if (trouble) return trouble;
  if (error) return change({ tries: 0, error });
  if (stores.pictures.has(photo.id)) put("pictures", { ...pictures, id: photo.id, copy: copy ?? pictures.copy });
  return change({ tries: 0, answer: { ...answer, model: settings.model.id } });
}
