// Keys and taps. One step runs at a time, and a key that comes meanwhile is dropped: it was meant for another photo.
import { decide, goTo, open, state, undo, walk } from "./state.js";
import { $, draw } from "./view.js";

const SLOW_MS = 400;
const actions = { decide: step(decide), goTo: step(goTo), open: step(open) };

function step(work) {
  return async (...given) => {
    if (document.body.ariaBusy === "true") return;
    document.body.ariaBusy = "true";
    state.problem = state.status = "";
    const notice = setTimeout(() => ($("#status").textContent = "Ranking the photos…"), SLOW_MS);
    try {
      await work(...given);
    } catch (error) {
      state.problem = error.message;
    }
    clearTimeout(notice);
    draw(actions);
    document.body.ariaBusy = "false";
  };
}

// On a keyboard of another script, or one that needs Shift for digits, a key goes by its place.
function keyOf({ key, code }) {
  if (/^[a-z0-9]$/i.test(key)) return key.toUpperCase();
  return key.length === 1 ? code.replace(/^(Key|Digit)/, "") : key;
}

function onKey(event) {
  if (event.target === $("#new-name")) {
    if (event.key === "Enter" && !event.isComposing) $("#add").click();
    return;
  }
  const withControl = event.ctrlKey || event.metaKey;
  const key = withControl ? keyOf(event) === "Z" && "U" : keyOf(event);
  const isHeld = event.repeat && !event.key.startsWith("Arrow");
  const target = [...document.querySelectorAll("[aria-keyshortcuts]")].find((node) => node.ariaKeyShortcuts === key);
  if (!target || event.altKey || isHeld || target.closest("[hidden]")) return;
  event.preventDefault();
  target.click();
}

$("#undo").onclick = step(undo);
$("#back").onclick = () => actions.goTo(walk().place - 1);
$("#skip").onclick = () => actions.goTo(walk().place + 1);
$("#add").onclick = () => {
  $("#new-name").blur();
  actions.decide([$("#new-name").value, true]);
};
addEventListener("keydown", onKey);
// The second tap of a double one would land on the next photo's button.
$("#card").addEventListener("click", (event) => event.detail > 1 && event.stopPropagation(), { capture: true });

step(async () => {
  await open("suspects");
  const { counts, likely } = state.overview;
  if (counts.answers) await open("answers");
  else if (counts.unlabelled && !likely) await open("unlabelled");
})();
