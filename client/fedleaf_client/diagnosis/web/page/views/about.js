// The screen about the model: what it knows, how well it did, and where photos go.
import { settings } from "../settings.js";
import { percent, say } from "../words.js";
import { $, element, fill } from "./dom.js";

export function showAbout() {
  const { id, classes, tested, warnings } = settings.model;
  const trained = classes.filter((known) => known.source !== "untrained");
  fill(
    $("#about-model"),
    element("h2", settings.crops || say("title")),
    element("p", tested ? testedSentence(tested) : say("not_tested")),
    warnings.map((key) => element("p.warning", say(key))),
    element("p", say("known_classes")),
    element("ul", trained.map(classItem)),
    element("p", say(settings.on_device ? "private_app" : "private_server")),
    settings.on_device && navigator.serviceWorker?.controller && element("p", say("ready_offline")),
    element("p.soft", say("model", { name: id })),
    settings.on_device && element("a", { href: "licences.txt", target: "_blank" }, say("licences")),
  );
}

function testedSentence({ accuracy, photos, accuracy_interval: interval }) {
  const [low, high] = interval.map(percent);
  return say("tested", { share: percent(accuracy), count: photos, low, high });
}

function classItem(known) {
  return element(
    "li",
    element("b", known.crop_name !== settings.crops && known.crop_name && `${known.crop_name}: `, known.name),
    known.source === "other_labs" && element("p.soft", say("unverified")),
    known.advice && element("p.advice", known.advice),
  );
}

// Some browsers offer installing through this event. The others have it in their own menu.
export function wireAbout() {
  addEventListener("beforeinstallprompt", (event) => {
    $("#install").hidden = !settings.on_device;
    $("#install").onclick = () => {
      $("#install").hidden = true;
      event.prompt();
    };
  });
}
