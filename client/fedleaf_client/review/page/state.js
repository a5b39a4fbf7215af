// The queues as this tab has walked them, and the requests that change a photo's standing.
// A standing is [label, decided]. A photo that is left out is [null, true].

export const state = { overview: null, queue: "suspects", walks: {}, undoable: [], status: "", problem: "" };

export function walk() {
  return (state.walks[state.queue] ??= { cards: [], place: 0 });
}

export function current() {
  return walk().cards[walk().place];
}

async function post(path, request) {
  let response;
  try {
    response = await fetch(path, { method: "POST", body: JSON.stringify(request) });
  } catch {
    throw new Error("fedleaf review does not answer. Start it again, then repeat the last step.");
  }
  const answer = await response.json().catch(() => ({ error: "fedleaf review failed. Its terminal says why." }));
  state.overview = answer.overview ?? state.overview;
  return answer;
}

// Past the last card, it fetches more. The server then ranks again with what has been decided.
export async function goTo(place) {
  const { cards } = walk();
  if (place >= cards.length) {
    const answer = await post("api/cards", { queue: state.queue, passed: cards.map((card) => card.id) });
    if (answer.error) throw new Error(answer.error);
    cards.push(...answer.cards);
  }
  walk().place = Math.max(0, Math.min(place, cards.length));
}

// A queue starts afresh each time, so skipped photos come again.
export async function open(queue) {
  state.queue = queue;
  delete state.walks[queue];
  await goTo(0);
}

async function change(card, wanted) {
  const answer = await post("api/decide", { id: card.id, wanted, seen: card.standing }).catch((error) => ({
    error: error.message,
  }));
  card.standing = answer.standing ?? card.standing;
  if (answer.error) throw new Error(`Not saved. ${answer.error}`);
}

export async function decide(wanted) {
  const card = current();
  const step = { card, before: card.standing, queue: state.queue, walk: walk(), place: walk().place };
  await change(card, wanted);
  state.undoable.push({ ...step, after: card.standing });
  state.status = `Saved: ${outcome(card)}.`;
  await goTo(step.place + 1);
}

export async function undo() {
  const step = state.undoable.at(-1);
  if (!step) return;
  state.queue = step.queue;
  state.walks[step.queue] = step.walk;
  step.walk.place = step.place;
  step.card.standing = step.after;
  try {
    await change(step.card, step.before);
    state.status = "Undone.";
  } finally {
    // A step that could not be saved stays, to be tried again. One that another tab has overtaken goes.
    if (step.card.standing !== step.after) state.undoable.pop();
  }
}

export function outcome({ standing: [label, decided], filed }) {
  if (!decided) return "no decision";
  if (label === null) return "left out";
  if (label === filed) return `${readable(label)} is right`;
  return filed === null ? `labelled ${readable(label)}` : `${readable(filed)} changed to ${readable(label)}`;
}

// A class without its underscores, and without the crop if all classes are of one.
export function readable(label) {
  const crops = new Set([label, ...state.overview.classes].map((name) => name.match(/^(.+?)___./)?.[1]));
  const named = (_, crop, name) => (crops.size === 1 ? name : `${name} (${crop})`);
  return label.replace(/^(.+?)___(.+)/, named).replaceAll("_", " ");
}
