// The next token's difference in log-prob, and KL, by position.

/** Returns a function that draws the plot again. */
function outputsPlot(section, { outputs, causeTokens }, { byNumber, open }) {
  const canvas = $("canvas", section);
  const tokens = outputs.map(([token, number], at) => ({ ...token, place: token.position ?? at, tensor: byNumber[number] }));
  const gapOf = (each) => (each.next_id == null ? 0 : Math.abs(each.logprob_diff ?? Infinity));
  const isWorse = (one, other) => gapOf(one) > gapOf(other) || (gapOf(one) === gapOf(other) && (one.kl ?? Infinity) > (other.kl ?? Infinity));
  const largest = (values) => Math.max(...values.filter(Number.isFinite), 0) || 1;
  const panels = [
    { title: "Target's log-prob less the baseline's", of: (each) => (each.next_id == null ? undefined : each.logprob_diff), ticks: [-1, 0, 1], most: largest(tokens.map(gapOf)) },
    { title: "KL(baseline, target)", of: (each) => each.kl, ticks: [0, 1], most: largest(tokens.map((each) => each.kl)) },
  ].filter(({ of }) => tokens.some((each) => of(each) !== undefined));
  const [first, last] = [Math.min(...tokens.map((each) => each.place)), Math.max(...tokens.map((each) => each.place))];
  const left = 58;
  let cursor = tokens.reduce((worst, each, at) => (isWorse(each, tokens[worst]) ? at : worst), 0);
  let points = [];

  function paint() {
    const [width, height] = [innerWidthOf(section), 22 + panels.reduce((sum, { ticks }) => sum + 50 * ticks.length - 16, 0)];
    const context = pen(canvas, width, height);
    const x = (place) => left + ((place - first + 0.5) / (last - first + 1)) * (width - left - 8);
    const size = clamp((width - left) / tokens.length, 2.5, 6);
    let top = 26;
    points = [];
    for (const { title, of, ticks, most } of panels) {
      const y = (value) => top + 50 * (1 - (value ?? most) / most);
      write(context, title, left, top - 16);
      for (const tick of ticks) gridLine(context, brief(tick * most), left, width, y(tick * most));
      tokens.forEach((each, at) => {
        if (of(each) === undefined) return;
        const [across, level] = [x(each.place), y(of(each))];
        context.fillStyle = colour(each.top1_changed ? "warn" : "accent");
        context.fillRect(across - 0.5, level, 1, y(0) - level);
        if (of(each) == null) write(context, "×", across, level - 5, "center", "bad");
        else context.fillRect(across - size / 2, level - size / 2, size, size);
        if (at === cursor) ring(context, across, level, "ink");
        points.push([across, level, at]);
      });
      top += 50 * ticks.length - 16;
    }
    const stride = [1, 2, 5].flatMap((digit) => [1, 10, 100, 1e3, 1e4, 1e5, 1e6].map((power) => digit * power)).filter((each) => x(each) - x(0) >= 44);
    for (let place = first; place <= last; place++) if (place % Math.min(...stride) === 0) write(context, String(place), x(place), height - 12, "center");
    write(context, tokens[0].position == null ? "row" : "position", left - 12, height - 12, "right");
    const [, , start, isSource] = causeTokens[0] ?? [];
    if (!isSource && start >= first && start <= last) {
      Object.assign(context, { fillStyle: colour("bad") }).fillRect(x(start) - 0.5, 20, 1, height - 42);
      write(context, "cause", x(start) - 4, height - 38, "right", "bad");
    }
    readOut(section, outputWords(tokens[cursor]));
  }

  function moveTo(at) {
    if (at === cursor) return;
    cursor = at;
    paint();
  }

  steer(canvas, {
    pointTo: (event) => moveTo(points[nearest(points, event)][2]),
    moveBy: (across, down) => moveTo(clamp(cursor + across + down, 0, tokens.length - 1)),
    open: () => tokens[cursor].tensor && open(tokens[cursor].tensor),
  });
  return paint;
}

function outputWords({ step, sequence, position, next_id, next_text, logprob_diff, kl, top1_changed }) {
  const place = `step ${step}, ${position == null ? `row ${sequence}` : `sequence ${sequence}, position ${position}`}`;
  const gap = logprob_diff == null ? "is not finite" : `is off by ${brief(logprob_diff)}`;
  const next = next_id == null ? "" : `the log-prob of ${tokenName(next_text ?? next_id, next_text != null)} ${gap}, `;
  return `${place}: ${next}KL ${brief(kl)}${top1_changed ? ", and the top token changed" : ""}`;
}
