// Diagnosis by `fedleaf serve`, which also applies a recipe's preprocessing.
import { copyOf, decoded } from "./pictures.js";

const PATIENCE_MS = 180_000;
const REFUSALS = { 409: { trouble: "model_changed" }, 413: { error: "too_large" }, 500: { trouble: "model_failed" } };

export async function diagnose(file, { model }) {
  const address = new URL(`../api/diagnose?model=${model.id}`, import.meta.url);
  const response = await fetch(address, { method: "POST", body: file, signal: AbortSignal.timeout(PATIENCE_MS) }).catch(
    () => null,
  );
  const said = await response?.json().catch(() => null);
  if (!said) return { trouble: "no_connection" };
  if (response.status === 422) return { error: /limit|megapixels|memory/.test(said.error) ? "too_large" : "unreadable" };
  if (!response.ok) return REFUSALS[response.status] ?? { trouble: "no_connection" };

  const labels = model.classes.map((known) => known.label).filter((label) => Object.hasOwn(said.probabilities, label));
  const probabilities = labels.map((label) => said.probabilities[label]);
  const answer = { probabilities, best: labels.indexOf(said.label), doubt: said.doubt, affected: said.affected };
  // The server reads kinds of file that the browser does not, such as TIFF.
  const bitmap = (await decoded(file)) ?? (await decoded(blobOf(said.picture)));
  const pictures = await copyOf(bitmap).finally(() => bitmap.close());
  if (said.heat_map) pictures.heatMap = blobOf(said.heat_map);
  return { answer, pictures };
}

function blobOf(dataAddress) {
  const bytes = Uint8Array.from(atob(dataAddress.split(",")[1]), (character) => character.charCodeAt(0));
  return new Blob([bytes], { type: "image/jpeg" });
}
