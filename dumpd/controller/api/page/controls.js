// The form that starts and stops the captures of one chosen job. It shows every setting, and sends what it shows.

import { confirmed, useAction } from "./actions.js";
import { ask } from "./api.js";
import { Field, plainField, shown, valuesOf } from "./fields.js";
import { Activity, liveRanks } from "./jobs.js";
import { Preview } from "./preview.js";
import { choose, chosen, go } from "./store.js";
import { Notice, counted, html } from "./ui.js";
import { useEffect, useState } from "./vendor/hooks.js";

const SETTINGS = [
  { key: "filter", label: "Filter", kind: "text", hint: 'such as layer_id < 2 and kind == "output"', isWide: true },
  { key: "mode", label: "Keep", choices: [["tensors", "tensors"], ["stats", "statistics"]] },
  { key: "ranks", label: "Ranks", kind: "numbers", hint: "all" },
  { key: "request_id", label: "Request id", kind: "text", hint: "any" },
  { key: "name", label: "Name", kind: "text", hint: "c1, c2, …" },
  { key: "max_bytes", label: "Most bytes a rank", kind: "size", hint: "the default" },
  { key: "max_seconds", label: "Most seconds", kind: "number", hint: "the default" },
  { key: "trigger", label: "Trigger", kind: "json", hint: 'none, or nan, or {"when": "nan,norm", "keep": 8}', isWide: true },
  { key: "grads", label: "Gradients", kind: "switch" },
  { key: "params", label: "Weights", kind: "switch" },
  { key: "fingerprints", label: "Fingerprints", kind: "switch" },
  { key: "ops", label: "Operators", kind: "switch" },
  { key: "eager", label: "Run compiled code eagerly", kind: "switch" },
];
const SET_BY_BUTTONS = ["enable", "steps"];

export function fieldsOf(settings) {
  const known = [...SETTINGS.map(({ key }) => key), ...SET_BY_BUTTONS];
  const others = Object.entries(settings).filter(([key]) => !known.includes(key));
  return [...SETTINGS, ...others.map(([key, value]) => plainField(key, value))];
}

const formOf = (job) => Object.fromEntries(fieldsOf(job.settings).map((field) => [field.key, shown(field, job.settings[field.key])]));

/**
 * Gives the `running` capture, if any, or null if the user keeps it. It asks the controller before and after each question,
 * since another capture may have begun after the last poll, or while the question stood.
 */
async function leaveToEnd(name, agreed) {
  const [job] = (await ask("state", { query: { job: name } })).jobs;
  if (!job?.enabled) return {};
  if (job.capture === agreed) return { running: agreed };
  const doing = job.settings.trigger ? `watching for ${job.settings.trigger.when.join(", ")}` : "still recording";
  return (await confirmed(`${job.capture} is ${doing}. This command ends it.`, "End it")) ? leaveToEnd(name, job.capture) : null;
}

function SettingsForm({ job, draft, setDraft }) {
  const [act, outcome] = useAction();
  const [previews, setPreviews] = useState(0);
  const fields = fieldsOf(job.settings);
  const own = formOf(job);
  const { count = String(job.settings.steps ?? 1) } = draft;
  const typed = { ...own, ...draft };
  const isEdited = ({ key }) => typed[key] !== own[key];

  function command(route, body) {
    return ask(route, { body: { job: job.job, ...body } }).then(({ jobs }) => jobs.find((each) => each.job === job.job));
  }
  async function start(route, extra, kept, how) {
    const settings = { ...job.settings, ...valuesOf(fields.filter(isEdited), typed), enable: true, steps: null };
    const leave = await leaveToEnd(job.job);
    if (!leave) return;
    const { capture } = await command(route, { ...settings, ...extra });
    setDraft(kept);
    if (capture === leave.running) return `${capture} already has these settings, so it goes on.`;
    return `Started ${capture}, ${how}. It needs requests to the model.`;
  }
  // A step's settings hold for that capture alone, so the edits stay for the next one. A name cannot be used twice.
  const { name, ...edits } = draft;
  function step() {
    if (!/^\s*[1-9]\d*\s*$/.test(count)) throw new RangeError(`The number of steps cannot be "${count}". Give 1 or more.`);
    return start("step", { count: Number(count) }, edits, `for ${counted(Number(count), "step")}`);
  }
  const enable = () => start("configure", {}, {}, "until it is disabled or reaches a limit");
  const disable = () => command("configure", { enable: false }).then(() => `Disabled ${job.job}.`);
  async function reset() {
    if (!(await leaveToEnd(job.job))) return;
    await command("reset");
    setDraft({});
    return `Reset ${job.job} to the default settings. No capture was deleted.`;
  }

  const edit = (key) => (value) => setDraft({ ...draft, [key]: value });
  const inputs = (some) =>
    some.map((field) => html`<${Field} key=${field.key} field=${field} value=${typed[field.key]} isEdited=${isEdited(field)} onEdit=${edit(field.key)} />`);
  const [filter, ...rest] = fields;
  const isLive = liveRanks(job).length > 0;
  const hasTrigger = !/^(|null|none)$/i.test(typed.trigger.trim());
  // There is no <form>, so that Enter cannot press a button.
  const previewOnEnter = (event) => event.key === "Enter" && setPreviews(previews + 1);
  return html`
    <div onKeyDown=${previewOnEnter}>
      <div class="fields">${inputs([filter])}</div>
      ${isLive ? html`<${Preview} job=${job} typed=${typed} version=${previews} />` : html`<${Notice} tone="warn">${job.job} has no live ranks.<//>`}
      <div class="fields">${inputs(rest.filter(({ kind }) => kind !== "switch"))}</div>
      <div class="bar">${inputs(rest.filter(({ kind }) => kind === "switch"))}</div>
    </div>
    ${hasTrigger && html`<p class="faint">With a trigger, no step is saved unless it fires.</p>`}
    <div class="bar">
      <button class="primary" disabled=${!isLive} onClick=${act(step)}>Step</button>
      <label><input class="count" inputmode="numeric" aria-label="How many steps" value=${count} onInput=${(event) => edit("count")(event.target.value)} /> steps</label>
      <button disabled=${!isLive} onClick=${act(enable)}>Enable</button>
      <button onClick=${act(disable)}>Disable</button>
      <button onClick=${act(reset)}>Reset</button>
      ${fields.some(isEdited) && html`<span class="actions faint">The marked fields differ from the job's settings. <button onClick=${() => setDraft({})}>Undo edits</button></span>`}
    </div>
    ${outcome}
  `;
}

export function Controls({ jobs }) {
  const [drafts, setDrafts] = useState(new Map());
  const name = chosen().job ?? "";
  // A lone job is chosen once, in the address. Nothing but the user changes the choice after that.
  useEffect(() => {
    if (!name && jobs.length === 1) choose({ job: jobs[0].job });
  }, [jobs.length > 0]);
  if (!jobs.length) return null;
  const job = jobs.find((each) => each.job === name);
  const setDraft = (draft) => setDrafts((all) => new Map(all).set(name, draft));
  const options = jobs.map((each) => html`<option key=${each.job} value=${each.job}>${each.job}</option>`);
  // The jobs that were edited or commanded here offer all that their forms show.
  const others = jobs.filter((other) => job && other !== job && drafts.has(other.job));
  function copy(other) {
    const own = formOf(job);
    setDraft(Object.fromEntries(Object.entries({ ...formOf(other), ...drafts.get(other.job) }).filter(([key, value]) => value !== own[key])));
  }
  return html`<section id="capture">
    <div class="bar">
      <h2>Capture</h2>
      ${job && html`<${Activity} job=${job} />`}
      <label>Job <select aria-label="Job" value=${job ? name : ""} onChange=${(event) => go({ job: event.target.value })}>
        <option value="" disabled>choose one</option>${options}
      </select></label>
      ${others.map((other) => html`<button key=${other.job} onClick=${() => copy(other)}>Copy settings from ${other.job}</button>`)}
    </div>
    ${job
      ? html`<${SettingsForm} key=${name} job=${job} draft=${drafts.get(name) ?? {}} setDraft=${setDraft} />`
      : html`<p class="empty">${name && `There is no job ${name}. `}Choose the job to capture.</p>`}
  </section>`;
}
