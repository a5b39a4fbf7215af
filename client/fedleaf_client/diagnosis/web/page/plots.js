// Plants by plot, and the share of a plot's plants that have each disease.
import { recordedPlants } from "./plants.js";
import { plantVerdict } from "./verdict.js";
import { say } from "./words.js";

const Z = 1.959963984540054;

// Wilson's 95% interval, as in fedleaf's reports.
export function interval(count, total) {
  const centre = count + Z ** 2 / 2;
  const margin = Z * Math.sqrt((count * (total - count)) / total + Z ** 2 / 4);
  return [Math.max(0, (centre - margin) / (total + Z ** 2)), Math.min(1, (centre + margin) / (total + Z ** 2))];
}

// Each as { key, name, plants }, the latest first. Names that differ only in case, spaces, _ or - are one plot.
export function plots() {
  const byKey = new Map();
  for (const plant of recordedPlants().reverse()) {
    const key = plant.plot
      .normalize("NFKC")
      .toLowerCase()
      .replace(/[\s_-]+/g, "");
    if (!byKey.has(key)) byKey.set(key, { key, name: key ? plant.plot.trim() : say("no_plot"), plants: [] });
    byKey.get(key).plants.push(plant);
  }
  return [...byKey.values()];
}

// Shares are of the plants with an answer. Diseases come first, the commonest on top.
export function summaryOf(plants) {
  const answers = plants.map((plant) => plantVerdict(plant).classes).filter((classes) => classes.length);
  const counts = new Map();
  for (const known of answers.flat()) counts.set(known, (counts.get(known) ?? 0) + 1);
  const rows = [...counts].map(([known, count]) => ({ known, count, interval: interval(count, answers.length) }));
  rows.sort((first, second) => !!first.known.healthy - !!second.known.healthy || second.count - first.count);
  return { seen: plants.length, answered: answers.length, rows };
}
