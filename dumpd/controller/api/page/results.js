// The list of comparisons, replays and scans that the controller keeps.

import { confirmed, useAction } from "./actions.js";
import { ask, linkTo, pathOf } from "./api.js";
import { Age, Missing, useLive } from "./live.js";
import { addressWith, choose, chosen, revision } from "./store.js";
import { Badge, Pager, Search, Table, Time, html, numbered, pageOf } from "./ui.js";

export const TONES = { match: "good", incomplete: "warn", diverged: "bad", failed: "bad" };
const SCAN_VERDICTS = { match: "no NaN or Inf arose", diverged: "NaN or Inf arose" };

export const titleOf = ({ kind, baseline, target }) =>
  ({ compare: `${target} against ${baseline}`, replay: `${target} replayed on ${baseline}`, scan: `Scan of ${target}` })[kind];

export function verdictOf({ kind, status, progress }) {
  if (status === "running") return `running, ${Math.floor(100 * progress)}%`;
  return status === "failed" ? "could not run" : (kind === "scan" && SCAN_VERDICTS[status]) || status;
}

const keysAndValues = (values) =>
  Object.entries(values).map(([key, value]) => `${key}=${typeof value === "string" ? value : JSON.stringify(value)}`).join(", ");

export const optionsOf = (options) => keysAndValues(options.pairs ? { ...options, pairs: `${options.pairs.length} given` } : options);

export function scopeOf({ filters, steps, ranks, sizes, tokens_checked: share }) {
  const filtered = Object.entries(filters).map(([whose, text]) => `${whose}'s filter ${text}`);
  const narrowed = Object.entries(ranks).filter(([side, some]) => some.length < sizes[side]);
  return [
    ...(filtered.length ? filtered : ["no filter"]),
    steps.length > 0 && (steps[0] === steps.at(-1) ? `step ${steps[0]}` : `steps ${steps[0]} to ${steps.at(-1)}`),
    ...narrowed.map(([side, some]) => `${side}'s ${numbered("rank", some)} of ${sizes[side]}`),
    !narrowed.length && "all ranks",
    share != null && `${Math.floor(100 * share + 1e-9)}% of tokens`,
  ].filter(Boolean).join("; ");
}

function placeOf({ module, name, tags }) {
  const hasTags = Object.keys(tags).length > 0;
  const tensor = hasTags ? `${name}[${keysAndValues(tags)}]` : name;
  return module === null ? tensor : `${module || "the root module"}${hasTags ? `, in ${tensor}` : ""}`;
}

export const causeOf = (cause) => `${placeOf(cause)}: ${cause.kind.replaceAll("_", " ")}`;

export function ResultActions({ result, act }) {
  const { id, status } = result;
  const [path, title, verb] = [pathOf("compare", id), titleOf(result), status === "running" ? "Stop" : "Delete"];
  const report = linkTo(`${path}/report.html`);
  async function remove() {
    if (!(await confirmed(`${title}: ${verb.toLowerCase()} it, with its result and its report? The captures stay.`, verb))) return;
    await ask(path, { method: "DELETE" });
    if (chosen().result === id) choose({ result: null });
  }
  return html`<span class="actions">
    ${!["running", "failed"].includes(status) && html`
      <a class="button" href=${report} target="_blank" aria-label="Open the report: ${title}">Open the report</a>
      <a class="button" href=${report} download="dumpd-${id}.html" aria-label="Download the report: ${title}">Download</a>`}
    <button aria-label="${verb} the result: ${title}" onClick=${act(remove)}>${verb}</button>
  </span>`;
}

export function Results() {
  const [act, outcome] = useAction();
  const query = pageOf("results");
  const list = useLive(() => ask("compare", { query }), query, { seconds: 2, version: revision.get(), isTyped: Boolean(query.search) });
  const columns = {
    Result: (result) => html`
      <a class="name" href=${addressWith({ result: result.id })}>${titleOf(result)}</a>
      <div class="faint"><${Time} seconds=${result.created} /></div>`,
    Verdict: (result) => html`
      <${Badge} tone=${TONES[result.status]}>${verdictOf(result)}<//> ${result.cause ? causeOf(result.cause) : result.error}
      ${result.scope && html`<div class="faint">${scopeOf(result.scope)}</div>`}
      ${Object.keys(result.options).length > 0 && html`<div class="faint">with <code>${optionsOf(result.options)}</code></div>`}`,
    Actions: (result) => html`<${ResultActions} result=${result} act=${act} />`,
  };
  const { comparisons, total } = list.data ?? {};
  return html`<section id="results" class=${list.isStale ? "stale" : ""}>
    <div class="bar"><h2>Results</h2><${Age} of=${list} /><${Search} list="results" /></div>
    <${Missing} of=${list} />
    ${total === 0 && html`<p class="empty">${query.search ? "No result fits the search." : "Nothing has been compared or scanned yet."}</p>`}
    ${total > 0 && html`<${Table} columns=${columns} rows=${comparisons} keyOf=${({ id }) => id} isOpen=${({ id }) => id === chosen().result} />`}
    ${list.data && html`<${Pager} list="results" total=${total} />`}
    <div class="pinned-below">${outcome}</div>
  </section>`;
}
