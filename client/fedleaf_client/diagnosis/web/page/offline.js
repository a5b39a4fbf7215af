// Installs the service worker, which downloads the app and its model, and tells the user how that is going.
import { HOME } from "./settings.js";
import { notify } from "./views/notices.js";
import { percent, say } from "./words.js";

const RETRY_MS = 5000;
const FAILURES = { QuotaExceededError: "download_no_room", DataError: "download_damaged" };
const RETRY_FAILURE_MS = 60_000;

let failure;
let isInstalled;
let retry;

// Resolves once the model can be loaded: at once, unless this is the first visit.
export async function goOffline() {
  const workers = navigator.serviceWorker;
  if (!workers || (await isForbidden(workers))) return notify("offline", say("not_offline"), { tone: "doubt" });
  new BroadcastChannel(`fedleaf download ${HOME}`).onmessage = ({ data }) => showProgress(data);
  const registration = await workers.getRegistration();
  isInstalled = registration?.scope === HOME.href && Boolean(registration.active);
  install();
  addEventListener("online", install);
  document.addEventListener("visibilitychange", () => document.hidden || install());
  if (!isInstalled) {
    notify("offline", say("downloading", { share: percent(0) }));
    await new Promise((resolve) => workers.addEventListener("controllerchange", resolve, { once: true }));
    isInstalled = true;
    notify("offline");
    notify("ready", say("ready_offline"), { tone: "healthy" });
    addEventListener("hashchange", () => notify("ready"), { once: true });
  }
  workers.addEventListener("controllerchange", () => location.reload());
}

// As at an https address whose certificate the browser does not trust.
function isForbidden(workers) {
  return register(workers).then(
    () => false,
    (error) => error.name === "SecurityError" || error.name === "NotSupportedError",
  );
}

function register(workers) {
  return workers.register("service-worker.js", { updateViaCache: "none" });
}

function showProgress(message) {
  failure = FAILURES[message.failure];
  if (message.share < 1) notify("offline", say("downloading", { share: percent(message.share) }));
}

// An installed app that cannot reach its site is the normal case in the field, and nothing is said of it.
async function install() {
  let registration;
  try {
    registration = await register(navigator.serviceWorker);
    if (registration.active) offerUpdate(registration);
    if (!registration.installing) await registration.update();
  } catch {
    if (!isInstalled) tryLater();
    return;
  }
  const worker = registration.installing;
  if (!worker) return;
  worker.onstatechange = () => {
    // The worker's word on why it failed may arrive a moment later.
    if (worker.state === "redundant") return void setTimeout(tryLater, 200);
    worker.onstatechange = null;
    notify("offline");
    if (registration.active) offerUpdate(registration);
  };
}

function tryLater() {
  const phrase = failure ?? (!isInstalled && "download_stopped");
  notify("offline", phrase && say(phrase), { tone: "doubt" });
  clearTimeout(retry);
  retry = setTimeout(install, failure ? RETRY_FAILURE_MS : RETRY_MS);
}

function offerUpdate(registration) {
  if (!registration.waiting) return;
  notify("update", say("update_ready"), { label: say("update"), action: () => registration.waiting?.postMessage("") });
}
