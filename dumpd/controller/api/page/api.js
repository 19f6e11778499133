// Requests to the controller, and the token that they carry.

import { shared } from "./store.js";

const TOKEN_KEY = "dumpd-token";
const LINK_KEY = "dumpd-link";
const TIMEOUT_MILLISECONDS = 120_000;

export const token = () => sessionStorage.getItem(TOKEN_KEY);

export const needsToken = shared(document.documentElement.hasAttribute("data-has-token") && !token());

export function setToken(value, link) {
  for (const [key, each] of [[TOKEN_KEY, value], [LINK_KEY, link]]) {
    if (each) sessionStorage.setItem(key, each);
    else sessionStorage.removeItem(key);
  }
  needsToken.set(!value);
}

/** The address of a report or a download. The cookie opens it only together with this key. */
export const linkTo = (path) => (token() ? `${path}?link=${sessionStorage.getItem(LINK_KEY)}` : path);

/** Paths are relative, so that the page also works behind a proxy's prefix. An error has the answer's `status`. */
export async function ask(path, { method, query = {}, body, bearer = token(), timeout = TIMEOUT_MILLISECONDS } = {}) {
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  const answer = await fetch(given.length ? `${path}?${new URLSearchParams(given)}` : path, {
    method: method ?? (body ? "POST" : "GET"),
    body: body && JSON.stringify(body),
    // X-Requested-With keeps the browser from opening a password box of its own.
    headers: { "X-Requested-With": "fetch", ...(bearer && { Authorization: `Bearer ${bearer}` }) },
    signal: AbortSignal.timeout(timeout),
  }).catch(() => Promise.reject(new Error("The controller does not answer.")));
  const content = await answer.json().catch(() => null);
  if (answer.ok && content) return content;
  if (answer.status === 401 && bearer === token()) setToken(null);
  if (!content?.detail) throw new Error(`The controller does not answer (HTTP ${answer.status}).`); // A proxy did.
  throw Object.assign(new Error(content.detail), { status: answer.status });
}

export const pathOf = (route, id) => `${route}/${id.split("/").map(encodeURIComponent).join("/")}`;
