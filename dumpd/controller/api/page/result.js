// One result: its verdict, what the verdict is about, and its evidence. The report has the rest.

import { useAction } from "./actions.js";
import { ask, linkTo, pathOf } from "./api.js";
import { brief, figure } from "./dom.js";
import { Age, Missing, useLive } from "./live.js";
import { ResultActions, TONES, causeOf, optionsOf, scopeOf, titleOf, verdictOf } from "./results.js";
import { revision } from "./store.js";
import { Notice, Panel, Time, counted, html, numbered } from "./ui.js";

const LINES_SHOWN = 8;

async function infoOf(id) {
  const { comparisons } = await ask("compare", { query: { search: id } });
  const found = comparisons.find((each) => each.id === id);
  if (found) return found;
  throw Object.assign(new Error(`There is no result ${id}. It was deleted, or it has expired.`), { status: 404 });
}

function whereOf({ step, ranks, tokens, source, baseline_name: other }) {
  const parts = [`step ${step}`, numbered("rank", ranks), tokens.length > 0 && numbered("token", [...new Set(tokens)])];
  return [...parts, source, other && `${other} in the baseline`].filter(Boolean).join("; ");
}

function outputsOf(outputs) {
  const spread = (most, mean) => `${brief(most)} at most, ${brief(mean)} on average`;
  return [
    outputs.next_tokens > 0 && `The next token's log-prob differs by ${spread(outputs.logprob_max_abs, outputs.logprob_mean_abs)}.`,
    `KL is ${spread(outputs.kl_max, outputs.kl_mean)}.`,
    `The top token changed at ${figure(outputs.top1_changed)} of ${counted(outputs.tokens, "position")}.`,
  ].filter(Boolean).join(" ");
}

const effectOf = ({ module, share }) => `${module || "the root module"}: ${(100 * share).toFixed(1)}%`;

const inexactOf = ({ module_class: name, modules }) =>
  `${name}: ${modules[0] || "the root module"}${modules.length > 1 ? ` and ${figure(modules.length - 1)} more` : ""}`;

/** JSON is YAML too, so the file also serves `dumpd compare --pairs`. */
function Pairs({ found, total, rules }) {
  const file = `data:application/json,${encodeURIComponent(JSON.stringify({ pairs: rules }))}`;
  return html`${figure(found)} of ${counted(total, "tensor")} were paired. <a href=${file} download="pairs.json">Download the pairs</a>`;
}

function linesOf(texts) {
  const rest = texts.length - LINES_SHOWN;
  const lines = [...texts.slice(0, LINES_SHOWN), ...(rest > 0 ? [`The report has ${figure(rest)} more.`] : [])];
  return texts.length > 0 && lines.map((text) => html`<div>${text}</div>`);
}

function Facts({ summary, options }) {
  const { cause, scope, bitwise, outputs, effects, pairs } = summary;
  const counts = ["passed", "failed", "skipped", "errored"].filter((key) => summary[key]).map((key) => `${figure(summary[key])} ${key}`);
  const isExcused = summary.verdict === "match" && summary.passed < summary.total;
  const facts = {
    Where: cause && whereOf(cause),
    Evidence: cause?.evidence,
    "Other causes": linesOf(summary.other_causes.map(causeOf)),
    Outputs: outputs && outputsOf(outputs),
    Effects: effects && linesOf(effects.map(effectOf)),
    "Not exact": linesOf(summary.inexact.map(inexactOf)),
    Pairs: pairs && html`<${Pairs} ...${pairs} />`,
    Scope: scope && scopeOf(scope),
    "Left out": scope?.left_out.join(", "),
    Options: optionsOf(options),
    Checked: `${counts.join(", ") || "nothing"}${isExcused ? ". What did not pass is covered or allowed." : ""}`,
    "Equal bits": bitwise && `${figure(bitwise.equal)} of ${figure(bitwise.total)} tensors`,
    Problems: linesOf(summary.problems),
    "Set-up differs": linesOf(summary.setup_differences),
    Notes: linesOf(summary.notes),
  };
  return html`<dl class="facts">${Object.entries(facts).map(([term, value]) => value && html`<dt>${term}</dt><dd>${value}</dd>`)}</dl>`;
}

function Summary({ id, options }) {
  const path = pathOf("compare", id);
  const summary = useLive(() => ask(path), id);
  if (!summary.data) return html`<${Missing} of=${summary} />`;
  return html`<${Facts} summary=${summary.data} options=${options} />
    <a href=${linkTo(path)} download="dumpd-${id}.json">Download the summary as JSON</a>`;
}

export function Result({ id }) {
  const [act, outcome] = useAction();
  const live = useLive(() => infoOf(id), id, { seconds: 1, version: revision.get() });
  const result = live.data;
  const aside = html`<${Age} of=${live} />${result && html`<${ResultActions} result=${result} act=${act} />`}`;
  return html`<${Panel} id="result" title=${result ? titleOf(result) : "Result"} closing=${{ result: null }} aside=${aside} isStale=${live.isStale}>
    ${outcome}
    <${Missing} of=${live} />
    ${result && html`<div class="verdict" role="status"><${Notice} tone=${TONES[result.status]}>
      <strong>${verdictOf(result)}${result.cause && ` at ${causeOf(result.cause)}`}</strong>${result.error && `: ${result.error}`}
      <div class="faint">Begun <${Time} seconds=${result.created} /></div>
    <//></div>`}
    ${result && !["running", "failed"].includes(result.status) && html`<${Summary} id=${id} options=${result.options} />`}
  <//>`;
}
