
async function unpack() {
  const bytes = Uint8Array.from(atob($("#data").textContent), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

const data = await unpack();
const everything = data.rows.flatMap((row, number) => {
  if (!row) return [];
  const [[name, step, status, error, tolerance], details] = row;
  return { number, name: data.texts[name], step, status, error, tolerance, details };
});
const cause = everything.find((each) => each.number === data.cause);
const view = {
  selected: cause ?? everything.find((each) => each.status) ?? everything.findLast((each) => each.error) ?? everything[0],
  show(tensor) {
    view.selected = tensor;
    $("#tensor").replaceChildren(...describeTensor(tensor, data));
  },
};
const inStep = () => everything.filter((each) => $("#step").value === "all" || String(each.step) === $("#step").value);

function showTree() {
  const words = $("#search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const shown = inStep().filter((each) => (each.status || !$("#failures").checked) && words.every((word) => each.name.toLowerCase().includes(word)));
  view.isFlat = words.length > 0 || $("#step").value === "all";
  $("#tree").replaceChildren(shown.length ? "" : element("p", { class: "faint" }, "No tensor of this step fits."));
  growTree($("#tree"), shown, 0, view);
  $("#tree").scrollTop = ($("#tree [aria-current]")?.offsetTop ?? 0) - 280;
}

function showCharts() {
  if (!$("#order")) return; // A scan measures no errors.
  $("#order").hidden = false;
  drawOrder($("#order"), inStep(), cause, (tensor) => {
    view.show(tensor);
    showTree();
    $("#tensors").scrollIntoView({ behavior: "smooth" });
  });
  if (data.tokens.length) drawHeat($("#heat"), data);
}

if (everything.length) {
  const failing = new Set(everything.filter((each) => each.status === 1).map((each) => each.step));
  for (const step of [...new Set(everything.map((each) => each.step)), "all"]) {
    $("#step").append(element("option", { value: step }, failing.has(step) ? `${step} (fails)` : String(step)));
  }
  $("#step").value = view.selected.step;
  $("#tensors").hidden = false;
  $("#heat").hidden = !data.tokens.length;
  $("#step").addEventListener("change", () => [showCharts(), showTree()]);
  $("#search").addEventListener("input", showTree);
  $("#failures").addEventListener("change", showTree);
  whenLookChanges(showCharts);
  view.show(view.selected);
  showCharts();
  showTree();
}
