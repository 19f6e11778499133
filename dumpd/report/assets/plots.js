// What the report's pictures share: scales, words, and a cursor that the mouse and the keys both move.

const [PASSED, FAILED, ALLOWED, GAP, ERRORED] = [0, 1, 2, 3, 4];
const TONES = ["accent", "bad", "warn", "warn", "warn", "faint", "faint"];
const PAGE_STRIDE = 25;

const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const hasFailed = ({ state }) => state === FAILED || state === ALLOWED;
const clipped = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);
const clippedAhead = (text, length) => (text.length > length ? `…${text.slice(1 - length)}` : text);
const powerOfTen = (power) => (power ? `1e${power}` : "1");

/** A tensor's own value. It has no separators, since it may be an id. */
const plain = (value) => (Number.isSafeInteger(value) ? String(value) : figure(value));

const tokenName = (text, hasTexts) => (hasTexts ? JSON.stringify(text) : `id ${text}`);

function tokenWords([step, sequence, position, text, isSource], hasTexts) {
  if (position == null) return `step ${step}, no token`;
  return `step ${step}, sequence ${sequence}, ${isSource ? "source " : ""}position ${position}${text && `, ${tokenName(text, hasTexts)}`}`;
}

/** The powers of ten that enclose the values above zero. */
function decadesOf(values) {
  let [low, high] = [Infinity, -Infinity];
  for (const value of values) if (value > 0) [low, high] = [Math.min(low, value), Math.max(high, value)];
  if (low > high) return [-8, 0];
  high = Math.floor(Math.log10(high)) + 1;
  return [Math.max(high - 14, Math.min(high - 2, Math.floor(Math.log10(low)))), high];
}

const shareOf = (value, [low, high]) => clamp((Math.log10(value) - low) / (high - low), 0, 1);

function innerWidthOf(section) {
  const { paddingLeft, paddingRight } = getComputedStyle(section);
  return Math.floor(section.clientWidth - parseFloat(paddingLeft) - parseFloat(paddingRight));
}

function write(context, text, x, y, textAlign = "left", tone = "faint") {
  Object.assign(context, { textAlign, fillStyle: colour(tone) }).fillText(printable(text), x, y);
}

/** A line across the plot, with its label on the left. */
function gridLine(context, label, left, right, y) {
  Object.assign(context, { fillStyle: colour("line") }).fillRect(left, y, right - left, 0.6);
  write(context, label, left - 6, y, "right");
}

function ring(context, x, y, tone) {
  Object.assign(context, { strokeStyle: colour(tone), lineWidth: 1.5 }).beginPath();
  context.arc(x, y, 6, 0, 2 * Math.PI);
  context.stroke();
}

/** The index of the point that is nearest to a mouse event. Across counts for more, since a plot runs that way. */
function nearest(points, { offsetX, offsetY }) {
  const distances = points.map(([x, y]) => Math.hypot(4 * (x - offsetX), y - offsetY));
  return distances.reduce((best, distance, at) => (distance < distances[best] ? at : best), 0);
}

/**
 * Lets the mouse and the keys move a cursor over a picture, and open what it is on.
 * `pointTo` takes a mouse event, and `moveBy` steps across and down.
 */
function steer(target, { pointTo, moveBy, open }) {
  const moves = {
    ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1],
    PageUp: [-PAGE_STRIDE, 0], PageDown: [PAGE_STRIDE, 0], Home: [-Infinity, 0], End: [Infinity, 0],
  };
  target.onmousemove = pointTo;
  target.onclick = (event) => pointTo(event) !== false && open();
  target.onkeydown = (event) => {
    const opens = event.key === "Enter" || event.key === " ";
    if (event.altKey || event.ctrlKey || event.metaKey || !(opens || moves[event.key])) return;
    event.preventDefault();
    if (opens) open();
    else moveBy(...moves[event.key]);
  };
}

function readOut(section, words, tone = "") {
  $(".readout", section).replaceChildren(element("span", {}, words, tone && " ", tone && badge(...tone)));
}
