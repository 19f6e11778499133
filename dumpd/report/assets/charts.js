
const RAMP = [[255, 247, 222], [254, 196, 108], [236, 104, 60], [170, 28, 66], [62, 10, 62]];

function heatColour(share) {
  const at = Math.min(0.999, Math.max(0, share)) * (RAMP.length - 1);
  const [low, high] = [RAMP[Math.floor(at)], RAMP[Math.floor(at) + 1]];
  return `rgb(${low.map((part, channel) => Math.round(part + (high[channel] - part) * (at % 1)))})`;
}

/** The powers of ten that enclose the values above zero. */
function decadesOf(values) {
  let [low, high] = [Infinity, -Infinity];
  for (const value of values) if (value > 0 && value < 1e9) [low, high] = [Math.min(low, value), Math.max(high, value)];
  if (low > high) return [-8, 0];
  high = Math.floor(Math.log10(high)) + 1;
  return [Math.max(high - 14, Math.min(high - 2, Math.floor(Math.log10(low)))), high];
}

/** It failed by a NaN, an Inf, an integer or its shape, which no error on the scale tells. */
const isUnmeasured = ({ status, error }) => status === 1 && !error;

function drawOrder(section, tensors, cause, select) {
  const canvas = $("canvas", section);
  const hasUnmeasured = tensors.some(isUnmeasured);
  const [width, height, left, top, bottom] = [section.clientWidth - 40, 260, 44, hasUnmeasured ? 40 : 22, 226];
  const context = pen(canvas, width, height);
  const [low, high] = decadesOf(tensors.flatMap((each) => [each.error, each.tolerance]));
  const pitch = (width - left) / Math.max(1, tensors.length);
  const x = (at) => left + (at + 0.5) * pitch;
  // Zero has a line of its own, below the scale.
  const y = (error) => {
    const share = (Math.log10(error ?? Infinity) - low) / (high - low);
    return error === 0 ? bottom + 16 : bottom - Math.min(1, Math.max(0, share)) * (bottom - top);
  };
  context.fillStyle = colour("band");
  let limit = 0;
  tensors.forEach((each, at) => {
    limit = each.tolerance || limit;
    if (limit && each.status < 2) context.fillRect(x(at) - pitch / 2, y(limit), pitch + 0.6, bottom - y(limit));
  });
  context.textAlign = "right";
  for (let power = low - 1; power <= high; power++) {
    const level = power < low ? y(0) : y(10 ** power);
    context.fillStyle = colour("line");
    context.fillRect(left, level, width - left, 0.6);
    context.fillStyle = colour("faint");
    context.fillText(power < low ? "0" : power ? `1e${power}` : "1", left - 6, level);
  }
  if (hasUnmeasured) context.fillText("unequal", left, top - 18, left);
  const levelOf = (each) => (each.status > 1 ? height - 3 : isUnmeasured(each) ? top - 18 : y(each.error));
  const size = Math.max(2, Math.min(6, pitch));
  ["accent", "bad", "warn", "warn"].forEach((tone, status) => {
    context.fillStyle = colour(tone);
    tensors.forEach((each, at) => {
      if (each.status === status) context.fillRect(x(at) - size / 2, levelOf(each) - size / 2, size, size);
    });
  });
  if (tensors.includes(cause)) {
    const across = x(tensors.indexOf(cause));
    context.fillStyle = context.strokeStyle = colour("ink");
    context.fillRect(across - 0.5, 14, 1, bottom + 2);
    context.arc(across, levelOf(cause), 6, 0, 7);
    context.stroke();
    context.textAlign = across > width * 0.7 ? "right" : across < width * 0.3 ? "left" : "center";
    context.fillText(`cause: ${cause.name}`, across, 7);
  }
  const under = (event) => tensors[Math.floor((event.offsetX - left) / pitch)];
  canvas.onclick = (event) => under(event) && select(under(event));
  canvas.onmousemove = (event) => {
    const each = under(event);
    const words = each && (each.status > 1 ? "not compared" : isUnmeasured(each) ? "unequal" : `${figure(each.error)}, limit ${figure(each.tolerance)}`);
    $(".readout", section).textContent = each ? `${each.name}: ${words}` : "";
  };
}

function drawHeat(section, { tokens, tokenErrors: rows, tokensLeftOut }) {
  const canvas = $("canvas", section);
  const [left, top, room] = [150, 70, section.clientWidth - 44];
  const across = Math.max(12, Math.min(48, Math.floor((room - left) / tokens.length)));
  const down = rows.length > 20 ? 12 : 18;
  const context = pen(canvas, left + across * tokens.length, top + down * rows.length);
  // The scale reaches 1 at least, so that mere rounding stays pale.
  const [low, high] = decadesOf([0.5, ...rows.flatMap(([, cells]) => Object.values(cells))]);
  const clipped = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);
  rows.forEach(([name, cells], row) => {
    Object.assign(context, { fillStyle: colour("faint"), textAlign: "right" });
    context.fillText(clipped(name, 24), left - 8, top + (row + 0.5) * down, left - 10);
    for (const [column, error] of Object.entries(cells)) {
      context.fillStyle = error ? heatColour((Math.log10(error) - low) / (high - low)) : colour("hover");
      context.fillRect(left + column * across, top + row * down, across - 1, down - 1);
    }
  });
  tokens.forEach(([, , position, text], column) => {
    context.save();
    context.translate(left + (column + 0.5) * across, top - 5);
    context.rotate(-Math.PI / 2);
    Object.assign(context, { fillStyle: colour("ink"), textAlign: "left" });
    context.fillText(clipped(text.replaceAll("\n", "↵").trim() || (text ? "␣" : `#${position}`), 11), 0, 0, top - 6);
    context.restore();
  });
  const ramp = element("span", {}, "\u00a0".repeat(24));
  ramp.style.background = `linear-gradient(to right, ${[0, 0.25, 0.5, 0.75, 1].map(heatColour)})`;
  const omission = tokensLeftOut ? `${figure(tokensLeftOut)} more tokens are not shown. ` : "";
  $(".scale", section).replaceChildren(`${omission}1e${low} `, ramp, ` 1e${high}`);
  canvas.onmousemove = ({ offsetX, offsetY }) => {
    const [column, row] = [Math.floor((offsetX - left) / across), rows[Math.floor((offsetY - top) / down)]];
    const [step, sequence, position, text] = tokens[column] ?? [];
    const place = `step ${step}, sequence ${sequence}, position ${position}, ${JSON.stringify(text)}`;
    $(".readout", section).textContent = row && tokens[column] ? `${row[0]}, ${place}: ${figure(row[1][column])}` : "";
  };
}
