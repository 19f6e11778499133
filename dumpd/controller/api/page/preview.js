// The modules that the typed filter matches, and the size of a step. It changes nothing.

import { ask, pathOf } from "./api.js";
import { figure } from "./dom.js";
import { liveRanks } from "./jobs.js";
import { Missing, useLive } from "./live.js";
import { bytes, html, notices } from "./ui.js";

const MODULES_SHOWN = 200;
const CAPTURES_TRIED = 20;
const SWITCHES = ["grads", "params", "ops", "request_id"];

function sizeOf({ shape, dtype }) {
  const bits = Number(dtype.match(/\d+/)?.[0] ?? 8);
  return (shape.reduce((count, length) => count * length, 1) * bits) / 8;
}

/** From the job's newest capture that kept the same kinds of tensor, with this filter or with none. */
async function bytesPerStep(job, wanted) {
  const { filter, mode, ranks } = wanted;
  const { captures } = await ask("captures", { query: { job, newest_first: true, limit: CAPTURES_TRIED } });
  const isAlike = ({ status, steps, settings }) =>
    status === "complete" && steps && String(settings.ranks ?? "") === ranks && SWITCHES.every((key) => !settings[key] === !wanted[key]);
  const alike = captures.filter(isAlike);
  const same = alike.find((each) => each.filter === filter && (each.settings.mode ?? "tensors") === mode);
  if (same) return ` About ${bytes(same.bytes / same.steps)} a step, as in ${same.id}.`;
  const whole = alike.find((each) => [filter, ""].includes(each.filter));
  // The shorthand `tag=regex` cannot be part of a larger expression.
  if (!whole || mode !== "tensors" || /^\s*\w+=[^=]/.test(filter)) return "";
  const query = { filter: filter ? `step == 0 and (${filter})` : "step == 0", limit: 200 };
  const { total, tensors } = await ask(`${pathOf("captures", whole.id)}/tensors`, { query });
  const size = tensors.reduce((sum, each) => sum + sizeOf(each), 0) * (total / tensors.length || 0);
  return ` About ${bytes(size)} a step, going by ${whole.id}.`;
}

export function Preview({ job, typed, version }) {
  const wanted = {
    ...Object.fromEntries(SWITCHES.map((key) => [key, Boolean(typed[key])])),
    filter: typed.filter.trim(),
    mode: typed.mode,
    ranks: String(typed.ranks.match(/\d+/g) ?? ""),
  };
  async function load() {
    const [found] = (await ask("preview", { query: { job: job.job, filter: wanted.filter, limit: MODULES_SHOWN } })).jobs;
    return { ...found, size: found.total ? await bytesPerStep(job.job, wanted).catch(() => "") : "" };
  }
  const preview = useLive(load, [job.job, wanted], { version: [version, liveRanks(job), job.capture, job.enabled], isTyped: true });
  return html`<div id="preview" class=${wanted.filter && "filtered"} aria-live="polite">
    <${Missing} of=${preview} />
    ${preview.data && html`<${Matches} ...${preview.data} isFiltered=${wanted.filter !== ""} />`}
  </div>`;
}

const Matches = ({ job, total, out_of: all, modules, warnings, size, isFiltered }) => html`
  <p>${figure(total)} of ${figure(all)} modules of ${job} match.${size}</p>
  ${isFiltered && total > 0 && html`<div class="modules" tabindex="0">
    ${modules.map((each) => html`<code title=${each.module_class}>${each.path || "(root)"}</code>`)}
    ${total > modules.length && html`<span class="faint">and ${figure(total - modules.length)} more</span>`}
  </div>`}
  ${notices("warn", warnings)}
`;
