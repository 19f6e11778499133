// Each layer's error by token. Only the part in view is painted, beneath names and tokens that stay in place.

const HEADER = 92;

/** Returns a function that draws the map again. */
function heatMap(section, { tokens, heat, hasTexts, tokensLeftOut, causeTokens }, { byNumber, cause, open }) {
  const [scroller, overview] = [$(".scrolls", section), $(".overview", section)];
  const [spacer, canvas] = [$("div", scroller), $("canvas", scroller)];
  const rows = heat.map(([name, own]) => ({
    name,
    cells: tokens.map((_, column) => {
      if (!own[column]) return null;
      const [error, number, isMarked] = own[column];
      const tensor = byNumber[number];
      return { error, tensor, tone: isMarked ? TONES[tensor?.state ?? FAILED] : "accent", isMarked };
    }),
  }));
  // The scale reaches 1 at least, so that mere rounding stays pale.
  const decades = decadesOf([0.5, ...rows.flatMap(({ cells }) => cells.map((each) => each?.error))]);
  const hasOtherFault = ({ tensor, error }) => error == null || (tensor && tensor.error == null);
  const strength = (cell) => (cell.isMarked ? (hasOtherFault(cell) ? 1 : 0.55 + 0.45 * shareOf(cell.error, decades)) : 0.1 + 0.45 * shareOf(cell.error, decades));
  const down = rows.length > 20 ? 13 : 20;
  const fault = faultAmong(rows, tokens, cause, causeTokens);
  let [row, column] = fault ?? [0, 0];
  let [left, across, palette] = [0, 0, {}];

  function fill(context, cell, ...box) {
    const isBlank = cell.error === 0 && !cell.isMarked;
    Object.assign(context, { fillStyle: palette[isBlank ? "hover" : cell.tone], globalAlpha: isBlank ? 1 : strength(cell) });
    context.fillRect(...box);
    context.globalAlpha = 1;
  }

  function paintHeader(context, first, last, x, height) {
    let [positionsEnd, stepsEnd] = [-Infinity, -Infinity];
    const every = across >= 28 ? 1 : 5;
    for (let at = first; at < last; at++) {
      const [[step, sequence, position, text, isSource], before] = [tokens[at], tokens[at - 1]];
      const label = position == null ? "no token" : (hasTexts ? text.replaceAll("\n", "↵").trim() || "␣" : text);
      context.save();
      context.translate(x(at) + across / 2, HEADER - 18);
      context.rotate(-Math.PI / 2);
      write(context, clipped(label, 9), 0, 0, "left", position == null ? "faint" : "ink");
      context.restore();
      const isNumbered = position != null && (position % every === 0 || before?.[2] !== position - 1);
      if (isNumbered && x(at) >= positionsEnd) {
        write(context, String(position), x(at) + across / 2, HEADER - 8, "center");
        positionsEnd = x(at) + context.measureText(position).width + 5;
      }
      // Steps that decode have a token or two for each sequence, and a line for each would hide the cells.
      const [isLong, wasLong] = [3, -4].map((far) => String(tokens[at + far]?.slice(0, 2)) === String(tokens[at - (far < 0)]?.slice(0, 2)));
      const isNew = before?.[0] !== step || before[4] !== isSource || (isLong && position != null && before[1] !== sequence);
      if (isNew && at && (isLong || wasLong)) Object.assign(context, { fillStyle: palette.faint }).fillRect(x(at) - 1, 16, 1, height);
      if ((isNew || at === first) && x(at) >= stepsEnd) {
        const words = `step ${step}${isSource ? ", source" : ""}${sequence && isLong ? `, sequence ${sequence}` : ""}`;
        write(context, words, Math.max(left, x(at)) + 3, 7);
        Object.assign(context, { fillStyle: palette.faint }).fillRect(x(at) - 1, 0, 1, 16);
        stepsEnd = Math.max(left, x(at)) + context.measureText(words).width + 10;
      }
    }
  }

  function paint() {
    const { scrollLeft, scrollTop, clientWidth, clientHeight } = scroller;
    const [width, height] = [Math.min(clientWidth, spacer.offsetWidth), Math.min(clientHeight, spacer.offsetHeight)];
    const context = pen(canvas, width, height);
    const [x, y] = [(at) => left + at * across - scrollLeft, (at) => HEADER + at * down - scrollTop];
    const [first, last] = [Math.floor(scrollLeft / across), Math.min(tokens.length, Math.ceil((scrollLeft + width - left) / across))];
    const shown = [...rows.entries()].filter(([at]) => y(at) > HEADER - down && y(at) < height);
    for (const [at, { cells }] of shown) {
      for (let each = first; each < last; each++) {
        if (cells[each]) fill(context, cells[each], x(each), y(at), across - 1, down - 1);
        if (cells[each]?.error === null) write(context, "×", x(each) + across / 2 - 0.5, y(at) + down / 2, "center", "card");
      }
    }
    Object.assign(context, { strokeStyle: palette.ink, lineWidth: 2 }).strokeRect(x(column) - 1, y(row) - 1, across + 1, down + 1);
    context.clearRect(0, 0, width, HEADER - 2);
    paintHeader(context, first, last, x, height);
    context.clearRect(0, 0, left - 2, height);
    for (const [at, { name }] of shown) {
      if (y(at) >= HEADER - 2) write(context, clippedAhead(name, Math.floor(left / 6.8)), left - 8, y(at) + down / 2, "right", at === row ? "ink" : "faint");
    }
    write(context, "position", left - 8, HEADER - 8, "right");
    paintOverview(first, last);
  }

  /** All the tokens in one strip, so that a fault outside the view still shows. */
  function paintOverview(first, last) {
    overview.hidden = last - first >= tokens.length;
    const width = innerWidthOf(section);
    const [context, pitch] = [pen(overview, width, 14), (width - left) / tokens.length];
    Object.assign(context, { fillStyle: palette.hover }).fillRect(left, 2, width - left, 10);
    for (const tone of ["warn", "bad"]) {
      context.fillStyle = palette[tone];
      tokens.forEach((_, at) => rows.some(({ cells }) => cells[at]?.tone === tone) && context.fillRect(left + at * pitch, 2, Math.max(2, pitch), 10));
    }
    Object.assign(context, { strokeStyle: palette.ink, lineWidth: 1 }).strokeRect(left + first * pitch + 0.5, 0.5, (last - first) * pitch - 1, 13);
    write(context, "all tokens", left - 8, 7, "right");
    overview.onclick = ({ offsetX }) => {
      moveTo(row, clamp(Math.floor((offsetX - left) / pitch), 0, tokens.length - 1));
      centre();
    };
  }

  function moveTo(...place) {
    [row, column] = place;
    const cell = rows[row].cells[column];
    const where = `${rows[row].name}, ${tokenWords(tokens[column], hasTexts)}`;
    const isWhole = cell?.isMarked && cell.error != null && hasOtherFault(cell);
    const error = isWhole ? cell.tensor.story.join(" ") : cell?.error == null ? "NaN, Inf or unequal" : `error ${brief(cell.error)}`;
    const words = cell ? `${where}: ${cell.tensor ? `${cell.tensor.label}: ` : ""}${error}` : `${where}: nothing was compared`;
    readOut(section, words, cell?.isMarked && cell.tensor?.mark);
    paint();
  }

  function centre() {
    scroller.scrollTo((column + 0.5) * across - (scroller.clientWidth - left) / 2, (row + 0.5) * down - (scroller.clientHeight - HEADER) / 2);
  }

  steer(scroller, {
    pointTo({ target, offsetX, offsetY }) {
      if (target !== canvas || offsetX < left || offsetY < HEADER) return false;
      const place = [Math.floor((offsetY - HEADER + scroller.scrollTop) / down), Math.floor((offsetX - left + scroller.scrollLeft) / across)];
      if (place[0] >= rows.length || place[1] >= tokens.length) return false;
      return (place[0] === row && place[1] === column) || moveTo(...place);
    },
    moveBy(columns, steps) {
      moveTo(clamp(row + steps, 0, rows.length - 1), clamp(column + columns, 0, tokens.length - 1));
      scroller.scrollLeft = clamp(scroller.scrollLeft, left + (column + 1) * across + 2 - scroller.clientWidth, column * across);
      scroller.scrollTop = clamp(scroller.scrollTop, HEADER + (row + 1) * down + 2 - scroller.clientHeight, row * down);
    },
    open: () => rows[row].cells[column]?.tensor && open(rows[row].cells[column].tensor),
  });
  scroller.onscroll = paint;
  const isCauseShown = !cause || (fault && rows[fault[0]].cells[fault[1]].tensor === cause);
  $(".remark", section).append(element("span", {},
    !isCauseShown && `The cause, ${cause.label}, has no cell here. `,
    tokensLeftOut > 0 && `${figure(tokensLeftOut)} more tokens are not shown.`,
  ));

  return () => {
    const width = innerWidthOf(section);
    palette = Object.fromEntries(["accent", "bad", "warn", "faint", "hover", "ink"].map((name) => [name, colour(name)]));
    left = Math.round(clamp(width * 0.3, 90, 170));
    across = clamp(Math.floor((width - left - 20) / tokens.length), 13, 48);
    Object.assign(spacer.style, { width: `${left + across * tokens.length + 2}px`, height: `${HEADER + down * rows.length + 2}px` });
    const ramp = element("i");
    ramp.style.background = `linear-gradient(to right, transparent -15%, ${palette.accent} 170%)`;
    $(".scale", section).replaceChildren(powerOfTen(decades[0]), ramp, powerOfTen(decades[1]));
    pen(canvas, 1, 1); // Its former size would hold the scroll bars.
    centre();
    moveTo(row, column);
  };
}

/** The row and column of the cause's first wrong token, or else of the first cell that does not pass. */
function faultAmong(rows, tokens, cause, causeTokens) {
  const places = new Set(causeTokens.map((each) => String(each.slice(0, 3))));
  const tests = [
    (cell, column) => cell.tensor === cause && places.has(String(tokens[column].slice(0, 3))),
    (cell) => cell.tensor === cause,
    (cell) => cell.tone === "bad",
    () => true,
  ];
  for (const test of tests) {
    for (const [row, { cells }] of rows.entries()) {
      const column = cells.findIndex((cell, at) => cell?.isMarked && test(cell, at));
      if (column >= 0) return [row, column];
    }
  }
  return null;
}
