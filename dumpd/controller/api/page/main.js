// The page as a whole. It is rendered from the controller's answers and from the address.

import { Confirmation } from "./actions.js";
import { ask, needsToken, token } from "./api.js";
import { CaptureDetails } from "./capture.js";
import { Captures } from "./captures.js";
import { Controls } from "./controls.js";
import { Jobs } from "./jobs.js";
import { Missing, useLive } from "./live.js";
import { Result } from "./result.js";
import { Results } from "./results.js";
import { SignIn, SignOut } from "./session.js";
import { chosen, onChange, revision } from "./store.js";
import { Guarded, Notice, age, html } from "./ui.js";
import { useReducer } from "./vendor/hooks.js";
import { render } from "./vendor/preact.js";

const STATE_TIMEOUT_MILLISECONDS = 15_000;

function Sections() {
  const load = () => ask("state", { timeout: STATE_TIMEOUT_MILLISECONDS });
  const state = useLive(load, "state", { seconds: 1, version: revision.get() });
  if (!state.data) return html`<section><${Missing} of=${state} /></section>`;
  const { capture, result } = chosen();
  const warning = `The controller has not answered since ${age(state.at)}. What follows may no longer be true.`;
  return html`<div id="sections" class=${state.isStale ? "stale" : ""}>
    ${state.isStale && html`<div id="link" role="alert"><${Notice} tone="bad">${warning}<//></div>`}
    <${Guarded}><${Jobs} state=${state} /><//>
    <${Guarded}><${Controls} jobs=${state.data.jobs} /><//>
    <${Guarded}><${Captures} jobs=${state.data.jobs} references=${state.data.references} /><//>
    ${capture && html`<${Guarded} key="capture ${capture}"><${CaptureDetails} id=${capture} /><//>`}
    <${Guarded}><${Results} /><//>
    ${result && html`<${Guarded} key="result ${result}"><${Result} id=${result} /><//>`}
    <${Confirmation} />
  </div>`;
}

function Page() {
  onChange(useReducer((count) => count + 1, 0)[1]);
  return html`
    <header class="bar">
      <h1>dumpd</h1>
      ${!needsToken.get() && html`<a href="docs" target="_blank">API</a>`}
      ${token() && html`<${SignOut} />`}
    </header>
    ${needsToken.get() ? html`<${SignIn} />` : html`<${Sections} />`}
  `;
}

render(html`<${Page} />`, document.querySelector("main"));
