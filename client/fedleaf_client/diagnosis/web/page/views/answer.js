// The card with a plant's answer, and what may be said beneath it.
import { livePhotos } from "../plants.js";
import { classAt, plantVerdict, wordsOf } from "../verdict.js";
import { chance, say } from "../words.js";
import { bar, button, element, icon } from "./dom.js";
import { agree, askForLabel } from "./labelling.js";

const CLOSEST = 3;

export function answerCard(plant) {
  const verdict = plantVerdict(plant);
  const words = wordsOf(verdict);
  const kind = (words.tone === "disease" || words.tone === "healthy") && say(words.tone);
  return element(
    `article.answer.${words.tone}.${words.strength}`,
    { "data-plant": plant.id, "data-status": verdict.status },
    kind && element("p.kind", [words.crop, kind].filter(Boolean).join(" · ")),
    element("h2", icon(words.tone), element("span", words.heading)),
    words.certainty && element("p.certainty", element("span", words.certainty), element("b", words.chance)),
    verdict.probability && bar(verdict.probability),
    words.reason && element("p.reason", words.reason),
    words.caveat && element("p.caveat", words.caveat),
    element("div.row", buttons(plant, verdict.status)),
  );
}

function buttons(plant, status) {
  const ask = (key) => button("", say(key), () => askForLabel(plant.id));
  if (status === "sure") return [button("", say("confirm"), () => agree(plant.id)), ask("correct")];
  if (status === "confirmed") return [ask("change")];
  return livePhotos(plant).some((photo) => !photo.error) ? [ask("name_it")] : [];
}

// Advice goes only with an answer that can be acted on. An unfamiliar picture may hold no leaf, so it names no class.
export function answerDetails(plant) {
  const { status, classes, answer } = plantVerdict(plant);
  const total = livePhotos(plant).length;
  const showsArea = status === "sure" && answer.affected !== null;
  return [
    ...classes.filter((known) => known.advice).map((known) => element("p.advice", known.advice)),
    answer?.doubt === "unclear" && closest(answer),
    showsArea && element("p.soft", say("affected", { share: chance(answer.affected) })),
    answer && total > 1 && element("p.soft", say("rests_on", { count: answer.restsOn, total })),
  ];
}

function closest(answer) {
  const ranked = [...answer.probabilities.entries()].sort(([, first], [, second]) => second - first);
  const rows = ranked
    .slice(0, CLOSEST)
    .map(([place, probability]) =>
      element(
        "div.share",
        element("p", element("span", classAt(answer, place).name), element("span", chance(probability))),
        bar(probability),
      ),
    );
  return element("div.closest", element("h3", say("closest")), rows);
}
