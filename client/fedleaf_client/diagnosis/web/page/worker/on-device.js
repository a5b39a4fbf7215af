// Diagnosis in this browser, with ONNX Runtime Web.
import { answerOf } from "../answers.js";
import { modelInput } from "./input.js";
import { copyOf, heatMapOf } from "./pictures.js";

const HOME = new URL("..", import.meta.url);

let runtime;
let session;

export async function load({ on_device: paths }) {
  if (session) return {};
  const [wasm, model] = await Promise.all([joined(paths.wasm), joined(paths.model).then(interleaved)]).catch(() => []);
  if (!model) return { trouble: "no_connection" };
  runtime = await import(new URL(paths.script, HOME));
  Object.assign(runtime.env.wasm, { wasmBinary: wasm, numThreads: 1 });
  session = await runtime.InferenceSession.create(model, { logSeverityLevel: 3 });
  return {};
}

async function joined(paths) {
  const pieces = [];
  for (const path of paths) {
    const { body } = await fetch(new URL(path, HOME));
    pieces.push(new Uint8Array(await new Response(body.pipeThrough(new DecompressionStream("gzip"))).arrayBuffer()));
  }
  const whole = new Uint8Array(pieces.reduce((sum, piece) => sum + piece.length, 0));
  let filled = 0;
  for (const piece of pieces) {
    whole.set(piece, filled);
    filled += piece.length;
  }
  return whole;
}

// The model comes with its even bytes first and its odd ones after, which compresses better.
function interleaved(bytes) {
  const evens = Math.ceil(bytes.length / 2);
  const whole = new Uint8Array(bytes.length);
  for (let at = 0; at < whole.length; at++) whole[at] = bytes[(at >> 1) + (at & 1) * evens];
  return whole;
}

export async function diagnose(photo, { model }) {
  const pixels = await modelInput(photo, model.size).catch(() => null);
  if (!pixels) return { error: "unreadable" };
  const outputs = await session.run({ photos: new runtime.Tensor("uint8", pixels, [1, model.size, model.size, 3]) });
  const probabilities = [...outputs.probabilities.data];
  if (!probabilities.every(Number.isFinite)) return { trouble: "model_failed" };
  // A model of fedleaf 0.1.0 gives neither strangeness nor heat.
  const answer = answerOf(probabilities, outputs.strangeness?.data[0] ?? 0, model.sure_from);
  const pictures = await copyOf(photo);
  if (outputs.heat) pictures.heatMap = await heatMapOf(photo.smallest, outputs.heat.data, outputs.heat.dims[1]);
  return { answer, pictures };
}
