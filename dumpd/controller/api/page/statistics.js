import { ask, inPlace, notice, outcomeOf } from "./api.js";
import { $, colour, element, figure, pen, whenLookChanges } from "./dom.js";

const PAGE = 1000;
const MAX_POINTS = 20000;
const MAX_STEPS = 500;

const section = $("#statistics");
const form = $("form", section);
let capture;
let points = [];

export function openStatistics(id) {
  capture = id;
  section.hidden = false;
  $("h2", section).textContent = `Statistics of ${id}`;
  form.tensor.focus();
  inPlace(outcomeOf("#statistics"), async () => {
    const queries = [{ limit: PAGE }, { limit: PAGE, filter: 'kind == "manual"', max_steps: 2 }];
    const pages = await Promise.all(queries.map((query) => ask(`captures/${id}/tensors`, { query })));
    const names = [...new Set(pages.flatMap((page) => page.tensors).map((each) => each.name))];
    $("#names").replaceChildren(...names.map((name) => new Option(name)));
    if (!names.includes(form.tensor.value)) form.tensor.value = names.findLast((name) => name.includes("output")) ?? names[0] ?? "";
    return load();
  });
}

/** As for a scan: -inf is how masks are written, and a gradient is no mask. */
const isBroken = ({ nan, inf, negative_inf: masked, tags }) => nan > 0 || inf > (["grad", "optimizer"].includes(tags.kind) ? 0 : masked);

async function load() {
  const [found, filter] = [[], `name == ${JSON.stringify(form.tensor.value)}`];
  const { status } = await ask(`captures/${capture}`);
  let [total, leftOut] = [1, 0];
  while (found.length < Math.min(total, MAX_POINTS)) {
    const query = { filter, offset: found.length, limit: MAX_POINTS / 2, max_steps: MAX_STEPS };
    const page = await ask(`captures/${capture}/tensors`, { query });
    found.push(...page.tensors);
    [total, leftOut] = [page.total, page.steps_left_out];
  }
  points = found.sort((a, b) => a.step - b.step); // They come replica by replica.
  draw();
  if (!found.length) return notice("warn", `${capture} has no tensor of that name.`);
  const [broken, unread] = [found.find(isBroken), found.find((each) => each.error)];
  const gap = unread ? `In step ${unread.step}, ${unread.error}` : status === "incomplete" && "The capture is incomplete, so steps may be missing.";
  const rest = [
    leftOut && `That is of ${MAX_STEPS} steps, evenly spread. dumpd scan checks the other ${figure(leftOut)} too.`,
    total > found.length && `That is of the first ${figure(found.length)} of ${figure(total)} tensors. dumpd scan checks them all.`,
    gap,
  ];
  const words = (first) => [first, ...rest].filter(Boolean).join(" ");
  if (broken) return notice("bad", words(`NaN or Inf first shows in step ${broken.step} on rank ${broken.rank}. Such steps are marked red.`));
  const masks = found.some((each) => each.inf) ? " but for -inf, as in a mask" : "";
  const text = words(`Steps ${found[0].step} to ${found.at(-1).step}, a line for each rank. All values${gap ? " that were read" : ""} are finite${masks}.`);
  return gap ? notice("warn", text) : element("p", { class: "faint" }, text);
}

/** A name can repeat within a step, by call, tag or recompute. Each repeat has a line of its own. */
function linesOf(tensors) {
  const counts = new Map();
  return Map.groupBy(tensors, ({ replica, rank, step }) => {
    const place = `${replica} ${rank} ${step}`;
    counts.set(place, (counts.get(place) ?? 0) + 1);
    return `${replica} ${rank} ${counts.get(place)}`;
  }).values();
}

function draw() {
  const [width, left, top, bottom] = [section.clientWidth - 40, 70, 10, 190];
  const shown = points.filter((each) => each[form.statistic.value] != null);
  const context = pen($("canvas", section), Math.max(1, width), points.length ? 210 : 1);
  const values = shown.map((each) => each[form.statistic.value]);
  const [low, high, last] = [Math.min(...values), Math.max(...values), Math.max(1, ...points.map((each) => each.step))];
  const x = (step) => left + (step / last) * (width - left - 8);
  const y = (value) => (high > low ? bottom - ((value - low) / (high - low)) * (bottom - top) : (top + bottom) / 2);
  context.textAlign = "right";
  for (const value of shown.length ? new Set([low, (low + high) / 2, high]) : []) {
    context.fillStyle = colour("line");
    context.fillRect(left, y(value), width - left, 0.6);
    context.fillStyle = colour("faint");
    context.fillText(figure(Number(value.toPrecision(4))), left - 8, y(value));
  }
  for (const step of [0, last]) context.fillText(`step ${step}`, x(step) + (step ? 8 : 34), bottom + 13);
  context.fillStyle = colour("bad");
  for (const each of points) if (isBroken(each)) context.fillRect(x(each.step) - 1, top, 2, bottom - top);
  context.fillStyle = context.strokeStyle = colour("accent");
  for (const line of linesOf(shown)) {
    context.beginPath();
    for (const each of line) {
      context.lineTo(x(each.step), y(each[form.statistic.value]));
      context.fillRect(x(each.step) - 1.5, y(each[form.statistic.value]) - 1.5, 3, 3);
    }
    context.stroke();
  }
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  inPlace(outcomeOf("#statistics"), load);
});
form.statistic.addEventListener("change", draw);
whenLookChanges(draw);
