// All that is known of one tensor.

function errorWords({ error, limit }) {
  return limit ? `error ${brief(error)}, where rounding allows about ${brief(limit)}` : `error ${brief(error)}`;
}

const scrolling = (content) => element("div", { class: "scrolls" }, content);

/** `inStep` finds another tensor of its step by name. */
function describeTensor(tensor, data, inStep) {
  const heading = element("h3", {}, element("span", { class: "name" }, tensor.label), " ", badge(...tensor.mark));
  if (!tensor.details) return [heading, element("p", { class: "faint" }, "Its statistics were left out, to keep this file small.")];
  const [, place, diff, sides, covers] = tensor.details;
  const parts = [heading, element("p", { class: "faint" }, `${tensor.steps}, ${data.texts[place]}`)];
  if (tensor.otherName) parts.push(element("p", {}, "Paired by value with ", element("span", { class: "name" }, tensor.otherName)));
  const story = tensor.story.join(" ") || (tensor.limit && `${diff ? "In the median token" : "By its statistics"}: ${errorWords(tensor)}.`);
  if (story) parts.push(element("p", { class: "story" }, story));
  if (covers.length) {
    const links = covers.map((at) => tensorLink(inStep(data.texts[at]), data.texts[at]));
    parts.push(element("p", {}, tensor.state ? "Covered by what it feeds:" : "A part of it is covered by what it feeds:", links.flatMap((each) => [" ", each])));
  }
  parts.push(...worstElements(tensor, data));
  // The measures are of what is finite on both sides, and would show an all-NaN tensor as a perfect fit.
  if (diff && (!diff.at(-1) || diff[0] !== 0)) {
    const headings = ["Relative L2", "Median token", "Worst token", "Cosine", "Max abs", "Mean abs"];
    parts.push(element("h3", {}, diff.at(-1) && sides.some((side) => side[6] || side[7]) ? "Distance of the finite elements" : "Distance"));
    parts.push(scrolling(table(headings, [diff.slice(0, -1).map(plain)])));
  }
  if (sides.length) {
    const labels = ["Type", "Layout", "Mean", "Std", "Min", "Max", "NaN", "Inf"];
    const rows = labels.map((label, at) => [label, ...sides.map((side) => (at < 2 ? data.texts[side[at]] : plain(side[at])))]);
    parts.push(table(["", "Baseline", "Target"], rows));
  }
  if (data.elements[tensor.number]) {
    parts.push(element("h3", {}, "Elements by error, up to this share of a typical value"), histogram(data.elements[tensor.number][0], data.decades));
  }
  return parts;
}

function tensorLink(tensor, name) {
  return element(tensor ? "a" : "span", { class: "name", href: tensor && `#tensor-${tensor.number}` }, name);
}

function worstElements(tensor, { elements, hasTexts }) {
  const [, , diff, , , largest] = tensor.details;
  const [, worst, tokens] = elements[tensor.number] ?? [null, diff?.[4] && !diff.at(-1) ? [[largest[0], ...largest.slice(1).map(plain)]] : [], []];
  const rows = worst.map(([index, ...values], at) => {
    const [, sequence, position, text] = tokens[at] ?? [];
    const token = position == null ? tokens[at] && "padding" : `${position}${sequence ? ` of sequence ${sequence}` : ""}${text && `, ${tokenName(text, hasTexts)}`}`;
    return [`[${index.join(", ")}]`, ...values, ...(token ? [token] : [])];
  });
  const parts = rows.length ? [element("h3", {}, "Worst elements"), scrolling(table(["Index", "Baseline", "Target", ...(tokens.length ? ["Token"] : [])], rows))] : [];
  parts[1]?.classList.add("worst");
  if (!elements[tensor.number] && (diff?.[4] || diff?.at(-1))) {
    parts.push(element("p", { class: "faint" }, "Only the first tensors have more of their elements listed. Narrow the comparison with a filter to see this one's."));
  }
  return parts;
}

function histogram(counts, decades) {
  const labels = ["0", ...decades.map(powerOfTen), "more"];
  const bars = counts.map((count, at) => {
    const bar = element("i");
    bar.style.height = `${count && 2 + (62 * count) / Math.max(...counts)}px`;
    return element("div", { title: `${figure(count)} elements` }, bar, labels[at]);
  });
  return element("div", { class: "histogram" }, bars);
}
