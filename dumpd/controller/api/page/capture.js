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

/** The id comes from the address, where anything may stand, and it must not lead to another route. */
async function captureOf(id) {
  if (/^[^/.][^/]*\/[^/.][^/]*$/.test(id)) return ask(pathOf("captures", id));
  throw Object.assign(new Error(`${id} is no capture's id. Give one such as canary/c1.`), { status: 404 });
}

export function CaptureDetails({ id }) {
  const [act, outcome] = useAction();
  const live = useLive(() => captureOf(id), id, { seconds: 2, version: revision.get() });
  const capture = live.data;
  const aside = html`<${Age} of=${live} />${capture && html`<${CaptureActions} capture=${capture} act=${act} />`}`;
  const closing = { capture: null, tensor: null, statistic: null };
  return html`<${Panel} id="details" title="Capture ${id}" closing=${closing} aside=${aside} isStale=${live.isStale}>
    ${outcome}
    <${Missing} of=${live} />
    ${capture && html`<${Facts} capture=${capture} />`}
    ${capture?.steps > 0 && html`<${Statistics} key=${capture.created} capture=${capture} />`}
  <//>`;
}
