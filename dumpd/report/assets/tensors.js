
const STATUSES = [["passed", "good"], ["failed", "bad"], ["skipped", "warn"], ["errored", "warn"]];
const PAGE = 300;

/** Shows a long list a page at a time. */
function paged(holder, items, show, from = 0) {
  holder.append(...items.slice(from, from + PAGE).map(show));
  if (items.length <= from + PAGE) return;
  const click = () => {
    more.remove();
    paged(holder, items, show, from + PAGE);
  };
  const more = element("button", { click }, `Show more of ${figure(items.length - from - PAGE)}`);
  holder.append(more);
}

/** A branch is built when it is opened. `skip` is the length of the path that its tensors share. */
function growTree(holder, tensors, skip, view) {
  const groups = new Map();
  for (const each of tensors) {
    const rest = each.name.slice(skip);
    const isLeaf = view.isFlat || !rest.includes(".") || /^(input|output)\./.test(rest);
    const key = isLeaf ? each : rest.slice(0, rest.indexOf("."));
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(each);
  }
  paged(holder, [...groups], ([key, members]) => {
    if (typeof key !== "string") return tensorButton(key, key.name.slice(skip), view);
    const inside = element("div");
    const counts = STATUSES.map((_, status) => members.filter((each) => each.status === status).length);
    const marks = STATUSES.map(([word, tone], status) => status > 0 && counts[status] > 0 && badge(`${figure(counts[status])} ${word}`, tone));
    const grow = () => inside.firstChild || growTree(inside, members, skip + key.length + 1, view);
    const isOpen = members.includes(view.selected) || groups.size === 1;
    if (isOpen) grow();
    const heading = element("summary", {}, element("span", { class: "name" }, key), marks);
    return element("details", { open: isOpen, toggle: grow }, heading, inside);
  });
}

function tensorButton(tensor, label, view) {
  const click = () => {
    $("#tree [aria-current]")?.removeAttribute("aria-current");
    button.setAttribute("aria-current", "true");
    view.show(tensor);
  };
  const button = element(
    "button",
    { class: "tensor", click, "aria-current": tensor === view.selected && "true" },
    element("span", { class: "name" }, label || "(a file)"),
    view.isFlat && element("span", { class: "faint" }, `step ${tensor.step}`),
    tensor.status ? badge(...STATUSES[tensor.status]) : element("span", { class: "faint" }, figure(tensor.error)),
  );
  return button;
}

function describeTensor(tensor, { texts, elements, decades }) {
  const parts = [element("h3", {}, element("span", { class: "name" }, tensor.name), " ", badge(...STATUSES[tensor.status]))];
  if (!tensor.details) return [...parts, element("p", { class: "faint" }, "Its statistics were left out, to keep this file small.")];
  const [reason, tags, diff, sides] = tensor.details;
  parts.push(element("p", { class: "faint" }, `step ${tensor.step}, ${texts[tags]}`), element("p", {}, texts[reason]));
  if (diff) {
    const headings = ["Relative L2", "Worst token", "Cosine", "Max abs", "Mean abs", "Limit"];
    const [measures, unequal] = [diff.slice(0, -1), diff.at(-1)];
    if (unequal) parts.push(element("p", {}, `Integers, NaNs and infinities that differ: ${figure(unequal)}`));
    // The measures are of what is finite on both sides, and would show an all-NaN tensor as a perfect fit.
    if (!unequal || measures[0] !== 0) parts.push(element("div", { class: "measures scrolls" }, table(headings, [[...measures, tensor.tolerance].map(figure)])));
  }
  if (sides.length) {
    const labels = ["Type", "Layout", "Mean", "Std", "Min", "Max", "NaN", "Inf"];
    const rows = labels.map((label, at) => [label, ...sides.map((side) => (at < 2 ? texts[side[at]] : figure(side[at])))]);
    parts.push(table(["", "Baseline", "Target"], rows));
  }
  if (elements[tensor.number]) {
    const [counts, worst] = elements[tensor.number];
    const labels = ["0", ...decades.map((power) => `1e${power}`), "more"];
    const bars = counts.map((count, at) => {
      const bar = element("i");
      bar.style.height = `${count && 2 + (62 * count) / Math.max(...counts)}px`;
      return element("div", { title: `${figure(count)} elements` }, bar, labels[at]);
    });
    parts.push(element("h3", {}, "Elements by error, up to this share of a typical value"), element("div", { class: "histogram" }, bars));
    parts.push(element("h3", {}, "Worst elements"), table(["Index", "Baseline", "Target"], worst.map(([at, ...values]) => [`[${at.join(", ")}]`, ...values])));
  } else if (diff?.[3]) {
    parts.push(element("p", { class: "faint" }, "Single elements are looked at for the first tensors only. Narrow the comparison with a filter to see this one's."));
  }
  return parts;
}
