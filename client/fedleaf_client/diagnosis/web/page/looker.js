// The page's side of the worker, in which photos are decoded and diagnosed so that the page never freezes.
import { settings } from "./settings.js";

const replies = new Map();
let worker;
let asked = 0;

function start() {
  worker = new Worker(new URL("worker/main.js", import.meta.url), { type: "module" });
  worker.onmessage = ({ data }) => {
    replies.get(data.number)(data.reply);
    replies.delete(data.number);
  };
  worker.onerror = () => {
    worker.terminate();
    worker = undefined;
    for (const resolve of replies.values()) resolve({ trouble: settings.on_device ? "model_failed" : "no_connection" });
    replies.clear();
  };
}

// The reply to one of the worker's jobs. It has `trouble` if the fault is not the photo's.
// The worker gets the file's bytes: the file itself would keep its room on the disk until the worker forgot it.
export async function ask(job, file) {
  const bytes = await file?.arrayBuffer().catch(() => new ArrayBuffer(0));
  if (!worker) start();
  const number = asked++;
  worker.postMessage({ number, job, bytes, settings }, bytes ? [bytes] : []);
  return new Promise((resolve) => replies.set(number, resolve));
}
