// Runs what the user asks for, says what came of it, and asks first where something would be lost.

import { refresh, shared } from "./store.js";
import { Notice, clock, html } from "./ui.js";
import { useEffect, useRef, useState } from "./vendor/hooks.js";

const questions = shared([]);

/**
 * `act(work)` is a button's handler. Presses are carried out in order, so none is lost to a slow controller, but a button
 * that is still waiting takes no second one. What `work` returns is shown with its time, and has no colour, because it
 * tells of the past.
 */
export function useAction() {
  const [outcomes, setOutcomes] = useState([]);
  const queue = useRef({ waiting: new Set(), last: Promise.resolve() }).current;
  const act = (work) => (event) => {
    event.preventDefault();
    const button = event.currentTarget;
    if (queue.waiting.has(button)) return;
    setOutcomes(queue.waiting.size ? (earlier) => earlier : []);
    queue.waiting.add(button);
    queue.last = queue.last.then(work).then((text) => ({ text }), failure).then((outcome) => {
      queue.waiting.delete(button);
      setOutcomes((earlier) => [...earlier, { ...outcome, at: Date.now() }]);
      refresh();
    });
  };
  const view = html`<div class="outcome" role="status">
    ${outcomes.map(({ text, tone, at }) => text && html`<${Notice} tone=${tone}><span class="faint">${clock(at)}</span> ${text}<//>`)}
    ${queue.waiting.size > 0 && !questions.get().length && html`<${Notice}>Waiting for the controller…<//>`}
  </div>`;
  return [act, view];
}

function failure(error) {
  const doubt = error.status || error instanceof RangeError ? "" : " It may or may not have done this.";
  return { text: error.message + doubt, tone: "bad" };
}

/** Questions take turns, so the one that is being read never changes. */
export const confirmed = (text, verb) => new Promise((answer) => questions.set([...questions.get(), { text, verb, answer }]));

export function Confirmation() {
  useEffect(() => () => questions.set([]), []); // The user was signed out meanwhile.
  const [first] = questions.get();
  return first && html`<${Dialog} key=${first} ...${first} />`;
}

function Dialog({ text, verb, answer }) {
  const dialog = useRef();
  useEffect(() => dialog.current.showModal(), []);
  function closed() {
    answer(dialog.current.returnValue === "yes");
    questions.set(questions.get().slice(1));
  }
  return html`<dialog ref=${dialog} onClose=${closed} aria-labelledby="question">
    <p id="question">${text}</p>
    <div class="bar">
      <button onClick=${() => dialog.current.close("no")}>Cancel</button>
      <button class="primary" onClick=${() => dialog.current.close("yes")}>${verb}</button>
    </div>
  </dialog>`;
}
