// Names come from users, so they only ever become text nodes.
const $ = (selector, within = document) => within.querySelector(selector);
const NO_ANSWER = "the computer that serves this page did not answer";
const model = await (await fetch("api/model")).json();
let diagnoses = [];
let waiting = 0;
let queue = Promise.resolve();

function element(tag, text) {
  return Object.assign(document.createElement(tag), { textContent: text });
}

function percent(share) {
  return share > 0.99 ? "over 99%" : share < 0.01 ? "under 1%" : `${Math.round(100 * share)}%`;
}

function evidence(plant) {
  const terms = (text, photos, className) => [
    Object.assign(element("dt", text), { className }),
    element("dd", photos.join(", ")),
  ];
  const aside = new Map();
  for (const { photo, reason, label } of plant.set_aside) {
    const text = `Set aside as ${reason}${label && plant.rests_on ? `, but nearest to ${label}` : ""}`;
    aside.set(text, [...(aside.get(text) ?? []), photo]);
  }
  return [
    ...Object.entries(plant.seen_on).flatMap(([label, photos]) => terms(`${label}, seen on`, photos, "seen")),
    ...[...aside].flatMap(([text, photos]) => terms(text, photos, "aside")),
  ];
}

function card(answer) {
  const article = $("#card").content.firstElementChild.cloneNode(true);
  $(".name", article).textContent = answer.photo;
  if (answer.plant) {
    const { rests_on, photos } = answer.plant;
    $(".name", article).append(`, from ${rests_on} of ${photos} photo${photos > 1 ? "s" : ""}`);
    $(".evidence", article).append(...evidence(answer.plant));
  }
  if (answer.picture) $(".picture", article).src = answer.picture;
  if (answer.error) {
    article.className = "error";
    $("h2", article).textContent = "Not read";
    $(".advice", article).textContent = `${answer.error[0].toUpperCase()}${answer.error.slice(1)}.`;
    return article;
  }
  article.className = answer.sure ? "sure" : "doubt";
  $("h2", article).textContent = answer.sure ? answer.label : "Not sure";
  $(".advice", article).textContent = model.doubts[answer.doubt] ?? "";
  if (answer.doubt === "unfamiliar") return article;
  if (answer.heat_map) $(".heat", article).src = answer.heat_map;
  if (answer.unverified) $(".caveat", article).textContent = model.caveat;
  if (answer.affected !== null) $(".affected", article).textContent = `Leaf area affected: ${percent(answer.affected)}`;
  for (const [label, share] of Object.entries(answer.probabilities).sort((a, b) => b[1] - a[1]).slice(0, 3)) {
    const bar = Object.assign(document.createElement("div"), { className: "bar" });
    bar.style.setProperty("--share", `${100 * share}%`);
    $(".bars", article).append(element("span", label), element("span", percent(share)), bar);
  }
  return article;
}

async function post(path, name, body) {
  const response = await fetch(`api/${path}?${new URLSearchParams({ name })}`, { method: "POST", body });
  return { photo: name, ...(await response.json()) };
}

// Some phones call every photo image.jpg, and the plant's answer must tell them apart.
function freeName(wanted) {
  let name = wanted;
  for (let number = 2; diagnoses.some(({ photo }) => photo === name); number++) name = `${wanted} (${number})`;
  return name;
}

async function diagnose(file) {
  const photo = freeName(file.name);
  const tooLarge = { photo, error: `it is over ${model.max_bytes / 1e6} MB; use a smaller copy` };
  const unsent = { photo, error: `it is no file, or ${NO_ANSWER}` };
  const answer = file.size > model.max_bytes ? tooLarge : await post("diagnose", photo, file).catch(() => unsent);
  const { picture, heat_map, ...diagnosis } = answer;
  diagnoses.push(diagnosis);
  $("#results").prepend(card(answer));
  $("#tools").hidden = false;
}

async function plant() {
  if (!$("#one-plant").checked || !diagnoses.length) return [];
  return [await post("combine", "The plant", JSON.stringify(diagnoses))];
}

// One step at a time, so that the plant's answer and the CSV always cover the photos on the page.
function inTurn(step) {
  queue = queue.then(step).catch(() => ($("#status").textContent = `Stopped: ${NO_ANSWER}.`));
}

function showPlant() {
  inTurn(async () => {
    $("#plant").replaceChildren();
    $("#plant").append(...(await plant()).map(card));
  });
}

function count(change) {
  waiting += change;
  $("#status").textContent = waiting ? `Looking… ${waiting} to go` : "";
}

function add(files) {
  count(files.length);
  for (const file of files) inTurn(() => diagnose(file).finally(() => count(-1)));
  showPlant();
}

async function download() {
  const response = await fetch("api/csv", { method: "POST", body: JSON.stringify([...diagnoses, ...(await plant())]) });
  if (!response.ok) throw new Error(response.statusText);
  const href = URL.createObjectURL(await response.blob());
  Object.assign(document.createElement("a"), { href, download: "diagnoses.csv" }).click();
}

function clear() {
  diagnoses = [];
  $("#results").replaceChildren();
  $("#tools").hidden = true;
}

function describeModel() {
  const { tested } = model;
  $("#crops").textContent = model.crops.filter((crop) => crop !== "unspecified").join(", ");
  $("#warnings").append(...model.warnings.map((warning) => element("p", warning)));
  $("#classes").append(
    ...model.classes.map((label) => element("li", model.unverified.includes(label) ? `${label} (unverified locally)` : label)),
  );
  $("#tested").textContent = tested
    ? `It got ${percent(tested.accuracy)} of the lab's ${tested.photos} test photos right ` +
      `(probably between ${tested.accuracy_interval.map(percent).join(" and ")}). It knows these classes:`
    : "It carries no test figures. It knows these classes:";
}

for (const input of [$("#camera"), $("#files")]) {
  input.onchange = () => {
    add([...input.files]);
    input.value = "";
  };
}
document.ondragover = document.ondragleave = document.ondrop = (event) => {
  event.preventDefault();
  document.body.classList.toggle("dragging", event.type === "dragover");
  if (event.type === "drop") add([...event.dataTransfer.files]);
};
$("#one-plant").onchange = showPlant;
$("#show-heat").onchange = () => document.body.classList.toggle("with-heat", $("#show-heat").checked);
$("#show-heat").onchange();
$("#download").onclick = () => inTurn(download);
$("#clear").onclick = () => {
  inTurn(clear);
  showPlant();
};
describeModel();
