// One capture: how it was made, all that it lacks, and its statistics.

import { useAction } from "./actions.js";
import { ask, pathOf } from "./api.js";
import { CaptureActions, Marks } from "./captures.js";
import { fieldsOf } from "./controls.js";
import { shown } from "./fields.js";
import { Age, Missing, useLive } from "./live.js";
import { Statistics } from "./statistics.js";
import { revision } from "./store.js";
import { Panel, Time, bytes, counted, html, notices } from "./ui.js";

function Facts({ capture }) {
  const { settings, created, steps, tensors, ending, fired, problems } = capture;
  const given = fieldsOf(settings).filter(({ key }) => settings[key]);
  const words = (field) => (field.kind === "switch" ? field.key : `${field.key} ${shown(field, settings[field.key])}`);
  return html`
    <p><${Marks} capture=${capture} /> Begun <${Time} seconds=${created} />. ${counted(steps, "step")}, ${counted(tensors, "tensor")}, ${bytes(capture.bytes)}. ${ending}</p>
    ${given.length > 0 && html`<p class="faint">Settings: <code>${given.map(words).join("; ")}</code></p>`}
    ${notices("bad", [fired, ...problems].filter(Boolean))}
  `;
}

export function CaptureDetails({ id }) {
  const [run, outcome] = useAction();
  const live = useLive(() => ask(pathOf("captures", id)), id, { seconds: 2, version: revision.get() });
  const capture = live.data;
  const aside = html`<${Age} of=${live} />${capture && html`<${CaptureActions} capture=${capture} run=${run} />`}`;
  const closing = { capture: null, tensor: null, statistic: null };
  return html`<${Panel} id="details" title="Capture ${id}" closing=${closing} aside=${aside} isStale=${live.isStale}>
    ${outcome}
    <${Missing} of=${live} />
    ${capture && html`<${Facts} capture=${capture} />`}
    ${capture?.steps > 0 && html`<${Statistics} key=${capture.created} capture=${capture} />`}
  <//>`;
}
