// Building the page. Names and notes come from users, so they only ever become text nodes.
const SVG = "http://www.w3.org/2000/svg";
const addresses = new Map();

export function $(selector) {
  return document.querySelector(selector);
}

// element("p.note.small", { hidden: true }, "Text"). Children that are false, null or empty are left out.
export function element(description, ...children) {
  const [tag, ...classes] = description.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes.filter(Boolean));
  if (children[0]?.constructor === Object) {
    for (const [name, value] of Object.entries(children.shift())) {
      if (name.includes("-")) node.setAttribute(name, value);
      else node[name] = value;
    }
  }
  node.append(...children.flat().filter(Boolean));
  return node;
}

export function button(description, label, onclick) {
  return element(`button.${description}`, { type: "button", onclick }, label);
}

export function icon(name) {
  const svg = document.createElementNS(SVG, "svg");
  svg.setAttribute("aria-hidden", "true");
  svg.appendChild(document.createElementNS(SVG, "use")).setAttribute("href", `#icon-${name}`);
  return svg;
}

// A bar that is filled up to `share`, with a whisker over the `interval` if there is one.
export function bar(share, interval) {
  const node = element("div.bar", element("div.fill"), interval && element("div.whisker"));
  node.style.setProperty("--share", share);
  interval?.forEach((end, place) => node.style.setProperty(place ? "--high" : "--low", end));
  return node;
}

export function image(description, blob, alt = "") {
  if (!addresses.has(blob)) addresses.set(blob, URL.createObjectURL(blob));
  return element(`img.${description}`, { loading: "lazy", src: addresses.get(blob), alt });
}

// A deleted picture takes up room on the disk for as long as an address points to it.
export function forgetImagesBut(blobs) {
  for (const [blob, address] of addresses) {
    if (blobs.has(blob)) continue;
    URL.revokeObjectURL(address);
    addresses.delete(blob);
  }
}

// Replaces only the children that differ, so that an answer arriving elsewhere takes no focus or tap away.
export function fill(parent, ...children) {
  const wanted = children.flat().filter(Boolean);
  wanted.forEach((child, place) => {
    const present = parent.children[place];
    if (!present) parent.append(child);
    else if (!present.isEqualNode(child)) present.replaceWith(child);
  });
  while (parent.children.length > wanted.length) parent.lastElementChild.remove();
}
