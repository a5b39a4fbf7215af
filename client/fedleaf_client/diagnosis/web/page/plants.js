// Plants and their photos, and every change that can be made to them. Records are replaced, never altered in place.
import { now } from "./clock.js";
import { settings } from "./settings.js";
import { drop, put, save, saveAndRefill, stores } from "./store.js";

function newId() {
  return Array.from(crypto.getRandomValues(new Uint8Array(5)), (byte) => byte.toString(16).padStart(2, "0")).join("");
}

function everyPlant() {
  return [...stores.plants.values()].sort((first, second) => first.number - second.number);
}

// The plants that are not in the bin, oldest first.
export function livePlants() {
  return everyPlant().filter((plant) => !plant.deleted);
}

// Without the blank one that waits for its first photo.
export function recordedPlants() {
  return livePlants().filter((plant) => !isBlank(plant));
}

export function livePhotos(plant) {
  return plant.photos.filter((photo) => !photo.deleted);
}

export function isBlank(plant) {
  return !plant.photos.length && !plant.note && !plant.position;
}

function create(plot) {
  const number = (everyPlant().at(-1)?.number ?? 0) + 1;
  const plant = { id: newId(), number, plot, note: "", time: now(), position: null, deleted: false, photos: [] };
  put("plants", plant);
  return plant;
}

// A blank plant in the plot of the last one. Returns its id.
export function nextPlant() {
  const last = livePlants().at(-1);
  if (last && isBlank(last)) return last.id;
  const { id } = create(everyPlant().at(-1)?.plot ?? "");
  save();
  return id;
}

export function changePlants(ids, changes) {
  for (const id of ids) put("plants", { ...stores.plants.get(id), ...changes });
  return save();
}

// `changesOf` gives the changes to each of the plant's photos, if any.
export function changePhotos(plantId, changesOf) {
  const photos = stores.plants.get(plantId).photos.map((photo) => ({ ...photo, ...changesOf(photo) }));
  return changePlants([plantId], { photos });
}

export function changePhoto(plantId, photoId, changes) {
  return changePhotos(plantId, (photo) => photo.id === photoId && changes);
}

// Puts a person's class on these photos, and takes it off the others that had it. Null withdraws what these had.
export function confirm(plantId, photoIds, confirmed) {
  return changePhotos(plantId, (photo) => {
    if (photoIds.includes(photo.id)) return { confirmed };
    return confirmed && photo.confirmed?.label === confirmed.label && { confirmed: null };
  });
}

// A dropped folder looks like a file until it is read, and would spoil the whole transaction.
async function errorOf(file) {
  if (file.size > settings.max_bytes) return "too_large";
  const start = await file
    .slice(0, 1)
    .arrayBuffer()
    .catch(() => null);
  return start?.byteLength ? null : "unreadable";
}

// Stores the files as they are, before any work on them. With `plantEach`, each gets a plant of its own in the same
// plot, starting with this one if it has no photo. Returns the id of the last plant.
export async function addPhotos(plantId, files, plantEach) {
  const errors = await Promise.all(files.map(errorOf));
  let plant = stores.plants.get(plantId);
  files.forEach((file, place) => {
    if (plantEach && livePhotos(plant).length) plant = create(plant.plot);
    const photo = { id: newId(), answer: null, error: errors[place], tries: 0, confirmed: null, deleted: false };
    if (!photo.error) put("pictures", { id: photo.id, original: file });
    plant = { ...plant, time: plant.photos.length ? plant.time : now(), photos: [...plant.photos, photo] };
    put("plants", plant);
  });
  await save();
  return plant.id;
}

// Deleted plants, each as { plant }, and the deleted photos of other plants, each as { plant, photo }.
export function bin() {
  return everyPlant().flatMap((plant) =>
    plant.deleted ? [{ plant }] : plant.photos.filter((photo) => photo.deleted).map((photo) => ({ plant, photo })),
  );
}

export function emptyBin() {
  for (const { plant, photo } of bin()) {
    for (const { id } of photo ? [photo] : plant.photos) drop("pictures", id);
    if (photo) put("plants", { ...plant, photos: livePhotos(plant) });
    else drop("plants", plant.id);
  }
  return saveAndRefill();
}
