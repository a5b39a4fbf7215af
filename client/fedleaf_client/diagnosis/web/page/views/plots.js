// The screen of all plots: each one's summary and plants, and the bin.
import { livePhotos } from "../plants.js";
import { plots, summaryOf } from "../plots.js";
import { plantVerdict, wordsOf } from "../verdict.js";
import { days, moment, percent, say } from "../words.js";
import { binCard, deletePlants } from "./bin.js";
import { $, bar, button, element, fill, icon } from "./dom.js";
import { thumbnail } from "./photos.js";

const unfolded = new Set();

export function showPlots() {
  const cards = plots().map(plotCard);
  fill($("#plots"), cards, element("p.soft", say(cards.length ? "summary_caption" : "no_plants")), binCard());
}

function plotCard({ key, name, plants }) {
  const { seen, answered, rows } = summaryOf(plants);
  const times = plants.map((plant) => Date.parse(plant.time)).sort((first, second) => first - second);
  const figures = { plants_seen: seen, with_answer: answered, without_answer: seen - answered };
  const figure = ([phrase, count]) => element("p", element("b", String(count)), element("span", say(phrase)));
  const toggle = () => {
    if (!unfolded.delete(key)) unfolded.add(key);
    showPlots();
  };
  const ids = plants.map((plant) => plant.id);
  return element(
    "article.card.plot",
    { "data-plants": ids },
    element("div.title", element("h2", name), element("span.soft", days(times[0], times.at(-1)))),
    element("div.figures", Object.entries(figures).map(figure)),
    rows.map((row) => shareRow(row, answered, rows)),
    element("button.fold", { "aria-expanded": unfolded.has(key), onclick: toggle }, say("list_plants")),
    unfolded.has(key) && element("div.list", plants.map(plantRow)),
    unfolded.has(key) && button("danger", say("delete_plot"), () => deletePlants(ids)),
  );
}

function shareRow({ known, count, interval }, total, rows) {
  const [low, high] = interval.map(percent);
  const needsCrop = known.crop && rows.some((other) => other.known.crop && other.known.crop !== known.crop);
  return element(
    `div.share.${known.healthy ? "healthy" : "disease"}`,
    element("p", element("b", needsCrop && `${known.crop_name}: `, known.name), element("b", percent(count / total))),
    bar(count / total, interval),
    element(
      "p.soft",
      element("span", say("share_of", { count, total })),
      element("span", say("interval", { low, high })),
    ),
  );
}

function plantRow(plant) {
  const words = wordsOf(plantVerdict(plant));
  const about = [say("plant", plant), moment(plant.time), words.certainty].filter(Boolean).join(" · ");
  return element(
    `a.item.${words.tone}`,
    { href: `#plant/${plant.id}` },
    thumbnail(livePhotos(plant)[0]),
    element("p", element("b", words.heading), element("span.soft", about)),
    icon(words.tone),
  );
}
