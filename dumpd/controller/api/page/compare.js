// Starts comparisons, replays and scans. Each gets an address at once, where its result appears.

import { useAction } from "./actions.js";
import { ask } from "./api.js";
import { Field, valuesOf } from "./fields.js";
import { choose, chosen, go } from "./store.js";
import { html } from "./ui.js";
import { useState } from "./vendor/hooks.js";

const OPTIONS = [
  { key: "filter", label: "Only names with", kind: "text", hint: "a regex" },
  { key: "start_step", label: "From step", kind: "number", hint: "0" },
  { key: "end_step", label: "To step", kind: "number", hint: "the last" },
  { key: "allow_failed_pattern", label: "Names that may differ", kind: "text", hint: "a regex" },
  { key: "allow_skipped_pattern", label: "Names that may be skipped", kind: "text", hint: "a regex" },
  { key: "pairs", label: "Pairs", kind: "file", hint: "found by value, or paste a file from --write-pairs or from a result", isWide: true },
  { key: "others", label: "Other options", kind: "json", hint: 'JSON, such as {"noise": "stable/c2"}', isWide: true },
  { key: "exact", label: "Only equal bits agree", kind: "switch" },
  { key: "effects", label: "Rank modules by their effect on the result", kind: "switch", needsReplay: true },
  { key: "quantized", label: "The target is quantized", kind: "switch" },
  { key: "common_tokens", label: "Only tokens that both have", kind: "switch" },
];

async function start(route, body) {
  const { id } = await ask(route, { body: { ...body, wait: 0 } });
  go({ result: id });
}

export const startScan = (capture) => start("scan", { capture });

export function CompareForm({ references }) {
  const [act, outcome] = useAction();
  const [typed, setTyped] = useState({});
  const { baseline, target } = chosen();
  const reference = references.find((name) => name === chosen().reference);
  const fields = OPTIONS.filter(({ needsReplay }) => reference || !needsReplay);
  function compare() {
    if (!target || !(baseline || reference)) throw new RangeError("Pick one capture as the baseline, which you trust, and one as the target.");
    const { others, ...options } = valuesOf(fields, typed);
    if (others != null && others.constructor !== Object) throw new RangeError('Give the other options as JSON, such as {"noise": "stable/c2"}.');
    const given = Object.entries(options).filter(([, value]) => value !== null);
    return start("compare", { ...Object.fromEntries(given), ...others, target, ...(reference ? { reference } : { baseline }) });
  }
  const inputs = (isSwitch) =>
    fields
      .filter(({ kind }) => (kind === "switch") === isSwitch)
      .map((field) => html`<${Field} key=${field.key} field=${field} value=${typed[field.key]} onEdit=${(value) => setTyped({ ...typed, [field.key]: value })} />`);
  const inUse = fields.filter(({ key }) => typed[key]).map(({ key }) => key);
  const named = (id, side) => (id ? html`<code>${id}</code>` : html`<span class="faint">the ${side} that you pick</span>`);
  const against = html`<select aria-label="Compare against" value=${reference ?? ""} onChange=${(event) => choose({ reference: event.target.value })}>
    <option value="">${baseline ?? "the baseline that you pick"}</option>
    ${references.map((name) => html`<option key=${name} value=${name}>a replay on ${name}</option>`)}
  </select>`;
  return html`<div id="compare">
    <div class="bar">
      <button class="primary" onClick=${act(compare)}>Compare</button>
      <span>${named(target, "target")} against ${references.length ? against : named(baseline, "baseline")}</span>
    </div>
    <details>
      <summary>Options${inUse.length > 0 && `: ${inUse.join(", ")}`}</summary>
      <div class="fields">${inputs(false)}</div>
      <div class="bar">${inputs(true)}</div>
    </details>
    ${outcome}
  </div>`;
}
