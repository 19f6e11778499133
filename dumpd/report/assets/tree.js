// The tensors as a tree of modules, or as a flat list.

const PAGE = 300;

/** Shows the page of a long list that has the item at `start`, with buttons for the pages before and after. */
function paged(holder, items, show, start) {
  const [from, to] = [Math.floor(start / PAGE) * PAGE, Math.floor(start / PAGE + 1) * PAGE];
  const more = (at, stride) => {
    const count = stride < 0 ? at + PAGE : items.length - at;
    if (count <= 0) return [];
    const click = () => {
      const shown = items.slice(at, at + PAGE).map(show);
      button.replaceWith(...(stride < 0 ? [...more(at + stride, stride), ...shown] : [...shown, ...more(at + stride, stride)]));
      const next = shown.at(stride < 0 ? -1 : 0);
      ($("summary", next) ?? next).focus();
    };
    const button = element("button", { click }, `Show ${stride < 0 ? "earlier" : "more"} of ${figure(count)}`);
    return [button];
  };
  holder.append(...more(from - PAGE, -PAGE), ...items.slice(from, to).map(show), ...more(to, PAGE));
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
  const show = ([key, members]) => {
    if (typeof key !== "string") return tensorButton(key, key.label.slice(skip), view);
    const inside = element("div");
    const marks = [...Map.groupBy(members.filter((each) => each.state), (each) => each.mark)];
    const grow = () => inside.firstChild || growTree(inside, members, skip + key.length + 1, view);
    const isOpen = members.includes(view.selected) || groups.size === 1;
    if (isOpen) grow();
    const badges = marks.map(([[word, tone], own]) => badge(`${figure(own.length)} ${word}`, tone));
    return element("details", { open: isOpen, toggle: grow }, element("summary", {}, element("span", { class: "name" }, key), badges), inside);
  };
  paged(holder, [...groups], show, Math.max(0, [...groups.values()].findIndex((members) => members.includes(view.selected))));
}

function tensorButton(tensor, label, view) {
  const click = () => {
    $("#tree [aria-current]")?.removeAttribute("aria-current");
    button.setAttribute("aria-current", "true");
    view.choose(tensor);
  };
  const button = element(
    "button",
    { class: "tensor", click, "aria-current": tensor === view.selected && "true" },
    element("span", { class: "name" }, label || "(a file)"),
    view.isFlat && element("span", { class: "faint" }, tensor.steps),
    tensor.state ? badge(...tensor.mark) : element("span", { class: "faint" }, brief(tensor.error)),
  );
  return button;
}
