// The screen of one plant, on which photos are taken.
import { addPhotos, changePlants, isBlank, livePhotos, livePlants, nextPlant } from "../plants.js";
import { plots } from "../plots.js";
import { settings } from "../settings.js";
import { stores } from "../store.js";
import { moment, say } from "../words.js";
import { answerCard, answerDetails } from "./answer.js";
import { deletePlants } from "./bin.js";
import { choose } from "./dialog.js";
import { $, element, fill } from "./dom.js";
import { showPhotos } from "./photos.js";
import { showPosition } from "./position.js";

let shownId;

// Shows the plant of this id, or else the latest.
export function showPlant(id) {
  const asked = stores.plants.get(id);
  const plant = asked && !asked.deleted ? asked : (livePlants().at(-1) ?? stores.plants.get(nextPlant()));
  const hasPhotos = livePhotos(plant).length > 0;
  for (const field of ["plot", "note"]) {
    if ($(`#${field}`).value !== plant[field]) $(`#${field}`).value = plant[field];
  }
  shownId = plant.id;
  $("#plant").classList.toggle("without-photos", !hasPhotos);
  $("#plant-name").textContent = say("plant", plant);
  $("#plant-time").textContent = isBlank(plant) ? "" : moment(plant.time);
  $("#camera-label").textContent = say(hasPhotos ? "add_photo" : "take_photo");
  $("#next-plant").hidden = $("#delete-plant").hidden = isBlank(plant);
  fill(
    $("#plot-names"),
    plots().flatMap(({ key, name }) => (key ? element("option", { value: name }) : [])),
  );
  fill($("#answer"), hasPhotos && answerCard(plant));
  fill($("#details"), answerDetails(plant));
  showPhotos(plant);
  showPosition(plant);
}

function open(id) {
  location.hash = `plant/${id}`;
  scrollTo(0, 0);
}

async function add(files) {
  const id = shownId;
  const choices = [
    { value: "one", label: say("one_plant"), style: "first" },
    { value: "each", label: say("plant_each") },
  ];
  const choice = files.length > 1 ? await choose(say("several_photos", { count: files.length }), [], choices) : "one";
  if (!files.length || !choice) return;
  open(await addPhotos(id, files, choice === "each"));
  navigator.storage?.persist();
}

export function wirePlant() {
  fill(
    $("#warnings"),
    settings.model.warnings.map((key) => element("p.warning", say(key))),
  );
  for (const input of [$("#camera"), $("#files")]) {
    input.onchange = () => {
      add([...input.files]);
      input.value = "";
    };
  }
  document.ondragover = (event) => event.preventDefault();
  document.ondrop = (event) => {
    event.preventDefault();
    if (!$("#plant").hidden) add([...event.dataTransfer.files]);
  };
  for (const field of ["plot", "note"]) {
    $(`#${field}`).oninput = ({ target }) => changePlants([shownId], { [field]: target.value });
  }
  $("#next-plant").onclick = () => open(nextPlant());
  $("#delete-plant").onclick = () => {
    const id = shownId;
    deletePlants([id], () => open(id));
    open(nextPlant());
  };
}
