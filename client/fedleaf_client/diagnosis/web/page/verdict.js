// What is said of a plant or a photo. The screen, the summary and the table all take it from here.
import { combine } from "./answers.js";
import { livePhotos } from "./plants.js";
import { settings } from "./settings.js";
import { stores } from "./store.js";
import { chance, say } from "./words.js";

const VERY_LIKELY_FROM = 0.9;

// A person's answer that is none of the model's classes. It is counted, but no model learns from it.
export const SOMETHING_ELSE = { label: "", crop: "", crop_name: "", name: say("something_else"), advice: "" };

// The class of this label in that model. Models that share a class give one object, under today's name if it has one.
export function classOf({ model, label }) {
  const then = stores.models.get(model).classes.find((known) => known.label === label);
  if (!then) return SOMETHING_ELSE;
  const classes = [settings.model, ...stores.models.values()].flatMap((description) => description.classes);
  return classes.find((known) => known.label === label && known.crop === then.crop);
}

export function classAt(answer, place) {
  return classOf({ model: answer.model, label: stores.models.get(answer.model).classes[place].label });
}

// Answers of two models cannot be combined. So a photo that joins an older plant has the others looked at again.
export function waitingPhotos(plant) {
  const photos = livePhotos(plant).filter((photo) => !photo.error);
  const mixed = new Set(photos.filter((photo) => photo.answer).map((photo) => photo.answer.model)).size > 1;
  return photos.filter((photo) => !photo.answer || (mixed && photo.answer.model !== settings.model.id));
}

// A verdict has a `status`, and `classes` that are empty unless it is "sure" or "confirmed".
export function plantVerdict(plant) {
  const photos = livePhotos(plant);
  const read = photos.filter((photo) => !photo.error);
  const waiting = waitingPhotos(plant);
  if (!photos.length) return { status: "no_photo", classes: [] };
  if (waiting.some((photo) => !photo.confirmed)) return { status: "waiting", classes: [] };
  if (photos.some((photo) => photo.confirmed)) return confirmedVerdict(photos);
  if (!read.length) return photoVerdict(photos.at(-1));
  const { model } = read[0].answer;
  const answers = photos.map((photo) => (photo.error ? null : photo.answer));
  return modelVerdict({ ...combine(answers, stores.models.get(model).sure_from), model });
}

export function photoVerdict(photo) {
  if (photo.confirmed) return { status: "confirmed", classes: [classOf(photo.confirmed)] };
  if (photo.error) return { status: "not_read", classes: [], reason: `error_${photo.error}` };
  return photo.answer ? modelVerdict(photo.answer) : { status: "waiting", classes: [] };
}

function modelVerdict(answer) {
  if (answer.doubt) return { status: "not_sure", classes: [], reason: `doubt_${answer.doubt}`, answer };
  const probability = answer.probabilities[answer.best];
  return { status: "sure", classes: [classAt(answer, answer.best)], probability, answer };
}

// Healthy leaves do not outvote a sick one, and a person's word does not hide a disease on a photo that it left out.
function confirmedVerdict(photos) {
  const verdicts = photos.map(photoVerdict);
  const classesWith = (status) => verdicts.filter((verdict) => verdict.status === status).flatMap((v) => v.classes);
  const confirmed = [...new Set(classesWith("confirmed"))];
  if (classesWith("sure").some((known) => !known.healthy && !confirmed.includes(known))) {
    return { status: "not_sure", classes: [], reason: "doubt_conflicting" };
  }
  const diseases = confirmed.filter((known) => !known.healthy);
  return { status: "confirmed", classes: diseases.length ? diseases : confirmed.slice(0, 1) };
}

// A verdict's words, and the `tone` and `strength` by which it is drawn.
export function wordsOf({ status, classes, probability, reason }) {
  if (!classes.length) {
    const tone = status === "not_sure" || status === "not_read" ? "doubt" : "quiet";
    return { tone, strength: "", heading: say(status), reason: reason && say(reason) };
  }
  const certainty = status === "confirmed" ? "confirmed" : probability >= VERY_LIKELY_FROM ? "very_likely" : "probably";
  const isUnknown = classes.every((known) => known === SOMETHING_ELSE);
  return {
    tone: isUnknown ? "doubt" : classes[0].healthy ? "healthy" : "disease",
    strength: certainty === "probably" ? "weak" : "strong",
    heading: classes.map((known) => known.name).join(" + "),
    crop: classes[0].crop_name,
    certainty: say(certainty),
    chance: probability && chance(probability),
    caveat: status === "sure" && classes[0].source === "other_labs" ? say("unverified") : undefined,
  };
}
