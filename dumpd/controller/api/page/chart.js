// A statistic by step, with a line for each rank. It is SVG, so the style sheet sizes and colours it.

import { html } from "./ui.js";
import { useMemo } from "./vendor/hooks.js";

const COLOURS = 6;
const RANKS_NAMED = 12;

/** A name can repeat within a step, by call, tag or recompute. Each repeat has a line of its own. */
function linesOf(points) {
  const counts = new Map();
  const lines = Map.groupBy(points, ({ replica, rank, step }) => {
    const place = `${replica} ${rank} ${step}`;
    counts.set(place, (counts.get(place) ?? 0) + 1);
    return `${replica} ${rank} ${counts.get(place)}`;
  });
  return [...lines.values()];
}

function label(value, digits) {
  const size = Math.abs(value);
  return value && (size < 1e-3 || size >= 1e6) ? value.toExponential(digits - 1) : String(Number(value.toPrecision(digits)));
}

function drawn(points, broken, statistic) {
  // A figure is of the finite elements, so one beside a NaN would pass for healthy.
  const leftOut = new Set(["nan", "inf"].includes(statistic) ? [] : broken);
  const hasValue = (point) => point[statistic] != null && !leftOut.has(point);
  const values = points.filter(hasValue).map((point) => point[statistic]);
  const [low, high, first, last] = [Math.min(...values), Math.max(...values), points[0].step, points.at(-1).step];
  const x = (step) => (last > first ? (100 * (step - first)) / (last - first) : 50).toFixed(2);
  const y = (value) => (high > low ? (100 * (high - value)) / (high - low) : 50).toFixed(2);
  // A line breaks where it has no value. `h0` makes a dot of a lone point.
  const trace = (line) =>
    line.map((point, at) => (hasValue(point) ? `${at && hasValue(line[at - 1]) ? "L" : "M"}${x(point.step)} ${y(point[statistic])}h0` : "")).join("");
  const dots = (line) => trace(line).replaceAll("L", "M");
  const ticks = values.length ? [...new Set([high, (low + high) / 2, low])] : [];
  // Enough digits to tell the ticks apart, since a nearly constant value fills the whole height too.
  const digits = Math.min(15, 3 + Math.ceil(Math.log10(high > low ? Math.max(high, -low) / (high - low) : 10)));
  const ranks = [...new Set(points.map((point) => point.rank))].sort((a, b) => a - b);
  const colour = (rank) => `colour${ranks.indexOf(rank) % COLOURS}`;
  return html`<figure class="chart">
    <div class="values">${ticks.map((value) => html`<span>${label(value, digits)}</span>`)}</div>
    <svg viewBox="0 0 100 100" preserveAspectRatio="none" role="img" aria-label="The ${statistic} by step, a line for each rank">
      <path class="grid" d=${ticks.map((value) => `M0 ${y(value)}H100`).join("")} />
      <path class="broken" d=${broken.map(({ step }) => `M${x(step)} 0V100`).join("")} />
      ${linesOf(points).map((line) => html`<g class=${colour(line[0].rank)}><path d=${trace(line)} /><path class="dots" d=${dots(line)} /></g>`)}
    </svg>
    <div class="steps">${[...new Set([first, last])].map((step) => html`<span>step ${step}</span>`)}</div>
    <figcaption>${ranks.length <= RANKS_NAMED && ranks.map((rank) => html`<span class=${colour(rank)}>rank ${rank}</span>`)}</figcaption>
  </figure>`;
}

export const Chart = ({ points, broken, statistic }) => useMemo(() => drawn(points, broken, statistic), [points, statistic]);
