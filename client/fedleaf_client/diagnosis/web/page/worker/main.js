// The worker: it takes jobs from the page, and replies to each.
import * as onDevice from "./on-device.js";
import * as onServer from "./on-server.js";
import { copyOf, decoded } from "./pictures.js";

const JOBS = {
  load: (_, settings) => (settings.on_device ? onDevice.load(settings) : {}),
  diagnose: (file, settings) => (settings.on_device ? onDevice : onServer).diagnose(file, settings),
  async copy(file) {
    const bitmap = await decoded(file);
    return bitmap ? copyOf(bitmap).finally(() => bitmap.close()) : {};
  },
};

self.onmessage = async ({ data: { number, job, file, settings } }) => {
  try {
    self.postMessage({ number, reply: await JOBS[job](file, settings) });
  } catch (error) {
    console.error(error);
    self.postMessage({ number, reply: { trouble: "model_failed" } });
  }
};
