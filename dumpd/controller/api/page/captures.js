// The list of captures, and what can be done with each.

import { confirmed, useAction } from "./actions.js";
import { ask, linkTo, pathOf } from "./api.js";
import { CompareForm, startScan } from "./compare.js";
import { figure } from "./dom.js";
import { Age, Missing, useLive } from "./live.js";
import { addressWith, choose, chosen, revision } from "./store.js";
import { Badge, Pager, Search, Table, Time, bytes, html, pageOf } from "./ui.js";

const TONES = { complete: "good", recording: "warn", incomplete: "bad" };
const PROBLEMS_SHOWN = 2;

const isWatching = (capture) => capture.status === "recording" && capture.settings.trigger && !capture.steps;

export function Marks({ capture }) {
  const { status, settings, fired, pinned, dropped } = capture;
  return html`<span class="marks">
    <${Badge} tone=${TONES[status]}>${isWatching(capture) ? `watching for ${settings.trigger.when?.join(", ") ?? "nonfinite"}` : status}<//>
    ${fired && html`<${Badge} tone="bad">trigger fired<//>`}
    ${dropped > 0 && html`<${Badge} tone="bad">${figure(dropped)} dropped<//>`}
    ${pinned && html`<${Badge}>pinned<//>`}
  </span>`;
}

function Status({ capture }) {
  const { stop_reason: reason, steps, ending, fired, problems } = capture;
  const isAsAsked = ["steps", "closed"].includes(reason) && steps;
  const lines = [fired || (!isAsAsked && ending), ...problems.slice(0, PROBLEMS_SHOWN)].filter(Boolean);
  if (problems.length > PROBLEMS_SHOWN) lines.push("Open it to see all its problems.");
  return html`<${Marks} capture=${capture} />${lines.map((text) => html`<div class="faint">${text}</div>`)}`;
}

function stepsOf(capture) {
  const { status, steps, steps_asked: asked, settings } = capture;
  if (isWatching(capture)) return "none until it fires";
  const isShort = asked && !settings.trigger && (status === "recording" || steps < asked);
  return isShort ? `${figure(steps)}\u00a0of\u00a0${figure(asked)}` : figure(steps);
}

export function CaptureActions({ capture: { id, pinned, status }, act }) {
  const path = pathOf("captures", id);
  async function pin() {
    await ask(`${path}/pin`, { method: pinned ? "DELETE" : "PUT" });
  }
  async function remove() {
    if (!(await confirmed(`Delete the capture ${id}? Its files cannot be brought back.`, "Delete"))) return;
    await ask(path, { method: "DELETE" });
    choose(Object.fromEntries(["baseline", "target", "capture"].filter((key) => chosen()[key] === id).map((key) => [key, null])));
    return `Deleted ${id}.`;
  }
  const isRecording = status === "recording";
  const [pinning, why] = [pinned ? "Unpin" : "Pin", pinned ? "It is pinned." : isRecording ? "It is recording." : null];
  return html`<span class="actions">
    <button aria-label="Scan ${id} for NaN and Inf" onClick=${act(() => startScan(id))}>Scan</button>
    <a class="button" aria-label="Download ${id}" aria-disabled=${isRecording} href=${isRecording ? null : linkTo(`${path}/archive`)} download="${id.replace("/", "-")}.tar">Download</a>
    <button class="pin" aria-label="${pinning} ${id}" onClick=${act(pin)}>${pinning}</button>
    <button aria-label="Delete ${id}" disabled=${pinned} title=${why} onClick=${act(remove)}>Delete</button>
  </span>`;
}

function choiceOf(side) {
  return ({ id }) =>
    html`<input type="radio" name=${side} aria-label="${id} as the ${side}" checked=${chosen()[side] === id} onChange=${() => choose({ [side]: id })} />`;
}

export function Captures({ jobs, references }) {
  const [act, outcome] = useAction();
  const query = { ...pageOf("captures"), newest_first: true };
  // Listing reads the captures' journals, so it is frequent only while one may grow.
  const seconds = jobs.some((job) => job.enabled) ? 1 : 3;
  const version = [revision.get(), jobs.map((job) => job.capture)];
  const list = useLive(() => ask("captures", { query }), query, { seconds, version, isTyped: Boolean(query.search) });
  const columns = {
    Capture: ({ id, created, filter, settings }) => html`
      <a class="name" href=${addressWith({ capture: id })} aria-label="Open ${id}">${id}</a>
      <div class="faint"><${Time} seconds=${created} /></div>
      <div class="faint">${settings.mode === "stats" ? "statistics" : "tensors"}${filter && html` where <code>${filter}</code>`}</div>`,
    Status: (capture) => html`<${Status} capture=${capture} />`,
    Steps: stepsOf,
    Tensors: ({ tensors }) => figure(tensors),
    Size: (capture) => bytes(capture.bytes),
    Baseline: choiceOf("baseline"),
    Target: choiceOf("target"),
    Actions: (capture) => html`<${CaptureActions} capture=${capture} act=${act} />`,
  };
  const { captures, total } = list.data ?? {};
  return html`<section id="captures" class=${list.isStale ? "stale" : ""}>
    <div class="bar"><h2>Captures</h2><${Age} of=${list} /><${Search} list="captures" /></div>
    <${Missing} of=${list} />
    ${total === 0 && html`<p class="empty">${query.search ? "No capture fits the search." : "Nothing has been captured yet."}</p>`}
    ${total > 0 && html`<${Table} columns=${columns} rows=${captures} keyOf=${({ id }) => id} isOpen=${({ id }) => id === chosen().capture} />`}
    ${list.data && html`<${Pager} list="captures" total=${total} />`}
    <div class="pinned-below">${outcome}</div>
    ${(total !== 0 || query.search) && html`<${CompareForm} references=${references} />`}
  </section>`;
}
