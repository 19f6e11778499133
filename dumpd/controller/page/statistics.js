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
    const { tensors } = await ask(`captures/${id}/tensors`, { query: { limit: PAGE } });
    const names = [...new Set(tensors.map((each) => each.name))];
    $("#names").replaceChildren(...names.map((name) => new Option(name)));
    if (!names.includes(form.tensor.value)) form.tensor.value = names.findLast((name) => name.includes("output")) ?? "";
    return load();
  });
}

async function load() {
  const [found, filter] = [[], `name == ${JSON.stringify(form.tensor.value)}`];
  let leftOut = 0;
  for (let total = 1; found.length < Math.min(total, MAX_POINTS); ) {
    const query = { filter, offset: found.length, limit: MAX_POINTS / 2, max_steps: MAX_STEPS };
    const page = await ask(`captures/${capture}/tensors`, { query });
    found.push(...page.tensors);
    [total, leftOut] = [page.total, page.steps_left_out];
  }
  points = found;
  draw();
  if (!found.length) return notice("warn", `${capture} has no tensor of that name.`);
  const broken = found.find((each) => each.nan || each.inf);
  const rest = leftOut ? ` That is of ${MAX_STEPS} steps, evenly spread. dumpd scan checks the other ${figure(leftOut)} too.` : "";
  if (broken) return notice("bad", `NaN or Inf first shows in step ${broken.step} on rank ${broken.rank}. Such steps are marked red.${rest}`);
  return element("p", { class: "faint" }, `Steps ${found[0].step} to ${found.at(-1).step}, a line for each rank. All values are finite.${rest}`);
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
  for (const each of points) if (each.nan || each.inf) context.fillRect(x(each.step) - 1, top, 2, bottom - top);
  context.fillStyle = context.strokeStyle = colour("accent");
  for (const line of Map.groupBy(shown, (each) => `${each.replica} ${each.rank} ${each.call}`).values()) {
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
