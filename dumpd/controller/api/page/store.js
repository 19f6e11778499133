// The state that several parts of the page share. Any change to it renders the whole page again.

let render = () => {};

export const onChange = (listener) => (render = listener);

export function shared(value) {
  return {
    get: () => value,
    set(next) {
      value = next;
      render();
    },
  };
}

/** What the user has chosen and opened. It is kept in the address, so a reload or a link brings it back. */
export const chosen = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

export function addressWith(changes) {
  const given = Object.entries({ ...chosen(), ...changes }).filter(([, value]) => value);
  return `#${String(new URLSearchParams(given)).replaceAll("%2F", "/")}`;
}

export function choose(changes) {
  history.replaceState(null, "", addressWith(changes));
  render();
}

/** As a link does, so that Back undoes this and nothing else. */
export function go(changes) {
  location.hash = addressWith(changes);
  render();
}

/** Counts the times when the controller's answers are likely to have changed, so that they are fetched at once. */
export const revision = shared(0);

export const refresh = () => revision.set(revision.get() + 1);

addEventListener("hashchange", () => render());
document.addEventListener("visibilitychange", () => document.hidden || refresh());
setInterval(() => document.hidden || render(), 1000); // Ages go on growing when nothing answers.
