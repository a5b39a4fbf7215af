// Keeps the status page current, and says so plainly when it no longer is.

const INTERVAL_MS = 3000;
const TIMEOUT_MS = 10000;
const ENDED = "The command that served this page has ended. Its output, or fedleaf server status, says how the run stands.";

const stale = document.getElementById("stale");
let shownAt = new Date();

function show(html) {
  const fresh = new DOMParser().parseFromString(html, "text/html");
  const main = document.querySelector("main");
  if (!main.isEqualNode(fresh.querySelector("main"))) {
    main.replaceWith(fresh.querySelector("main"));
  }
  document.title = fresh.title;
  shownAt = new Date();
  stale.hidden = true;
}

function showStale(reason) {
  stale.textContent = `This is the state at ${shownAt.toLocaleTimeString()}. ${reason}`;
  stale.hidden = false;
}

async function refresh() {
  try {
    const response = await fetch(".", { signal: AbortSignal.timeout(TIMEOUT_MS) });
    (response.ok ? show : showStale)(await response.text());
  } catch {
    showStale(ENDED);
  }
  setTimeout(refresh, INTERVAL_MS);
}

setTimeout(refresh, INTERVAL_MS);
