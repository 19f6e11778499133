// Signing in and out. The token stays in this tab, and a cookie lets its links open reports and downloads.

import { useAction } from "./actions.js";
import { ask, setToken } from "./api.js";
import { useLive } from "./live.js";
import { html } from "./ui.js";
import { useEffect, useRef } from "./vendor/hooks.js";

const RENEW_MILLISECONDS = 600_000;
const WRONG = "That is not this controller's token. Ask whoever runs it.";

export function SignIn() {
  const [act, outcome] = useAction();
  const input = useRef();
  useEffect(() => input.current.focus(), []);
  async function signIn() {
    const bearer = input.current.value.trim();
    if (!/^[!-~]+$/.test(bearer)) throw new RangeError(WRONG);
    const { link } = await ask("session", { method: "PUT", bearer }).catch((error) => Promise.reject(error.status === 401 ? new RangeError(WRONG) : error));
    setToken(bearer, link);
  }
  return html`<section id="login">
    <div class="bar"><h2>Sign in to this controller</h2></div>
    <form class="bar" onSubmit=${act(signIn)}>
      <label>Token <input ref=${input} type="password" autocomplete="off" required /></label>
      <button class="primary">Sign in</button>
      <span class="faint">It is kept in this tab only.</span>
    </form>
    ${outcome}
  </section>`;
}

/** It also renews the cookie for as long as it is shown. */
export function SignOut() {
  // By the clock, since a timer stands still while a laptop sleeps.
  useLive(() => ask("session", { method: "PUT" }), "session", { version: Math.floor(Date.now() / RENEW_MILLISECONDS) });
  // The token goes also if the controller is down. The cookie then expires by itself.
  const signOut = () => ask("session", { method: "DELETE", timeout: 3000 }).catch(() => {}).then(() => setToken(null));
  return html`<button onClick=${signOut}>Sign out</button>`;
}
