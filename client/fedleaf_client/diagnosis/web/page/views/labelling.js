// How a person confirms or corrects an answer. Nothing else makes a training label.
import { confirm, livePhotos } from "../plants.js";
import { settings } from "../settings.js";
import { stores } from "../store.js";
import { SOMETHING_ELSE, classAt, plantVerdict } from "../verdict.js";
import { say } from "../words.js";
import { choose } from "./dialog.js";
import { element } from "./dom.js";
import { thumbnail } from "./photos.js";

// Agreeing with a plant's answer labels only the photos that gave it: not a healthy leaf beside it, nor a blurred one.
export function agree(plantId) {
  const plant = stores.plants.get(plantId);
  const { status, answer } = plantVerdict(plant);
  if (status !== "sure") return;
  const behind = livePhotos(plant).filter(
    (photo) => !photo.error && photo.answer.best === answer.best && photo.answer.doubt !== "unfamiliar",
  );
  const ids = behind.map((photo) => photo.id);
  confirm(plantId, ids, { model: answer.model, label: classAt(answer, answer.best).label });
}

export async function askForLabel(plantId) {
  const photos = livePhotos(stores.plants.get(plantId)).filter((photo) => !photo.error);
  const earlier = photos.find((photo) => photo.confirmed)?.confirmed;
  const classes = [...settings.model.classes, SOMETHING_ELSE];
  const radios = classes.map(({ label }) => input("radio", label === earlier?.label));
  const ticks = photos.map((photo) => input("checkbox", !earlier || photo.confirmed?.label === earlier.label));
  const severalCrops = new Set(settings.model.classes.map((known) => known.crop)).size > 1;
  const nameOf = (known) => (severalCrops && known.crop_name ? `${known.crop_name}: ${known.name}` : known.name);
  const tickOf = (photo, place) =>
    element("label.tick", thumbnail(photo, say("photo", { number: place + 1 })), ticks[place]);
  const body = [
    element("p.soft", say("only_if_known")),
    ...classes.map((known, place) => element("label.option", radios[place], nameOf(known))),
    photos.length > 1 && element("h3", say("which_photos")),
    photos.length > 1 && element("div.strip", photos.map(tickOf)),
  ];
  const choices = [{ value: "save", label: say("save"), style: "first" }];
  if (earlier) choices.push({ value: "withdraw", label: say("withdraw") });
  const asked = choose(say("what_is_it"), body, choices);
  const dialog = radios[0].closest("dialog");
  dialog.onchange = () => {
    dialog.querySelector("button.first").disabled = ![radios, ticks].every((inputs) => inputs.some((i) => i.checked));
  };
  dialog.onchange();

  const choice = await asked;
  if (choice === "withdraw")
    confirm(
      plantId,
      photos.map((photo) => photo.id),
      null,
    );
  if (choice !== "save") return;
  const ticked = photos.filter((_, place) => ticks[place].checked).map((photo) => photo.id);
  const { label } = classes[radios.findIndex((radio) => radio.checked)];
  confirm(plantId, ticked, { model: settings.model.id, label });
}

function input(type, checked) {
  return element("input", { type, name: type, checked });
}
