// The worker: it takes jobs from the page, and replies to each.
import * as onDevice from "./on-device.js";
import * as onServer from "./on-server.js";
import { Photo } from "./photo.js";
import { copyOf } from "./pictures.js";

const JOBS = {
  load: (_, settings) => (settings.on_device ? onDevice.load(settings) : {}),
  diagnose: (photo, settings) => (settings.on_device ? onDevice : onServer).diagnose(photo, settings),
  copy: (photo) => copyOf(photo).catch(() => ({})),
};

self.onmessage = async ({ data: { number, job, bytes, settings } }) => {
  const photo = bytes && new Photo(bytes);
  try {
    self.postMessage({ number, reply: await JOBS[job](photo, settings) });
  } catch (error) {
    console.error(error);
    self.postMessage({ number, reply: { trouble: "model_failed" } });
  } finally {
    photo?.close();
  }
};
