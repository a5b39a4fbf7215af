// The table of plants, in the words that the screen showed. It names no photo, so that no lab can take it for labels.
import { livePhotos } from "../plants.js";
import { plantVerdict, wordsOf } from "../verdict.js";
import { chance } from "../words.js";
import { csvFile } from "./csv.js";

function row(plant) {
  const verdict = plantVerdict(plant);
  const words = wordsOf(verdict);
  const affected = verdict.status === "sure" ? verdict.answer.affected : null;
  return {
    plant: plant.number,
    plot: plant.plot.trim(),
    time: plant.time,
    crop: words.crop,
    answer: words.heading,
    certainty: words.certainty,
    probability: words.chance,
    affected: affected === null ? "" : chance(affected),
    remark: words.reason ?? words.caveat,
    status: verdict.status,
    class: verdict.classes.map((known) => known.label).join("; "),
    photos: livePhotos(plant).length,
    note: plant.note,
    latitude: plant.position?.latitude,
    longitude: plant.position?.longitude,
    within_metres: plant.position?.metres,
    model: verdict.answer?.model,
  };
}

// There must be at least one plant.
export function plantTable(plants) {
  const rows = plants.map(row);
  return csvFile([Object.keys(rows[0]), ...rows.map(Object.values)]);
}
