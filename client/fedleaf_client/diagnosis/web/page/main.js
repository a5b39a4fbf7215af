// Starts the page, and shows the screen that the address names.
import { goOffline } from "./offline.js";
import { livePlants } from "./plants.js";
import { startQueue } from "./queue.js";
import { settings } from "./settings.js";
import * as store from "./store.js";
import { waitingPhotos } from "./verdict.js";
import { showAbout, wireAbout } from "./views/about.js";
import { $, forgetImagesBut } from "./views/dom.js";
import { showExport, wireExport } from "./views/export.js";
import { notify } from "./views/notices.js";
import { showPlant, wirePlant } from "./views/plant.js";
import { showPlots } from "./views/plots.js";
import { say } from "./words.js";

const SCREENS = { plant: showPlant, plots: showPlots, export: showExport, about: showAbout };
const RELOAD = { label: say("reload"), action: () => location.reload() };

function translate() {
  document.documentElement.lang = settings.language;
  document.documentElement.dir = settings.right_to_left ? "rtl" : "ltr";
  document.title = [say("title"), settings.crops].filter(Boolean).join(": ");
  $("h1").textContent = settings.crops || say("title");
  for (const node of document.querySelectorAll("[data-say]")) node.textContent = say(node.dataset.say);
}

function show() {
  const [named, id] = location.hash.slice(1).split("/");
  const screen = Object.hasOwn(SCREENS, named) ? named : "plant";
  for (const name of Object.keys(SCREENS)) {
    $(`#${name}`).hidden = name !== screen;
    $(`nav [data-screen=${name}]`).setAttribute("aria-current", name === screen);
  }
  SCREENS[screen](id);
}

function showChange() {
  const toExport = { tone: "disease", label: say("tab_export"), action: () => (location.hash = "export/") };
  notify("store", store.health !== "ok" && say(`store_${store.health}`), toExport);
  onbeforeunload = store.health === "failed" ? (event) => event.preventDefault() : null;
  const count = livePlants().filter((plant) => waitingPhotos(plant).length).length;
  notify("queue", count > 1 && say("plants_waiting", { count }));
  show();
  forgetImagesBut(new Set([...store.stores.pictures.values()].flatMap(Object.values)));
}

function showTrouble({ trouble, reason } = {}) {
  notify("trouble", trouble && say(trouble, { reason }), { tone: "doubt", ...(trouble !== "no_connection" && RELOAD) });
}

async function start() {
  $("#unstarted").remove();
  translate();
  wireAbout();
  const offline = settings.on_device && goOffline();
  try {
    await store.load();
  } catch (error) {
    return notify("store", say(error.name === "VersionError" ? "store_newer" : "store_closed"), {
      tone: "disease",
      ...RELOAD,
    });
  }
  store.put("models", settings.model);
  await store.saveAndRefill();
  wirePlant();
  wireExport();
  store.onChange(showChange);
  onhashchange = () => {
    show();
    scrollTo(0, 0);
  };
  showChange();
  await offline;
  startQueue(showTrouble);
}

start();
