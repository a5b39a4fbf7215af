// Deleting, which can be undone until the bin is emptied.
import { bin, changePhoto, changePlants, emptyBin } from "../plants.js";
import { say } from "../words.js";
import { choose } from "./dialog.js";
import { button, element } from "./dom.js";
import { toast } from "./notices.js";
import { thumbnail } from "./photos.js";

export async function deletePlants(ids, afterUndo) {
  await changePlants(ids, { deleted: true });
  toast(say("deleted"), say("undo"), () => changePlants(ids, { deleted: false }).then(afterUndo));
}

// Nothing if the bin is empty.
export function binCard() {
  const items = bin();
  if (!items.length) return null;
  const empty = button("danger", say("empty_bin"), askToEmpty);
  return element("article.card.bin", element("h2", say("bin")), empty, element("div.list", items.map(row)));
}

function row({ plant, photo }) {
  const restore = () =>
    photo ? changePhoto(plant.id, photo.id, { deleted: false }) : changePlants([plant.id], { deleted: false });
  const name = [say("plant", plant), photo && say("photo", { number: plant.photos.indexOf(photo) + 1 })];
  return element(
    "div.item",
    { "data-id": (photo ?? plant).id },
    thumbnail(photo ?? plant.photos[0]),
    element("p", element("b", name.filter(Boolean).join(", ")), element("span.soft", plant.plot)),
    button("small", say("restore"), restore),
  );
}

async function askToEmpty() {
  const count = bin().reduce((sum, { plant, photo }) => sum + (photo ? 1 : plant.photos.length), 0);
  const choices = [{ value: true, label: say("empty_bin"), style: "danger" }];
  if (await choose(say("empty_bin_question", { count }), [], choices)) emptyBin();
}
