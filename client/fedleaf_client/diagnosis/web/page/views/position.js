// A plant's position, which is read only when the user asks for it.
import { changePlants } from "../plants.js";
import { stores } from "../store.js";
import { say } from "../words.js";
import { $, button, element, fill } from "./dom.js";

const OPTIONS = { enableHighAccuracy: true, timeout: 60_000 };
const DIGITS = 6;

// For each plant's id, the key of what is said while there is no position.
const remarks = new Map();

export function showPosition({ id, position }) {
  const text = position ? say("position", position) : remarks.has(id) && say(remarks.get(id));
  const control = position
    ? button("", say("remove_position"), () => changePlants([id], { position: null }))
    : button("", say("add_position"), () => locate(id));
  fill($("#position"), element("div", { "data-plant": id }, text && element("p", text), control));
}

function locate(id) {
  const tell = (remark, changes = {}) => {
    if (remark) remarks.set(id, remark);
    else remarks.delete(id);
    if (stores.plants.has(id)) changePlants([id], changes);
  };
  const found = ({ coords }) => {
    const [latitude, longitude] = [coords.latitude, coords.longitude].map((degrees) => Number(degrees.toFixed(DIGITS)));
    tell(null, { position: { latitude, longitude, metres: Math.ceil(coords.accuracy) } });
  };
  const failed = (error) => tell(error.code === error.PERMISSION_DENIED ? "position_refused" : "position_not_found");
  tell("finding_position");
  navigator.geolocation.getCurrentPosition(found, failed, OPTIONS);
}
