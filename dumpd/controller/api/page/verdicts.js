import { ask, inPlace, notice, outcomeOf, send, token } from "./api.js";
import { element, figure } from "./dom.js";

const TONES = { match: "good", incomplete: "warn", diverged: "bad" };
const LINES_SHOWN = 3;

/** A link cannot carry the token, so with one the report is fetched first. */
async function reportLink(id) {
  const path = `compare/${id}/report.html`;
  const href = token.get() ? URL.createObjectURL(await (await send(path)).blob()) : path;
  return [element("a", { href, target: "_blank" }, "Open the report"), " · ", element("a", { href, download: `dumpd-${id}.html` }, "Save it")];
}

async function resultOf(route, body, doing, say) {
  say(`${doing}…`);
  let result = await ask(route, { body: { ...body, wait: 1 } });
  while (result.type === "progress") {
    say(`${doing}: ${Math.round(100 * result.progress)}%`);
    result = await ask(`compare/${result.id}`, { query: { wait: 1 } });
  }
  return result;
}

async function describe({ id, verdict, cause, problems, notes }, heading, allIsWell) {
  const place = cause ? ` at ${cause.module === "" ? "the root module" : (cause.module ?? cause.name)}: ${cause.kind.replaceAll("_", " ")}` : "";
  // The notes say what a match cannot show.
  const lines = cause ? [cause.evidence] : problems.length ? problems : [allIsWell, ...notes];
  const words = lines.slice(0, LINES_SHOWN).join("\n");
  return notice(TONES[verdict], element("strong", {}, heading + place), `\n${words}\n`, await reportLink(id));
}

export function compare({ baseline, target }) {
  inPlace(outcomeOf("#captures"), async (say) => {
    if (!baseline || !target) throw new Error("Pick one capture as the baseline, which you trust, and one as the target.");
    const result = await resultOf("compare", { baseline, target }, "Comparing", say);
    return describe(result, `${target} against ${baseline}: ${result.verdict}`, `All ${figure(result.passed)} tensors and values agree.`);
  });
}

export function scan(capture) {
  inPlace(outcomeOf("#captures"), async (say) => {
    const result = await resultOf("scan", { capture }, "Scanning", say);
    const finding = { match: "no NaN or Inf arose", incomplete: "incomplete", diverged: "it began" }[result.verdict];
    return describe(result, `Scan of ${capture}: ${finding}`, `${figure(result.passed)} tensors and values were scanned.`);
  });
}
