// Texts, shares and times in the user's language.
import { settings } from "./settings.js";

const PERCENT = new Intl.NumberFormat(settings.language, { style: "percent" });
const DAY = new Intl.DateTimeFormat(settings.language, { day: "numeric", month: "short" });
const MOMENT = new Intl.DateTimeFormat(settings.language, {
  day: "numeric",
  month: "short",
  hour: "numeric",
  minute: "2-digit",
});

export function say(key, fields = {}) {
  return settings.phrases[key].replace(/\{(\w+)\}/g, (_, name) => fields[name]);
}

export function percent(share) {
  return PERCENT.format(share);
}

// A model is never certain, so its probability is never rounded to 0% or 100%.
export function chance(probability) {
  if (probability > 0.99) return say("over", { share: percent(0.99) });
  if (probability < 0.01) return say("under", { share: percent(0.01) });
  return percent(probability);
}

export function moment(time) {
  return MOMENT.format(new Date(time));
}

export function days(first, last) {
  return DAY.formatRange(new Date(first), new Date(last));
}
