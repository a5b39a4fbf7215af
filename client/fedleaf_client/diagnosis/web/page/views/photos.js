// A plant's photos: a strip of all, and one in full with its own answer and heat map.
import { changePhoto, livePhotos } from "../plants.js";
import { stores } from "../store.js";
import { photoVerdict, wordsOf } from "../verdict.js";
import { say } from "../words.js";
import { $, button, element, fill, icon, image } from "./dom.js";
import { toast } from "./notices.js";

let chosen = {};
let showsHeat = true;

export function thumbnail(photo, alt = "") {
  const blob = photo && stores.pictures.get(photo.id)?.thumbnail;
  return blob ? image("thumbnail", blob, alt) : element("span.thumbnail", { title: alt }, icon("choose"));
}

// The latest photo is in full, unless the user has chosen another since it came.
export function showPhotos(plant) {
  const photos = livePhotos(plant);
  const latest = photos.at(-1);
  const shown = (chosen.latest === latest?.id && photos.find((photo) => photo.id === chosen.id)) || latest;
  const redraw = () => showPhotos(stores.plants.get(plant.id));
  const pick = (photo, place) => {
    const { tone } = wordsOf(photoVerdict(photo));
    const onclick = () => {
      chosen = { id: photo.id, latest: livePhotos(stores.plants.get(plant.id)).at(-1).id };
      redraw();
    };
    const about = { "data-photo": photo.id, "aria-pressed": photo === shown, onclick };
    return element(`button.pick.${tone}`, about, thumbnail(photo, say("photo", { number: place + 1 })), icon(tone));
  };
  fill($("#strip"), photos.length > 1 && photos.map(pick));
  fill($("#photo"), shown && figure(plant.id, shown, photos.length > 1 && photos.indexOf(shown) + 1, redraw));
}

function figure(plantId, photo, number, redraw) {
  const { copy, heatMap } = stores.pictures.get(photo.id) ?? {};
  // The heat map explains the model's answer, so it goes if there is none, or if a person gave another.
  const hasHeat = heatMap && photo.answer?.doubt !== "unfamiliar" && !photo.confirmed;
  const withHeat = hasHeat && showsHeat;
  const toggle = () => {
    showsHeat = !showsHeat;
    redraw();
  };
  const canRetry = photo.error && stores.pictures.has(photo.id);
  return element(
    "figure",
    { "data-photo": photo.id },
    copy && image(withHeat ? "heat" : "plain", withHeat ? heatMap : copy, say("photo", { number: number || 1 })),
    element("figcaption", number && ownAnswer(photo, number), withHeat && element("p.soft", say("heat_caption"))),
    element(
      "div.row",
      hasHeat && element("button.toggle", { "aria-pressed": showsHeat, onclick: toggle }, say("heat_map")),
      canRetry && button("", say("try_again"), () => changePhoto(plantId, photo.id, { error: null, tries: 0 })),
      button("danger", say("remove_photo"), () => remove(plantId, photo.id)),
    ),
  );
}

function ownAnswer(photo, number) {
  const words = wordsOf(photoVerdict(photo));
  const answer = [words.heading, words.chance ?? words.certainty].filter(Boolean).join(", ");
  return element(
    "div",
    element("p.own", element("b", `${say("photo", { number })}: `), answer),
    words.reason && element("p.soft", words.reason),
  );
}

async function remove(plantId, photoId) {
  await changePhoto(plantId, photoId, { deleted: true });
  toast(say("deleted"), say("undo"), () => changePhoto(plantId, photoId, { deleted: false }));
}
