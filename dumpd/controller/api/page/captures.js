import { bytes } from "./api.js";
import { $, badge, element, figure, table } from "./dom.js";
import { openStatistics } from "./statistics.js";
import { compare, scan } from "./verdicts.js";

const TONES = { complete: "good", recording: "warn", incomplete: "bad" };
const CAPTURES_SHOWN = 200;

const form = $("#captures form");
let drawn = "";

function describeCapture(capture, jobs, chosen) {
  const wanted = jobs.find((job) => job.enabled && job.capture === capture.id)?.settings.steps;
  const choice = (side) =>
    element("input", { type: "radio", name: side, value: capture.id, checked: chosen.get(side) === capture.id, id: `${side} ${capture.id}`, "aria-label": `${capture.id} as the ${side}` });
  const action = (text, label, run) =>
    element("button", { type: "button", click: () => run(capture.id), id: `${text} ${capture.id}`, "aria-label": label }, text);
  return [
    choice("baseline"),
    choice("target"),
    element("div", {}, element("code", {}, capture.id), capture.filter ? element("div", { class: "faint name" }, capture.filter) : null),
    element("div", {}, badge(capture.status, TONES[capture.status]), [...(capture.stop_reason === "steps" && capture.steps ? [] : [capture.ending].filter(Boolean)), ...capture.problems.slice(0, 3)].map((text) => element("div", { class: "faint" }, text))),
    wanted ? element("span", {}, element("progress", { value: capture.steps, max: wanted }), ` ${capture.steps} of ${wanted}`) : figure(capture.steps),
    figure(capture.tensors),
    bytes(capture.bytes).replace(" ", "\u00a0"),
    capture.dropped ? badge(figure(capture.dropped), "bad") : "0",
    action("Statistics", `Statistics of ${capture.id}`, openStatistics),
    action("Scan", `Scan ${capture.id} for NaN and Inf`, scan),
  ];
}

export function showCaptures(captures, jobs) {
  if (drawn === (drawn = JSON.stringify(captures))) return;
  const [chosen, focused] = [new FormData(form), form.contains(document.activeElement) && document.activeElement.id];
  const rows = captures.toReversed().slice(0, CAPTURES_SHOWN).map((each) => describeCapture(each, jobs, chosen));
  const headings = ["Baseline", "Target", "Capture", "Status", "Steps", "Tensors", "Size", "Dropped", "", ""];
  $(".list", form).replaceChildren(rows.length ? table(headings, rows) : element("p", { class: "empty" }, "Nothing has been captured yet."));
  $(".primary", form).hidden = !rows.length;
  if (focused) document.getElementById(focused)?.focus();
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  compare(Object.fromEntries(new FormData(form)));
});
