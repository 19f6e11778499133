// Each tensor's error in execution order, against the band that rounding explains.

/** `tensors` are those of one step. The cursor starts on `selected`. */
function drawOrder(section, tensors, { cause, selected, open }) {
  const canvas = $("canvas", section);
  const hasBand = tensors.some((each) => each.limit);
  // A NaN, a missing reduction or a lean fails a tensor whose error is small, and it must not be drawn in the band.
  const isOffScale = (each) => hasFailed(each) && !(each.error > (each.limit ?? (hasBand ? Infinity : 0)));
  const isUncompared = (each) => each.state > ALLOWED;
  const [hasOffScale, hasUncompared] = [tensors.some(isOffScale), tensors.some(isUncompared)];
  const [width, left, top] = [innerWidthOf(section), hasOffScale || hasUncompared ? 70 : 38, hasOffScale ? 48 : 26];
  const bottom = top + 190;
  const height = bottom + (hasUncompared ? 42 : 26);
  const decades = decadesOf(tensors.flatMap((each) => (isUncompared(each) ? [] : [each.error, each.limit])));
  const pitch = (width - left - 8) / tensors.length;
  // Zero has a line of its own, below the scale.
  const y = (error) => (error ? bottom - shareOf(error, decades) * (bottom - top) : bottom + 16);
  const points = tensors.map((each, at) => [
    left + (at + 0.5) * pitch,
    isUncompared(each) ? bottom + 32 : isOffScale(each) ? top - 22 : y(each.error),
  ]);
  const size = clamp(pitch, 2.5, 6);
  let cursor = Math.max(0, tensors.indexOf(selected));

  function drawBand(context) {
    const column = (at, across, level) => context.fillRect(points[at][0] - across / 2, level, across, bottom - level);
    let limit = 0;
    context.fillStyle = colour("band");
    tensors.forEach((each, at) => {
      limit = each.state === PASSED && each.limit ? Math.max(each.limit, each.error) : limit;
      if (limit) column(at, pitch + 0.6, y(limit));
    });
    // A tensor that failed has its own limit beneath it, which may be lower than its neighbours'.
    tensors.forEach((each, at) => {
      if (!hasFailed(each) || isOffScale(each) || !limit) return;
      context.clearRect(points[at][0] - size / 2 - 1, top, size + 2, Math.max(y(each.error) + size, y(each.limit)) - top);
    });
  }

  function paint() {
    const context = pen(canvas, width, height);
    drawBand(context);
    for (let power = decades[0]; power <= decades[1]; power++) gridLine(context, powerOfTen(power), left, width, y(10 ** power));
    gridLine(context, "0", left, width, y(0));
    if (hasOffScale) gridLine(context, "other fault", left, width, top - 22);
    if (hasUncompared) gridLine(context, "undecided", left, width, bottom + 32);
    for (const state of [...TONES.keys()].filter((each) => each !== FAILED).concat(FAILED)) {
      context.fillStyle = colour(TONES[state]);
      points.forEach(([x, level], at) => tensors[at].state === state && context.fillRect(x - size / 2, level - size / 2, size, size));
    }
    if (tensors.includes(cause)) {
      const [x, level] = points[tensors.indexOf(cause)];
      const label = `cause: ${clippedAhead(cause.label, Math.floor(width / 7) - 8)}`;
      const half = context.measureText(label).width / 2;
      Object.assign(context, { fillStyle: colour("ink") }).fillRect(x - 0.5, 14, 1, bottom + 2);
      ring(context, x, level, "bad");
      write(context, label, clamp(x, half, width - half), 7, "center", "ink");
    }
    const each = tensors[cursor];
    if (each !== cause) ring(context, ...points[cursor], "ink");
    const story = (each.state && each.story.join(" ")) || (each.error == null ? "no error was measured" : errorWords(each));
    readOut(section, `${each.label}: ${story}`, each.mark);
  }

  function moveTo(at) {
    if (at === cursor) return;
    cursor = at;
    paint();
  }

  steer(canvas, {
    pointTo: (event) => moveTo(nearest(points, event)),
    moveBy: (across, down) => moveTo(clamp(cursor + across + down, 0, tensors.length - 1)),
    open: () => open(tensors[cursor]),
  });
  paint();
}
