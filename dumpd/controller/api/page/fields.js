// Form fields for settings and options. Each kind says how a value is shown, and how typed text becomes a value.
// A field takes the words that the controller's errors advise, such as null. The controller checks the values.

import { html } from "./ui.js";

const UNITS = { b: 1, kb: 1e3, mb: 1e6, gb: 1e9, tb: 1e12, kib: 2 ** 10, mib: 2 ** 20, gib: 2 ** 30, tib: 2 ** 40 };

function fromJson(text, label) {
  try {
    return JSON.parse(text);
  } catch (error) {
    throw new RangeError(`${label} is not valid JSON: ${error.message}.`);
  }
}

const orNull = (read) => (text, label) => (/^(|null|none|all)$/i.test(text.trim()) ? null : read(text.trim(), label));
const asNumber = (text) => (Number.isFinite(Number(text)) ? Number(text) : text);

function asSize(text, label) {
  const [, count, unit] = text.toLowerCase().match(/^(\d+\.?\d*) *([kmgt]i?b|b)?$/) ?? [];
  if (!count) throw new RangeError(`${label} cannot be ${text}. Give a size such as 500MB or 20GiB.`);
  return Math.round(count * UNITS[unit ?? "b"]);
}

function exactSize(count) {
  const unit = ["TiB", "GiB", "MiB", "KiB", "B"].find((each) => count % UNITS[each.toLowerCase()] === 0);
  return `${count / UNITS[unit.toLowerCase()]} ${unit}`;
}

const KINDS = {
  text: { show: String, read: (text) => (["", "null"].includes(text.trim()) ? null : text.trim()) },
  number: { show: String, read: orNull(asNumber) },
  numbers: { show: (all) => all.join(", "), read: orNull((text) => (text.match(/[^\s,[\]]+/g) ?? []).map(asNumber)) },
  size: { show: exactSize, read: orNull(asSize) },
  file: { show: String, read: (text) => (text.trim() ? text : null) },
  json: { show: JSON.stringify, read: orNull((text, label) => (/^["[{\d]/.test(text) ? fromJson(text, label) : text)) },
};

/** For a key that the page has no label for, so that no setting is ever hidden. */
export const plainField = (key, value) => ({ key, label: key, kind: typeof value === "boolean" ? "switch" : "json" });

export const shown = ({ kind }, value) => (kind in KINDS ? (value == null ? "" : KINDS[kind].show(value)) : value);

/** The values of the fields that `typed` has. Throws a RangeError for text that cannot be read. */
export function valuesOf(fields, typed) {
  const read = ({ key, kind, label }) => [key, kind in KINDS ? KINDS[kind].read(typed[key], label) : typed[key]];
  return Object.fromEntries(fields.filter(({ key }) => key in typed).map(read));
}

export function Field({ field: { label, kind, hint, choices, isWide }, value, isEdited, onEdit }) {
  const classes = [kind === "switch" ? "switch" : "field", isWide && "wide", isEdited && "edited"].filter(Boolean).join(" ");
  if (kind === "switch") {
    return html`<label class=${classes}><input type="checkbox" checked=${Boolean(value)} onChange=${(event) => onEdit(event.target.checked)} /> ${label}</label>`;
  }
  const edit = (event) => onEdit(event.target.value);
  const typing = { class: "name", value: value ?? "", placeholder: hint, onInput: edit, spellcheck: false, autocomplete: "off", autocapitalize: "off" };
  const control = choices
    ? html`<select aria-label=${label} value=${value} onChange=${edit}>${choices.map(([each, text]) => html`<option key=${each} value=${each}>${text}</option>`)}</select>`
    : html`<${kind === "file" ? "textarea" : "input"} ...${typing} />`;
  return html`<label class=${classes}><span>${label}</span>${control}</label>`;
}
