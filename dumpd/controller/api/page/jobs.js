// Each job with its ranks, and the check for a hang.

import { confirmed, useAction } from "./actions.js";
import { ask, pathOf, token } from "./api.js";
import { figure } from "./dom.js";
import { Age } from "./live.js";
import { choose, chosen } from "./store.js";
import { Badge, Notice, Table, age, counted, duration, html, notices, numbered } from "./ui.js";
import { useMemo, useRef, useState } from "./vendor/hooks.js";

const RATE_MILLISECONDS = 5000;
const RANKS_SHOWN = 64;
const JOBS_UNFOLDED = 4;

const keyOf = (rank) => JSON.stringify([rank.replica, rank.rank]);

export const liveRanks = (job) => job.ranks.filter((rank) => rank.alive).map(keyOf);

/** Steps a second, over the last few seconds, since a rank reports only once a second. */
function useRate(job, at) {
  const readings = useRef([]);
  useMemo(() => {
    const steps = new Map(job.ranks.map((rank) => [keyOf(rank), rank.step]));
    readings.current = [...readings.current.filter((each) => at - each.at < RATE_MILLISECONDS), { at, steps }];
  }, [at]);
  return (rank) => {
    const earlier = readings.current.find(({ steps }) => steps.get(keyOf(rank)) <= rank.step);
    const seconds = earlier ? (at - earlier.at) / 1000 : 0;
    return rank.alive && seconds >= 0.9 ? ((rank.step - earlier.steps.get(keyOf(rank))) / seconds).toFixed(1) : "–";
  };
}

function Ranks({ job, at }) {
  const rateOf = useRate(job, at);
  const columns = {
    Replica: (rank) => rank.replica,
    Rank: (rank) => rank.rank,
    Host: (rank) => rank.host,
    Place: (rank) => Object.entries(rank.parallel).map(([axis, [index, size]]) => `${axis} ${index}/${size}`).join(", ") || "–",
    State: (rank) =>
      rank.alive ? html`<${Badge} tone="good">alive<//>` : html`<${Badge} tone="bad">silent for ${duration(rank.silent_seconds)}<//>`,
    Step: (rank) => figure(rank.step),
    "Steps a second": rateOf,
  };
  const rows = job.ranks.toSorted((a, b) => a.alive - b.alive).slice(0, RANKS_SHOWN);
  return html`<div class="scrolls"><${Table} columns=${columns} rows=${rows} keyOf=${keyOf} /></div>
    ${rows.length < job.ranks.length && html`<p class="faint">These are the first ${RANKS_SHOWN}, with the silent ones on top. dumpd status lists all.</p>`}`;
}

/** A check tells of one moment, so it carries its age and is never green. */
function Diagnosis({ at, whole }) {
  if (!whole) return html`<${Notice}>Checked at ${age(at)}: the job had shut down.<//>`;
  return (whole.findings.length ? whole.findings : [whole]).map(({ verdict, replica, ranks, evidence }, index) => {
    const tone = { healthy: "", unknown: "warn", straggler: "warn" }[verdict] ?? "bad";
    const place = replica == null ? "" : `, ${ranks.length ? `${numbered("rank", ranks)} of ` : ""}replica ${replica}`;
    const words = [evidence, ...(index ? [] : whole.notes)].join(" ");
    return html`<${Notice} tone=${tone}><span class="faint">Checked at ${age(at)}: </span><strong>${verdict.replaceAll("_", " ")}${place}.</strong> ${words}<//>`;
  });
}

export function Activity({ job }) {
  if (!job.enabled) return html`<${Badge}>not capturing<//>`;
  const doing = !liveRanks(job).length ? "no rank is left in" : job.settings.trigger ? "armed watch" : "capturing";
  return html`<${Badge} tone="warn">${doing} ${job.capture}<//>`;
}

function Job({ job, at, isUnfolded }) {
  const [act, outcome] = useAction();
  const [diagnosis, setDiagnosis] = useState();
  const alive = liveRanks(job);
  // On request only, since reading a rank's collectives holds it up for a moment.
  async function diagnose() {
    setDiagnosis(null);
    const { jobs } = await ask("diagnose", { query: { job: job.job } });
    setDiagnosis({ at: Date.now(), whole: jobs[0], alive });
  }
  async function remove() {
    if (!(await confirmed(`Remove the job ${job.job} and its settings? Its captures stay.`, "Remove"))) return;
    await ask(pathOf("jobs", job.job), { method: "DELETE" });
    if (chosen().job === job.job) choose({ job: null });
  }
  const isOutdated = diagnosis?.whole?.verdict === "healthy" && String(diagnosis.alive) !== String(alive);
  const count = job.ranks.length ? `${alive.length} of ${counted(job.ranks.length, "rank")} alive` : "no ranks";
  return html`<div class="job" role="group" aria-label="Job ${job.job}">
    <div class="bar">
      <h3>${job.job}</h3>
      <${Badge} tone=${!job.ranks.length ? "" : alive.length < job.ranks.length ? "bad" : "good"}>${count}<//>
      <${Activity} job=${job} />
      <span class="actions">
        ${job.ranks.length > 0 && html`<button onClick=${act(diagnose)}>Check for a hang</button>`}
        ${!alive.length && html`<button onClick=${act(remove)}>Remove</button>`}
      </span>
    </div>
    ${outcome}
    <div class="diagnosis" role="status">${diagnosis && !isOutdated && html`<${Diagnosis} ...${diagnosis} />`}</div>
    ${notices("warn", job.warnings)}
    ${job.ranks.length > 0 && html`<details open=${isUnfolded}><summary>Ranks</summary><${Ranks} job=${job} at=${at} /></details>`}
  </div>`;
}

const HowToAttach = ({ address }) => html`<div class="empty">
  <p>No job has attached. Start your server with:</p>
  <p><code>dumpd run --controller ${address} --job NAME -- COMMAND</code></p>
  <p>Or call <code>dumpd.attach(model, controller="${address}")</code> on each rank.${token() && " Either way, set DUMPD_TOKEN there."}</p>
</div>`;

export function Jobs({ state }) {
  const { jobs, warnings, agent_address: address } = state.data;
  const isUnfolded = (job) => jobs.length <= JOBS_UNFOLDED || job.job === chosen().job;
  return html`<section id="jobs">
    <div class="bar"><h2>Jobs</h2><${Age} of=${state} /></div>
    ${notices("warn", warnings)}
    ${jobs.map((job) => html`<${Job} key=${job.job} job=${job} at=${state.at} isUnfolded=${isUnfolded(job)} />`)}
    ${!jobs.length && html`<${HowToAttach} address=${address} />`}
  </section>`;
}
