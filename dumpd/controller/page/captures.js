import { ask, bytes, inPlace, notice, outcomeOf, send, token } from "./api.js";
import { $, badge, element, figure, table } from "./dom.js";
import { openStatistics } from "./statistics.js";

const TONES = { complete: "good", recording: "warn", incomplete: "bad", match: "good", diverged: "bad" };
const CAPTURES_SHOWN = 200;

const form = $("#captures form");
let drawn = "";

function describeCapture(capture, jobs, chosen) {
  const wanted = jobs.find((job) => job.enabled && job.capture === capture.id)?.settings.steps;
  const choice = (side) =>
    element("input", { type: "radio", name: side, value: capture.id, checked: chosen.get(side) === capture.id, id: `${side} ${capture.id}`, "aria-label": `${capture.id} as the ${side}` });
  const click = () => openStatistics(capture.id);
  return [
    choice("baseline"),
    choice("target"),
    element("div", {}, element("code", {}, capture.id), capture.filter ? element("div", { class: "faint name" }, capture.filter) : null),
    element("div", {}, badge(capture.status, TONES[capture.status]), capture.problems.slice(0, 3).map((text) => element("div", { class: "faint" }, text))),
    wanted ? element("span", {}, element("progress", { value: capture.steps, max: wanted }), ` ${capture.steps} of ${wanted}`) : figure(capture.steps),
    figure(capture.tensors),
    bytes(capture.bytes).replace(" ", "\u00a0"),
    capture.dropped ? badge(figure(capture.dropped), "bad") : "0",
    element("button", { type: "button", click, id: `statistics ${capture.id}`, "aria-label": `Statistics of ${capture.id}` }, "Statistics"),
  ];
}

export function showCaptures(captures, jobs) {
  if (drawn === (drawn = JSON.stringify(captures))) return;
  const [chosen, focused] = [new FormData(form), form.contains(document.activeElement) && document.activeElement.id];
  const rows = captures.toReversed().slice(0, CAPTURES_SHOWN).map((each) => describeCapture(each, jobs, chosen));
  const headings = ["Baseline", "Target", "Capture", "Status", "Steps", "Tensors", "Size", "Dropped", ""];
  $(".list", form).replaceChildren(rows.length ? table(headings, rows) : element("p", { class: "empty" }, "Nothing has been captured yet."));
  $(".primary", form).hidden = !rows.length;
  if (focused) document.getElementById(focused)?.focus();
}

/** A link cannot carry the token, so with one the report is fetched first. */
async function reportLink(id) {
  const path = `compare/${id}/report.html`;
  const href = token.get() ? URL.createObjectURL(await (await send(path)).blob()) : path;
  return [element("a", { href, target: "_blank" }, "Open the report"), " · ", element("a", { href, download: `dumpd-${id}.html` }, "Save it")];
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  inPlace(outcomeOf("#captures"), async (say) => {
    const { baseline, target } = Object.fromEntries(new FormData(form));
    if (!baseline || !target) throw new Error("Pick one capture as the baseline, which you trust, and one as the target.");
    say("Comparing…");
    let result = await ask("compare", { body: { baseline, target, wait: 1 } });
    while (result.type === "progress") {
      say(`Comparing: ${Math.round(100 * result.progress)}%`);
      result = await ask(`compare/${result.id}`, { query: { wait: 1 } });
    }
    const { verdict, cause, problems } = result;
    const place = cause ? ` at ${cause.module === "" ? "the root module" : (cause.module ?? cause.name)}: ${cause.kind.replaceAll("_", " ")}` : "";
    const words = cause?.evidence ?? (problems.slice(0, 3).join(" ") || `All ${figure(result.passed)} tensors and values agree.`);
    const heading = element("strong", {}, `${target} against ${baseline}: ${verdict}${place}`);
    return notice(TONES[verdict] === "bad" && !cause ? "warn" : TONES[verdict], heading, `\n${words}\n`, await reportLink(result.id));
  });
});
