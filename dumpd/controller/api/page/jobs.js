import { ask, inPlace, notice, outcomeOf } from "./api.js";
import { $, badge, element, figure, table } from "./dom.js";

const RATE_MILLISECONDS = 5000;
const RANKS_SHOWN = 64;

let readings = [];

/** Over the last few seconds, since a rank reports only once a second. */
function rateOf(key, step) {
  const earlier = readings.find(({ steps }) => steps.get(key) <= step);
  const seconds = earlier ? (performance.now() - earlier.at) / 1000 : 0;
  return seconds < 0.9 ? "–" : ((step - earlier.steps.get(key)) / seconds).toFixed(1);
}

const keyOf = (job, rank) => JSON.stringify([job.job, rank.replica, rank.rank]);

function describeJob(job) {
  const alive = job.ranks.filter((rank) => rank.alive).length;
  const shown = job.ranks.toSorted((a, b) => a.alive - b.alive).slice(0, RANKS_SHOWN);
  const rows = shown.map((rank) => [
    rank.replica,
    String(rank.rank),
    rank.host,
    Object.entries(rank.parallel).map(([axis, [index, size]]) => `${axis} ${index}/${size}`).join(", ") || "–",
    rank.alive ? badge("alive", "good") : badge("not answering", "bad"),
    figure(rank.step),
    rank.alive ? rateOf(keyOf(job, rank), rank.step) : "–",
  ]);
  const heading = element(
    "div",
    { class: "bar" },
    element("h3", {}, job.job),
    job.enabled ? badge(`capturing ${job.capture}`, "warn") : badge("not capturing"),
    element("span", { class: "faint" }, `${alive} of ${job.ranks.length} ranks alive`),
    job.settings.filter ? element("code", { class: "faint" }, job.settings.filter) : null,
  );
  const ranks = rows.length ? table(["Replica", "Rank", "Host", "Place", "State", "Step", "Steps a second"], rows) : null;
  return element("div", { class: "job" }, heading, job.warnings.map((text) => notice("warn", text)), element("div", { class: "scrolls" }, ranks));
}

export function showJobs({ jobs, warnings }) {
  const none = element(
    "p",
    { class: "empty" },
    "No job has attached. Start your server with ",
    element("code", {}, "dumpd run --job NAME -- COMMAND"),
    ", or call ",
    element("code", {}, "dumpd.attach(model)"),
    " on each rank.",
  );
  const list = $("#jobs .list");
  const offsets = [...list.querySelectorAll(".scrolls")].map((each) => each.scrollTop);
  // Not while someone selects a warning's text or has the focus there.
  if (!list.contains(document.activeElement) && (getSelection().isCollapsed || !list.contains(getSelection().anchorNode))) {
    list.replaceChildren(...warnings.map((text) => notice("warn", text)), ...(jobs.length ? jobs.map(describeJob) : [none]));
    list.querySelectorAll(".scrolls").forEach((each, at) => (each.scrollTop = offsets[at] ?? 0));
  }
  $("#diagnose").hidden = !jobs.length;
  const steps = new Map(jobs.flatMap((job) => job.ranks.map((rank) => [keyOf(job, rank), rank.step])));
  readings = [...readings.filter(({ at }) => performance.now() - at < RATE_MILLISECONDS), { at: performance.now(), steps }];
}

function describeFinding(job, { verdict, replica, ranks, evidence }, notes) {
  const tone = { healthy: "good", unknown: "warn", straggler: "warn" }[verdict] ?? "bad";
  const blamed = ranks.length ? `rank${ranks.length > 1 ? "s" : ""} ${ranks.join(", ")} of ` : "";
  const place = replica == null ? "" : `, ${blamed}replica ${replica}`;
  return notice(tone, element("strong", {}, `${job}: ${verdict.replaceAll("_", " ")}${place}. `), [evidence, ...notes].join(" "));
}

const describeDiagnosis = (whole) =>
  (whole.findings.length ? whole.findings : [whole]).map((finding, at) => describeFinding(whole.job, finding, at ? [] : whole.notes));

// On request only, since reading a rank's collectives holds it up for a moment.
$("#diagnose").addEventListener("click", () =>
  inPlace(outcomeOf("#jobs"), async (say) => {
    say("Asking every rank…");
    const { jobs } = await ask("diagnose");
    return jobs.length ? jobs.flatMap(describeDiagnosis) : notice("warn", "No job has live ranks.");
  }),
);
