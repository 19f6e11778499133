import { $, element } from "./dom.js";

export class Refusal extends Error {}

export const token = {
  get: () => sessionStorage.getItem("dumpd-token"),
  set: (value) => sessionStorage.setItem("dumpd-token", value),
};

/** Paths are relative, so that the page also works behind a proxy's prefix. */
export async function send(path, { query, body } = {}) {
  const given = Object.entries(query ?? {}).filter(([, value]) => value !== "");
  const answer = await fetch(given.length ? `${path}?${new URLSearchParams(given)}` : path, {
    method: body ? "POST" : "GET",
    body: body && JSON.stringify(body),
    headers: token.get() ? { Authorization: `Bearer ${token.get()}` } : {},
    credentials: "omit", // Or the browser would open a password box of its own.
  }).catch(() => Promise.reject(new Error("The controller does not answer. Check that it is running.")));
  if (answer.ok) return answer;
  const { detail } = await answer.json().catch(() => ({ detail: `The controller answered ${answer.status}.` }));
  throw new (answer.status === 401 ? Refusal : Error)(detail);
}

export const ask = async (path, options) => (await send(path, options)).json();

export const notice = (tone, ...children) => element("div", { class: `notice ${tone}` }, ...children);

const latest = new WeakMap();

/** Shows what `work` returns, or its error, in a holder. Of several under way, the last begun is the one shown. */
export async function inPlace(holder, work) {
  const show = (...children) => latest.get(holder) === work && holder.replaceChildren(...children.flat());
  latest.set(holder, work);
  try {
    show((await work((text) => show(element("p", { class: "faint" }, text)))) ?? []);
  } catch (error) {
    show(notice("bad", error.message));
  }
}

export const outcomeOf = (section) => $(`${section} .outcome`);

export function bytes(count) {
  const power = Math.min(4, Math.floor(Math.log2(count || 1) / 10));
  return `${Number((count / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}
