// One tensor's statistics by step. They follow a capture while it records.

import { ask, pathOf } from "./api.js";
import { Chart } from "./chart.js";
import { figure } from "./dom.js";
import { Age, Missing, useLive } from "./live.js";
import { choose, chosen } from "./store.js";
import { Notice, html } from "./ui.js";

const NAMES_READ = 1000;
const MAX_POINTS = 20000;
const MAX_STEPS = 500;
const STATISTICS = ["norm", "std", "mean", "max", "min", "zeros", "nan", "inf"];

/** As for a scan: -inf is how masks are written, and a gradient is no mask. */
const isBroken = ({ nan, inf, negative_inf: masked, tags }) => nan > 0 || inf > (["grad", "optimizer"].includes(tags.kind) ? 0 : masked);

async function namesIn(path) {
  const queries = [{ limit: NAMES_READ }, { limit: NAMES_READ, filter: 'kind == "manual"', max_steps: 2 }];
  const pages = await Promise.all(queries.map((query) => ask(path, { query })));
  return [...new Set(pages.flatMap((page) => page.tensors).map((each) => each.name))];
}

async function seriesOf(path, name) {
  const points = [];
  let page;
  do {
    const query = { filter: `name == ${JSON.stringify(name)}`, offset: points.length, limit: MAX_POINTS / 2, max_steps: MAX_STEPS };
    page = await ask(path, { query });
    points.push(...page.tensors);
  } while (page.tensors.length && points.length < Math.min(page.total, MAX_POINTS));
  points.sort((a, b) => a.step - b.step); // They come replica by replica.
  return { points, broken: points.filter(isBroken), total: page.total, leftOut: page.steps_left_out };
}

function Finding({ series: { points, broken, total, leftOut }, isLacking, status }) {
  if (!points.length) return html`<${Notice} tone="warn">The capture has no tensor of that name.<//>`;
  const unread = points.find((each) => each.error);
  const gap = unread ? `In step ${unread.step}, ${unread.error}` : isLacking && "The capture is incomplete, so steps may be missing.";
  const masks = points.some((each) => each.inf) ? " but for -inf, as in a mask" : "";
  const [first, last] = [points[0].step, points.at(-1).step];
  const replicaOf = ({ replica }) => (points.some((each) => each.replica !== replica) ? ` of replica ${replica}` : "");
  const sentences = [
    `${first === last ? `Step ${first}` : `Steps ${first} to ${last}`}${status === "recording" ? " so far" : ""}.`,
    broken.length
      ? `NaN or Inf first shows in step ${broken[0].step} on rank ${broken[0].rank}${replicaOf(broken[0])}. Such steps are marked red.`
      : `All values${gap || leftOut || total > points.length ? " that were read" : ""} are finite${masks}.`,
    leftOut && `That is of ${MAX_STEPS} steps, evenly spread. A scan checks the other ${figure(leftOut)} too.`,
    total > points.length && `That is of the first ${figure(points.length)} of ${figure(total)} tensors. A scan checks them all.`,
    gap,
  ];
  return html`<${Notice} tone=${broken.length ? "bad" : gap ? "warn" : ""}>${sentences.filter(Boolean).join(" ")}<//>`;
}

function Series({ path, name, statistic, status, steps, dropped }) {
  // A capture that a program records by itself also grows, although the controller does not call it recording.
  const options = { ...(status === "recording" ? { seconds: 1 } : { version: [status, steps] }), isTyped: true };
  const series = useLive(() => seriesOf(path, name), [path, name], options);
  return html`<div class="finding" role="status">
      <${Age} of=${series} /><${Missing} of=${series} />
      ${series.data && html`<${Finding} series=${series.data} isLacking=${status === "incomplete" || dropped > 0} status=${status} />`}
    </div>
    ${series.data?.points.length > 0 && html`<${Chart} ...${series.data} statistic=${statistic} />`}`;
}

export function Statistics({ capture: { id, status, steps, tensors, dropped } }) {
  const path = `${pathOf("captures", id)}/tensors`;
  const names = useLive(() => namesIn(path), path, { version: [status, tensors > 0] });
  if (!names.data) return html`<${Missing} of=${names} />`;
  const usual = names.data.findLast((each) => each.includes("output")) ?? names.data[0];
  const name = chosen().tensor ?? usual;
  const statistic = STATISTICS.find((each) => each === chosen().statistic) ?? STATISTICS[0];
  return html`<div id="statistics">
    <div class="fields">
      <label class="field grows"><span>Tensor</span>
        <input class="name" list="names" autocomplete="off" placeholder=${usual} value=${chosen().tensor ?? ""} onInput=${(event) => choose({ tensor: event.target.value })} />
      </label>
      <label class="field"><span>Statistic</span>
        <select aria-label="Statistic" value=${statistic} onChange=${(event) => choose({ statistic: event.target.value })}>${STATISTICS.map((each) => html`<option>${each}</option>`)}</select>
      </label>
    </div>
    <datalist id="names">${names.data.map((each) => html`<option key=${each} value=${each} />`)}</datalist>
    ${name && html`<h3>The ${statistic} of <code>${name}</code>, by step</h3><${Series} path=${path} name=${name} statistic=${statistic} status=${status} steps=${steps} dropped=${dropped} />`}
  </div>`;
}
