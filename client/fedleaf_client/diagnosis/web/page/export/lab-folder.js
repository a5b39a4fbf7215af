// Plants as the files of a lab's folder. Only photos whose class a person confirmed go to train/.
import { ask } from "../looker.js";
import { livePhotos } from "../plants.js";
import { settings } from "../settings.js";
import { stores } from "../store.js";
import { SOMETHING_ELSE, classOf } from "../verdict.js";
import { csvFile } from "./csv.js";
import { plantTable } from "./table.js";

const MAX_NAME = 60;

// Each as { plant, photo, known }, where `known` is the confirmed class if a model can learn from it.
export function exportedPhotos(plants) {
  return plants.flatMap((plant) =>
    livePhotos(plant)
      .filter((photo) => stores.pictures.has(photo.id))
      .map((photo) => {
        const known = photo.confirmed && classOf(photo.confirmed);
        return { plant, photo, known: known === SOMETHING_ELSE ? null : known };
      }),
  );
}

// A list of [path, Blob]. `stamp` goes into the tables' names, so that several days can share one folder.
export async function labFolder(plants, stamp) {
  const photos = exportedPhotos(plants);
  const classes = [...new Set(photos.map(({ known }) => known).filter(Boolean))];
  const crops = [...new Set((classes.length ? classes : settings.model.classes).map((known) => known.crop))];
  const spellings = new Map(classes.map((known) => [known, spellingOf(known, crops.length > 1)]));
  const folders = safeFolders(spellings.values());
  const files = [];
  const plots = [["photo", "plot"]];
  for (const { plant, photo, known } of photos) {
    const { blob, ending } = await untagged(stores.pictures.get(photo.id));
    const name = `${plant.time.slice(0, 10)}_plant-${plant.number}_${photo.id}.${ending}`;
    files.push([`${known ? `train/${folders.get(spellings.get(known))}` : "unlabelled"}/${name}`, blob]);
    // Photos of one plant belong on one side of the split, even without a plot.
    plots.push([name, plant.plot.trim() || `plant ${plant.id}`]);
  }
  return [
    ["lab.toml", labFile(crops.length === 1 ? crops[0] : "", folders)],
    [`plots-${stamp}.csv`, csvFile(plots)],
    [`plants-${stamp}.csv`, plantTable(plants)],
    ...files,
  ];
}

function spellingOf(known, withCrop) {
  return withCrop && known.crop ? `${known.crop}___${known.bare}` : known.label;
}

// For each spelling, a name that is one plain folder on every system, and that fedleaf tells from the others.
function safeFolders(spellings) {
  const folders = new Map();
  const taken = new Set();
  const keyOf = (name) =>
    name
      .normalize("NFKC")
      .toLowerCase()
      .replace(/[\s_-]+/g, "");
  for (const spelling of new Set(spellings)) {
    const short = [...spelling].slice(0, MAX_NAME).join("");
    const plain = short.replace(/[<>:"/\\|?*\p{C}]|^[. ]+|[. ]+$/gu, "-");
    const safe = /^(con|prn|aux|nul|com\d|lpt\d)(\.|$)/i.test(plain) || !keyOf(plain) ? `class ${plain}` : plain;
    let name = safe;
    for (let number = 2; taken.has(keyOf(name)); number++) name = `${safe} ${number}`;
    taken.add(keyOf(name));
    folders.set(spelling, name);
  }
  return folders;
}

// Aliases give a class its own name back where its folder could not have it. JSON's strings are also TOML's.
function labFile(crop, folders) {
  const quoted = (text) => JSON.stringify(text).replaceAll("\x7f", "\\u007f");
  const aliases = [...folders].filter(([spelling, folder]) => spelling !== folder);
  const lines = [
    ...(crop ? [`crop = ${quoted(crop)}`] : []),
    ...(aliases.length ? ["[aliases]"] : []),
    ...aliases.map(([spelling, folder]) => `${quoted(folder)} = ${quoted(spelling)}`),
  ];
  return new Blob(lines.map((line) => `${line}\n`));
}

// A photo that still waits has no copy yet. One that this browser cannot read goes as it came: the lab may manage.
async function untagged({ copy, original }) {
  const blob = copy ?? (await ask("copy", original)).copy;
  if (blob) return { blob, ending: "jpg" };
  return { blob: original, ending: original.name.match(/\.(jpe?g|png|webp|tiff?|avif|hei[cf])$/i)?.[1] ?? "bin" };
}
