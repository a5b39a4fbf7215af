// Notices stay at the top while they hold. A toast offers one action, and passes.
import { $, button, element, fill } from "./dom.js";

const TOAST_MS = 8000;
const notices = new Map();
let toastTimer;

// Each `topic` has one notice at most. Without a `text`, it is taken down.
export function notify(topic, text, { tone = "quiet", label, action } = {}) {
  if (text) notices.set(topic, { text, tone, label, action });
  else notices.delete(topic);
  fill($("#notices"), [...notices.values()].map(notice));
}

function notice({ text, tone, label, action }) {
  return element(`div.notice.${tone}`, element("p", text), label && button("small", label, action));
}

export function toast(text, label, action) {
  const close = () => $("#toast").replaceChildren();
  const act = () => {
    close();
    action();
  };
  $("#toast").replaceChildren(element("div.notice", element("p", text), button("small", label, act)));
  clearTimeout(toastTimer);
  toastTimer = setTimeout(close, TOAST_MS);
}
