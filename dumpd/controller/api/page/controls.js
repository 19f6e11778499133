import { ask, bytes, inPlace, notice, outcomeOf } from "./api.js";
import { $, element, figure } from "./dom.js";

const TYPING_MILLISECONDS = 250;
const MODULES_SHOWN = 200;
const SWITCHES = ["grads", "params", "ops", "eager"];

const form = $("#capture form");
let known = [];
let typing;

export function showControls(jobs) {
  const live = jobs.filter((job) => job.ranks.some((rank) => rank.alive));
  const isNew = String(live.map((job) => job.job)) !== String(known.map((job) => job.job));
  const isFirst = !form.job.options.length;
  known = live;
  $("#capture").hidden = !live.length;
  if (!isNew || !live.length) return;
  const chosen = form.job.value;
  form.job.replaceChildren(new Option("every job", ""), ...live.map((job) => new Option(job.job, job.job, false, job.job === chosen)));
  if (isFirst) takeSettings();
  preview();
}

const chosenJobs = () => known.filter((job) => [job.job, ""].includes(form.job.value));

function takeSettings() {
  const [{ settings }] = chosenJobs();
  for (const key of ["filter", "mode", "request_id"]) form[key].value = settings[key] ?? "";
  for (const key of SWITCHES) form[key].checked = settings[key];
  form.trigger.value = settings.trigger?.when.join(",") ?? "";
}

function givenSettings() {
  const when = form.trigger.value.trim();
  return {
    filter: form.filter.value.trim(),
    mode: form.mode.value,
    request_id: form.request_id.value || null,
    // The page shows only a trigger's conditions, and keeps its other keys.
    trigger: when ? { ...chosenJobs()[0]?.settings.trigger, when } : null,
    ...Object.fromEntries(SWITCHES.map((key) => [key, form[key].checked])),
  };
}

function sizeOf({ shape, dtype }) {
  const bits = Number(dtype.match(/\d+/)?.[0] ?? 8);
  return (shape.reduce((count, length) => count * length, 1) * bits) / 8;
}

/** From the job's newest capture that kept the same kinds of tensor, with this filter or with none. */
async function bytesPerStep(job, wanted) {
  const { filter, mode } = wanted;
  const { captures } = await ask("captures", { query: { job } });
  const isAlike = ({ status, steps, settings }) =>
    status === "complete" && steps && ["grads", "params", "ops", "request_id"].every((key) => !settings[key] === !wanted[key]);
  const alike = captures.filter(isAlike);
  const same = alike.findLast((each) => each.filter === filter && (each.settings.mode ?? "tensors") === mode);
  if (same) return ` About ${bytes(same.bytes / same.steps)} a step, as in ${same.id}.`;
  const whole = alike.findLast((each) => [filter, ""].includes(each.filter));
  if (!whole || mode !== "tensors") return "";
  // The shorthand `tag=regex` cannot be part of a larger expression.
  if (/^\s*\w+=[^=]/.test(filter)) return "";
  const { total, tensors } = await ask(`captures/${whole.id}/tensors`, { query: { filter: filter ? `step == 0 and (${filter})` : "step == 0", limit: 200 } });
  const size = tensors.reduce((sum, each) => sum + sizeOf(each), 0) * (total / tensors.length || 0);
  return ` About ${bytes(size)} a step, going by ${whole.id}.`;
}

async function describeMatches({ job, total, out_of: all, modules, warnings }, filter) {
  const size = total ? await bytesPerStep(job, givenSettings()).catch(() => "") : "";
  const names = modules.map((each) => element("code", { title: each.module_class }, each.path || "(root)"));
  const rest = total > modules.length && element("span", { class: "faint" }, `and ${figure(total - modules.length)} more`);
  return [
    element("p", {}, element("strong", {}, job), `: ${figure(total)} of ${figure(all)} modules match.${size}`),
    ...(filter ? [element("div", { class: "modules", tabindex: 0 }, names, rest)] : []),
    ...warnings.map((text) => notice("warn", text)),
  ];
}

function preview() {
  const filter = form.filter.value.trim();
  inPlace($("#preview"), async () => {
    const { jobs } = await ask("preview", { query: { filter, job: form.job.value, limit: MODULES_SHOWN } });
    return (await Promise.all(jobs.map((job) => describeMatches(job, filter)))).flat();
  });
}

form.filter.addEventListener("input", () => {
  clearTimeout(typing);
  typing = setTimeout(preview, TYPING_MILLISECONDS);
});
for (const key of ["job", "mode", "request_id", ...SWITCHES]) form[key].addEventListener("change", preview);

form.addEventListener("submit", (event) => {
  event.preventDefault();
  const job = form.job.value || null;
  const settings = givenSettings();
  const [route, body, done] = {
    step: ["step", { ...settings, count: Number(form.count.value) }, "Armed. Send a request to the model."],
    enable: ["configure", { ...settings, enable: true }, "Capturing, until you disable it."],
    disable: ["configure", { enable: false }, "Stopped."],
    reset: ["reset", {}, "Stopped, and the settings are the defaults. No capture was deleted."],
  }[event.submitter.value];
  inPlace(outcomeOf("#capture"), async (say) => {
    say("Waiting for the ranks…");
    const state = await ask(route, { body: { job, ...body } });
    if (route === "reset") {
      showControls(state.jobs);
      takeSettings();
      preview();
    }
    return notice("good", done);
  });
});
