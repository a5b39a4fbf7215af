// The screen on which records leave the device, as files that the user saves.
import { now } from "../clock.js";
import { exportedPhotos, labFolder } from "../export/lab-folder.js";
import { plantTable } from "../export/table.js";
import { zipFile } from "../export/zip.js";
import { recordedPlants } from "../plants.js";
import { plots } from "../plots.js";
import { say } from "../words.js";
import { $, element, fill } from "./dom.js";

function chosenPlants() {
  const plot = plots().find(({ key }) => `plot ${key}` === $("#export-plot").value);
  return plot ? plot.plants.reverse() : recordedPlants();
}

export async function showExport() {
  const options = plots().map(({ key, name }) => element("option", { value: `plot ${key}` }, name));
  fill($("#export-plot"), element("option", { value: "all" }, say("all_plots")), options);
  const photos = exportedPhotos(chosenPlants());
  const confirmed = photos.filter(({ known }) => known).length;
  $("#export-counts").textContent = say("export_photos_caption", { confirmed, unconfirmed: photos.length - confirmed });
  $("#export-table").disabled = !chosenPlants().length;
  $("#export-photos").disabled = !photos.length;
  $("#not-kept").hidden = Boolean(await navigator.storage?.persisted());
}

// The address is given up when the user leaves the screen. Until then, deleting its photos would free no room.
function download(blob, name) {
  const href = URL.createObjectURL(blob);
  element("a", { href, download: name }).click();
  addEventListener("hashchange", () => URL.revokeObjectURL(href), { once: true });
}

// As in 2027-03-09-140500.
function stamp() {
  return now().slice(0, 19).replace("T", "-").replaceAll(":", "");
}

async function exportPhotos() {
  $("#export-status").textContent = say("packing");
  try {
    const time = stamp();
    download(await zipFile(await labFolder(chosenPlants(), time)), `field-${time}.zip`);
    $("#export-status").textContent = "";
  } catch (error) {
    $("#export-status").textContent = say(error instanceof RangeError ? "export_too_large" : "export_failed");
  }
}

export function wireExport() {
  $("#export-plot").onchange = showExport;
  $("#export-table").onclick = () => download(plantTable(chosenPlants()), `plants-${stamp()}.csv`);
  $("#export-photos").onclick = exportPhotos;
}
