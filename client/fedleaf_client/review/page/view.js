// Drawing the page from the state. Names and paths come from users, so they only ever become text nodes.
import { current, outcome, readable, state, walk } from "./state.js";

const QUEUES = { suspects: "Suspects", unlabelled: "Unlabelled", answers: "Wrong answers", decided: "Decided" };
const EMPTY = {
  suspects: "No label is left in doubt.",
  unlabelled: "No photo is left without a label. Put new ones in a folder named unlabelled, and start the review again.",
  answers: "No wrong test answer is left to look at.",
  decided: "Nothing is decided yet.",
};
const CLASS_KEYS = "1234567890ABCDEFGHIJLMNOPQRSVW";
const LIKELY = 0.5;
const STRIP_BEFORE = 4;
const STRIP_LENGTH = 24;
const pictures = new Map();

export const $ = (selector) => document.querySelector(selector);

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

function button(key, words, onclick, className = "") {
  const node = element("button", { type: "button", className, onclick }, key && element("kbd", {}, key));
  node.append(element("span", { dir: "auto" }, words));
  if (key) node.setAttribute("aria-keyshortcuts", key);
  return node;
}

const address = (id, size) => `photo?id=${id}&size=${size}`;
const percent = (share) => `${Math.min(99, Math.max(1, Math.round(100 * share)))}%`;

// The browser may store no picture, so the strip keeps its elements from one card to the next.
function thumbnail(id) {
  if (!pictures.has(id)) pictures.set(id, element("img", { src: address(id, "small"), alt: "" }));
  if (pictures.size > 10 * STRIP_LENGTH) pictures.delete(pictures.keys().next().value);
  return pictures.get(id);
}

function lead() {
  const { likely, counts, flattery } = state.overview;
  if (state.queue === "answers") return flattery;
  if (state.queue === "decided") return "Your decisions, the latest first. Each can be changed or taken back.";
  if (state.queue === "unlabelled") return "The photos that would teach the model most come first.";
  if (!likely) return "No label is likely wrong. These are the least certain: stop when you keep most of them.";
  return `Likely wrong: ${likely} of these ${counts.suspects}, and they come first. Go by the leaf: the model errs too.`;
}

function opinion(card) {
  if (card.standing[1]) return `Decided: ${outcome(card)}.`;
  if (card.suggested === null) return card.filed === null ? "Choose its class." : "No decision.";
  const suggestion = `${readable(card.suggested)}, at ${percent(card.probability)}`;
  if (state.queue === "answers") return `The run's model answered ${suggestion}.`;
  if (card.doubt === null) return `Suggested: ${suggestion}.`;
  const verdict = card.doubt >= LIKELY ? "Likely wrong" : card.doubt >= 0.1 ? "Perhaps wrong" : "Probably right";
  return `${verdict}. ${card.probability >= LIKELY ? "It looks like" : "It could be"} ${readable(card.suggested)}.`;
}

function choices(card, decide) {
  const { suggested, filed, standing } = card;
  // Only an answer that is likely right stands out.
  const look = (state.queue === "unlabelled" ? card.probability : card.doubt) >= LIKELY ? "suggested" : "";
  return [
    suggested && button("Y", `It is ${readable(suggested)}`, () => decide([suggested, true]), look),
    filed && button("K", `Keep ${readable(filed)}`, () => decide([filed, true])),
    button("X", "Leave it out", () => decide([null, true]), "minor"),
    standing[1] && button("T", "Take the decision back", () => decide([filed, false]), "minor"),
  ].filter(Boolean);
}

function examples({ label, photos }) {
  const links = photos.map((id) =>
    element(
      "a",
      { href: address(id, "large"), target: "_blank" },
      element("img", { src: address(id, "small"), alt: `A photo of ${readable(label)}` }),
    ),
  );
  const title = photos.length ? `Most alike in ${readable(label)}` : `No other photo of ${readable(label)}`;
  return element("div", {}, element("h3", {}, title), element("div", { className: "three" }, ...links));
}

function drawCard(card, decide) {
  const [label, decided] = card.standing;
  if ($("#card").dataset.id !== card.id) {
    // A new element, since an old one would go on showing the last photo until this one has come.
    const source = address(card.id, "large");
    $("#photo").replaceWith(element("img", { id: "photo", src: source, alt: "The photo to decide on" }));
    $("#whole").href = source;
    $("#examples").replaceChildren(...card.examples.map(examples));
    $("#card").dataset.id = card.id;
    $("#new-name").value = "";
    $("#adding").open = state.overview.classes.length < 2;
    scrollTo(0, 0);
  }
  $("#path").textContent = card.path + (card.copies ? ` (and its copies: ${card.copies})` : "");
  $("#title").textContent = label !== null ? `Labelled ${readable(label)}` : decided ? "Left out" : "No label yet";
  $("#opinion").textContent = opinion(card);
  $("#choices").replaceChildren(...choices(card, decide));
  const classes = state.overview.classes.map((name, place) =>
    button(CLASS_KEYS[place], readable(name), () => decide([name, true]), "minor"),
  );
  $("#classes").replaceChildren(...classes);
}

function drawStrip(goTo) {
  const { cards, place } = walk();
  const first = Math.max(0, place - STRIP_BEFORE);
  const tiles = cards.slice(first, first + STRIP_LENGTH).map((card, offset) => {
    const caption = card.standing[1]
      ? `✓ ${outcome(card)}`
      : [card.filed, card.suggested].filter(Boolean).map(readable).join(" → ");
    const properties = { type: "button", title: card.path, onclick: () => goTo(first + offset) };
    const tile = element("button", properties, thumbnail(card.id), element("span", {}, caption));
    tile.ariaCurrent = first + offset === place;
    return tile;
  });
  $("#strip").replaceChildren(...tiles);
}

// `actions` has decide(standing), goTo(place) and open(queue).
export function draw(actions) {
  $("#problem").hidden = !state.problem;
  $("#problem").textContent = state.problem;
  $("#status").textContent = state.status;
  if (state.problem) scrollTo(0, 0);
  if (!state.overview) return;
  const { lab, counts, notes, file } = state.overview;
  const card = current();
  document.title = $("#lab").textContent = `Labels of ${lab}`;
  const tabs = Object.entries(counts).map(([queue, count]) => {
    const tab = button("", QUEUES[queue], () => actions.open(queue));
    tab.append(element("b", {}, count.toLocaleString("en")));
    tab.id = `open-${queue}`;
    tab.ariaCurrent = queue === state.queue;
    return tab;
  });
  $("#queues").replaceChildren(...tabs);
  $("#lead").textContent = lead();
  $("#lead").className = state.queue === "answers" ? "warning" : "";
  $("#card").hidden = $("#lead").hidden = !card;
  $("#empty").hidden = Boolean(card);
  $("#empty").textContent = counts[state.queue]
    ? `That was the last. Choose ${QUEUES[state.queue]} above to start again.`
    : EMPTY[state.queue];
  if (card) drawCard(card, actions.decide);
  drawStrip(actions.goTo);
  const saved = `Each decision is saved at once in ${file}, which training reads. No photo is moved or changed.`;
  $("#notes").replaceChildren(...[...notes, saved].map((note) => element("p", {}, note)));
  $("#undo").disabled = !state.undoable.length;
  $("#back").disabled = !walk().place;
  $("#skip").disabled = !card;
}
