// Names, tags and prompts come from users, so they only ever become text nodes.

export const $ = (selector, within = document) => within.querySelector(selector);

/** As in the terminal: a name must not be able to hide or reorder the text around it. */
export const printable = (text) =>
  text.replace(/[\p{Cc}\p{Bidi_Control}]/gu, (character) => {
    const code = character.charCodeAt(0).toString(16);
    return character === "\n" ? character : code.length > 2 ? `\\u${code.padStart(4, "0")}` : `\\x${code.padStart(2, "0")}`;
  });

export function element(tag, attributes = {}, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") made.addEventListener(name, value);
    else if (value !== false && value != null) made.setAttribute(name, value);
  }
  const shown = children.flat().filter((child) => child != null && child !== false);
  made.append(...shown.map((child) => (typeof child === "string" ? printable(child) : child)));
  return made;
}

export const badge = (text, tone = "") => element("span", { class: `badge ${tone}` }, text);

export function table(headings, rows) {
  const head = element("tr", {}, headings.map((text) => element("th", { scope: "col" }, text)));
  const body = rows.map((cells) => element("tr", {}, cells.map((cell) => element("td", {}, cell))));
  return element("table", {}, element("thead", {}, head), element("tbody", {}, body));
}

export function figure(value) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (Number.isInteger(value) && size < 1e9) return value.toLocaleString("en");
  return size < 1e-3 || size >= 1e5 ? value.toExponential(1) : String(Number(value.toPrecision(7)));
}

/** A measure, with as many digits as the verdict gives it. */
export const brief = (value) => (value == null ? "not finite" : figure(Number(value.toPrecision(2))));

export const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

/** Clears and sizes a canvas, in CSS pixels. */
export function pen(canvas, width, height) {
  const density = Math.min(window.devicePixelRatio, 30000 / width);
  [canvas.width, canvas.height] = [width * density, height * density];
  Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
  const context = canvas.getContext("2d");
  context.scale(density, density);
  return Object.assign(context, { font: "11px system-ui, sans-serif", textBaseline: "middle" });
}

export function whenLookChanges(redraw) {
  window.addEventListener("resize", redraw);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
}
