// Diagnosis by `fedleaf serve`, which also applies a recipe's preprocessing.
import { Photo } from "./photo.js";
import { copyOf } from "./pictures.js";

const PATIENCE_MS = 180_000;
const REFUSALS = { 409: { trouble: "model_changed" }, 413: { error: "too_large" } };

export async function diagnose(photo, { model }) {
  const address = new URL(`../api/diagnose?model=${model.id}`, import.meta.url);
  const request = { method: "POST", body: photo.bytes, signal: AbortSignal.timeout(PATIENCE_MS) };
  const response = await fetch(address, request).catch(() => null);
  const said = await response?.json().catch(() => null);
  if (!said) return { trouble: "no_connection" };
  if (response.status === 422)
    return { error: /limit|megapixels|memory/.test(said.error) ? "too_large" : "unreadable" };
  if (response.status === 500) return { trouble: "server_failed", reason: said.error };
  if (!response.ok) return REFUSALS[response.status] ?? { trouble: "no_connection" };

  const labels = model.classes.map((known) => known.label).filter((label) => Object.hasOwn(said.probabilities, label));
  const probabilities = labels.map((label) => said.probabilities[label]);
  const answer = { probabilities, best: labels.indexOf(said.label), doubt: said.doubt, affected: said.affected };
  // The server reads kinds of file that the browser does not, such as TIFF.
  const pictures = await copyOf(photo).catch(() => copyOf(new Photo(bytesOf(said.picture))));
  if (said.heat_map) pictures.heatMap = new Blob([bytesOf(said.heat_map)], { type: "image/jpeg" });
  return { answer, pictures };
}

function bytesOf(dataAddress) {
  return Uint8Array.from(atob(dataAddress.split(",")[1]), (character) => character.charCodeAt(0)).buffer;
}
