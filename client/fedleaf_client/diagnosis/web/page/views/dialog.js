// A question that covers the page until it is answered.
import { say } from "../words.js";
import { button, element } from "./dom.js";

// Each choice is { value, label, style }. Resolves to the value of the one taken, or to nothing if the user backs out.
export function choose(question, body, choices) {
  return new Promise((resolve) => {
    const take = (value) => {
      resolve(value);
      dialog.remove();
    };
    const buttons = [...choices, { label: say("cancel") }].map(({ value, label, style }) =>
      button(style ?? "", label, () => take(value)),
    );
    const parts = [element("h2", question), element("div.body", body), element("div.choices", buttons)];
    const dialog = element("dialog", { "aria-label": question, onclose: () => take() }, parts);
    document.body.append(dialog);
    dialog.showModal();
  });
}
