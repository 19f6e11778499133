// Keeps an answer of the controller up to date, and knows when it is not.

import { Badge, Notice, age, html } from "./ui.js";
import { useEffect, useState } from "./vendor/hooks.js";

const GRACE_MILLISECONDS = 4000;
const RETRY_MILLISECONDS = 2000;
const TYPING_MILLISECONDS = 200;
/** A slow answer is asked for less often, so that an open page takes little of the controller's time. */
const REST_PER_WORK = 4;
const MAX_REST_MILLISECONDS = 30_000;

/**
 * Calls `load` now, every `seconds`, and whenever `version` changes. Gives `data`, its time `at`, `error` and `isStale`.
 * `key` says what is loaded: data is never shown under another key. With `isTyped`, it waits for a pause in typing.
 */
export function useLive(load, key, { seconds = 0, version, isTyped } = {}) {
  const [held, hold] = useState({});
  const name = JSON.stringify(key);
  useEffect(() => {
    let [timer, isWanted, tookBefore] = [setTimeout(update, isTyped ? TYPING_MILLISECONDS : 0), true, 0];
    const again = (rest) => (timer = setTimeout(() => (document.hidden ? again(RETRY_MILLISECONDS) : update()), rest));
    async function update() {
      const began = Date.now();
      const { data, error } = await load().then((data) => ({ data }), (error) => ({ error }));
      if (!isWanted) return;
      const [at, took] = [Date.now(), Date.now() - began];
      // One slow answer may be a pause of the controller, after which the page must be live again at once.
      const rest = Math.max(1000 * seconds, Math.min(REST_PER_WORK * Math.min(took, tookBefore), MAX_REST_MILLISECONDS));
      tookBefore = took;
      // If the controller was not reached, its last answer is still the best there is. A refusal replaces that.
      const isUnreached = error && !error.status;
      if (error) hold((last) => ({ ...(isUnreached && last.name === name && last), name, error }));
      else hold({ name, data, at, due: seconds ? at + 1000 * seconds + GRACE_MILLISECONDS : Infinity });
      if (isUnreached || seconds) again(isUnreached ? RETRY_MILLISECONDS : rest);
    }
    return () => {
      isWanted = false;
      clearTimeout(timer);
    };
  }, [name, seconds, JSON.stringify(version)]);
  return held.name === name ? { ...held, isStale: Boolean(held.data && (held.error || Date.now() > held.due)) } : {};
}

export const Age = ({ of }) => of.isStale && html`<span class="age"><${Badge} tone="warn">As of ${age(of.at)}<//></span>`;

/** What stands in the place of data that has not come. */
export const Missing = ({ of }) =>
  !of.data && (of.error ? html`<${Notice} tone="bad">${of.error.message}<//>` : html`<p class="faint">Loading…</p>`);
