// Runs what the user asks for, says what came of it, and asks first where something would be lost.

import { refresh, shared } from "./store.js";
import { Notice, clock, html } from "./ui.js";
import { useEffect, useRef, useState } from "./vendor/hooks.js";

const question = shared(null);

/**
 * `run(work)` ignores a press while the last is under way. What `work` returns is shown with its time, and has no
 * colour, because it tells of the past.
 */
export function useAction() {
  const [outcome, setOutcome] = useState({});
  const isBusy = useRef(false);
  async function run(work) {
    if (isBusy.current) return;
    isBusy.current = true;
    setOutcome({ isPending: true });
    try {
      setOutcome({ text: await work(), at: Date.now() });
    } catch (error) {
      const doubt = error.status || error instanceof RangeError ? "" : " It may or may not have done this.";
      setOutcome({ text: error.message + doubt, at: Date.now(), tone: "bad" });
    }
    isBusy.current = false;
    refresh();
  }
  const view = html`<div class="outcome" role="status">
    ${outcome.isPending && !question.get() && html`<${Notice}>Waiting for the controller…<//>`}
    ${outcome.text && html`<${Notice} tone=${outcome.tone}><span class="faint">${clock(outcome.at)}</span> ${outcome.text}<//>`}
  </div>`;
  return [run, view];
}

export const confirmed = (text, verb) => new Promise((answer) => question.set({ text, verb, answer }));

export const Confirmation = () => question.get() && html`<${Dialog} ...${question.get()} />`;

function Dialog({ text, verb, answer }) {
  const dialog = useRef();
  useEffect(() => {
    dialog.current.showModal();
    return () => question.get()?.answer === answer && question.set(null); // The user was signed out meanwhile.
  }, []);
  function closed() {
    answer(dialog.current.returnValue === "yes");
    question.set(null);
  }
  return html`<dialog ref=${dialog} onClose=${closed} aria-labelledby="question">
    <p id="question">${text}</p>
    <div class="bar">
      <button onClick=${() => dialog.current.close("no")}>Cancel</button>
      <button class="primary" onClick=${() => dialog.current.close("yes")}>${verb}</button>
    </div>
  </dialog>`;
}
