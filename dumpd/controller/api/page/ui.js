// The pieces that every part of the page is made of.

import { figure, printable } from "./dom.js";
import { addressWith, choose, chosen } from "./store.js";
import { useEffect, useErrorBoundary, useRef } from "./vendor/hooks.js";
import htm from "./vendor/htm.js";
import { h } from "./vendor/preact.js";

const asText = (child) => (Array.isArray(child) ? child.map(asText) : typeof child === "string" ? printable(child) : child);

/** Names, tags and prompts come from users. They only ever become text nodes, with their control characters shown. */
export const html = htm.bind((type, props, ...children) => h(type, props, ...asText(children)));

export const counted = (count, noun) => `${figure(count)} ${noun}${count === 1 ? "" : "s"}`;

export const numbered = (noun, numbers) =>
  `${noun}${numbers.length === 1 ? "" : "s"} ${numbers.slice(0, 12).join(", ")}${numbers.length > 12 ? " and more" : ""}`;

export function bytes(count) {
  const power = Math.max(0, Math.min(4, Math.floor(Math.log2(count || 1) / 10)));
  return `${Number((count / 1024 ** power).toFixed(1))}\u00a0${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function duration(seconds) {
  const [size, unit] = seconds < 120 ? [1, "s"] : seconds < 7200 ? [60, "min"] : [3600, "h"];
  return `${Math.floor(seconds / size)}\u00a0${unit}`;
}

export const clock = (at) => new Date(at).toLocaleTimeString("sv"); // Swedish writes ISO 8601.

export const age = (at) => `${clock(at)}, ${duration((Date.now() - at) / 1000)} ago`;

export function Time({ seconds }) {
  const date = new Date(seconds * 1000);
  return html`<time datetime=${date.toISOString()}>${date.toLocaleString("sv")}</time>`;
}

export const Badge = ({ tone = "", children }) => html`<span class="badge ${tone}">${children}</span>`;

export const Notice = ({ tone = "", children }) => html`<div class="notice ${tone}">${children}</div>`;

export const notices = (tone, texts) => texts.map((text) => html`<${Notice} tone=${tone}>${text}<//>`);

/** `columns` maps each heading to a row's cell. Rows keep their elements by `keyOf`, so no click or selection is lost. */
export function Table({ columns, rows, keyOf, isOpen = () => false }) {
  const cells = (row) => Object.entries(columns).map(([heading, cell]) => html`<td data-label=${heading}><div>${cell(row)}</div></td>`);
  return html`<table>
    <thead><tr>${Object.keys(columns).map((heading) => html`<th scope="col">${heading}</th>`)}</tr></thead>
    <tbody>${rows.map((row) => html`<tr key=${keyOf(row)} aria-current=${isOpen(row)}>${cells(row)}</tr>`)}</tbody>
  </table>`;
}

export const PAGE_SIZE = 20;

/** The query for the page of `list` that the address names. */
export function pageOf(list) {
  const { [`${list}-search`]: search, [`${list}-from`]: offset } = chosen();
  return { search, offset: Number(offset?.match(/^\d{1,9}$/)?.[0] ?? 0), limit: PAGE_SIZE };
}

export function Search({ list }) {
  const search = (event) => choose({ [`${list}-search`]: event.target.value, [`${list}-from`]: null });
  return html`<input type="search" aria-label="Search ${list}" placeholder="Search" value=${pageOf(list).search ?? ""} onInput=${search} />`;
}

export function Pager({ list, total }) {
  const { offset } = pageOf(list);
  if (!offset && total <= PAGE_SIZE) return null;
  const turn = (to) => () => choose({ [`${list}-from`]: Math.max(0, to) });
  const end = Math.min(total, offset + PAGE_SIZE);
  return html`<nav class="bar" aria-label="Pages of ${list}">
    <button disabled=${!offset} onClick=${turn(Math.min(offset, total) - PAGE_SIZE)}>Newer</button>
    <button disabled=${end >= total} onClick=${turn(end)}>Older</button>
    <span class="faint">${offset < total ? `${figure(offset + 1)} to ${figure(end)}` : "None"} of ${figure(total)}</span>
  </nav>`;
}

/** Without this, a part that cannot be rendered would leave old copies of the page on the screen. */
export function Guarded({ children }) {
  const [error] = useErrorBoundary();
  if (!error) return children;
  return html`<section><${Notice} tone="bad">This part cannot be shown: ${error.message}. Reload the page to try again.<//></section>`;
}

/** A section that a link opens. It takes the focus, since it may lie off the screen. */
export function Panel({ id, title, closing, aside, isStale, children }) {
  const section = useRef();
  useEffect(() => {
    section.current.focus({ preventScroll: true });
    section.current.scrollIntoView();
  }, []);
  return html`<section id=${id} ref=${section} tabindex="-1" class=${isStale ? "stale" : ""}>
    <div class="bar"><h2>${title}</h2>${aside}<a href=${addressWith(closing)} aria-label="Close ${title}">Close</a></div>
    ${children}
  </section>`;
}
