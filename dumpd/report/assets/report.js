// Unpacks the data, and keeps the pictures, the tree and the panel on one step and one tensor.

async function unpack() {
  const bytes = Uint8Array.from(atob($("#data").textContent), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

const data = await unpack();
const byNumber = data.rows.map((row, number) => {
  if (!row) return null;
  const [[name, tags, otherName, step, lastStep, state, error, limit], details] = row;
  return {
    number, step, state, error, limit, details,
    name: data.texts[name],
    label: data.texts[name] + data.texts[tags],
    otherName: data.texts[otherName],
    steps: lastStep == null ? `step ${step}` : `steps ${step} to ${lastStep}`,
    mark: data.states[state],
    story: details?.[0].map((at) => data.texts[at]) ?? [],
  };
});
const everything = byNumber.filter(Boolean);
const cause = byNumber[data.cause] ?? undefined;
const stepLists = [...document.querySelectorAll("select.step")];
const inStep = (step) => everything.filter((each) => step === "all" || String(each.step) === step);

/** What deserves the first look. */
function worstOf(tensors) {
  const firsts = [FAILED, ERRORED, GAP, ALLOWED].map((state) => tensors.find((each) => each.state === state));
  return tensors.includes(cause) ? cause : (firsts.find(Boolean) ?? tensors.findLast((each) => each.error) ?? tensors[0]);
}

const view = {
  selected: worstOf(everything),
  step: "",
  isFlat: false,
  /** From the tree, which stays as it is. */
  choose(tensor) {
    view.selected = tensor;
    showPanel();
    showOrder();
    if ($("#tensor").getBoundingClientRect().top < 0) $("#tensor").scrollIntoView();
  },
};

function isListed(tensor) {
  const words = $("#search").value.toLowerCase().split(/\s+/).filter(Boolean);
  return (tensor.state || !$("#failures").checked) && words.every((word) => `${tensor.label} ${tensor.otherName}`.toLowerCase().includes(word));
}

function showPanel() {
  const { step } = view.selected;
  const named = (name) => everything.find((each) => each.step === step && each.name === name);
  $("#tensor").replaceChildren(...describeTensor(view.selected, data, named));
}

function showTree() {
  const shown = inStep(view.step).filter(isListed);
  view.isFlat = $("#search").value.trim() !== "" || view.step === "all";
  $("#tree").replaceChildren(shown.length ? "" : element("p", { class: "faint" }, "No tensor of this step fits."));
  growTree($("#tree"), shown, 0, view);
  $("#tree").scrollTop = ($("#tree [aria-current]")?.offsetTop ?? 0) - $("#tree").clientHeight / 2;
}

function showOrder() {
  if ($("#order")) drawOrder($("#order"), inStep(view.step), { cause, selected: view.selected, open });
}

function show(tensor, step = view.step === "all" ? "all" : String(tensor.step)) {
  Object.assign(view, { selected: tensor, step });
  for (const list of stepLists) list.value = step;
  showPanel();
  showTree();
  showOrder();
}

/** From a picture or a link. */
function open(tensor) {
  if (!isListed(tensor)) [$("#search").value, $("#failures").checked] = ["", false];
  show(tensor);
  $("#tensor").focus({ preventScroll: true });
  $("#tensor").scrollIntoView();
}

function openAddress(hash) {
  const tensor = byNumber[hash.match(/^#tensor-(\d+)$/)?.[1]];
  if (tensor) open(tensor);
}

function showStep({ target }) {
  const tensors = inStep(target.value);
  const same = tensors.includes(view.selected) ? view.selected : tensors.find((each) => each.label === view.selected.label);
  const worst = worstOf(tensors);
  show(same && (same.state === FAILED || worst.state !== FAILED) ? same : worst, target.value);
}

function listSteps() {
  for (const [step, tensors] of Map.groupBy(everything, (each) => each.step)) {
    const words = tensors[0].steps.replace(/^steps? /, "") + (tensors.some((each) => each.state === FAILED) ? " (fails)" : "");
    for (const list of stepLists) list.append(element("option", { value: step }, words));
  }
  for (const list of stepLists) {
    list.append(element("option", { value: "all" }, "all"));
    list.addEventListener("change", showStep);
  }
}

if (everything.length) {
  const context = { byNumber, cause, open };
  const pictures = [];
  for (const section of [$("#order"), $("#tensors"), data.heat.length > 0 && $("#heat")].filter(Boolean)) section.hidden = false;
  if (data.heat.length) pictures.push(heatMap($("#heat"), data, context));
  if ($("#outputs") && data.outputs.length) pictures.push(outputsPlot($("#outputs"), data, context));
  listSteps();
  show(view.selected);
  for (const draw of pictures) draw();
  whenLookChanges(() => [showOrder, ...pictures].forEach((draw) => draw()));
  $("#search").addEventListener("input", showTree);
  $("#failures").addEventListener("change", showTree);
  window.addEventListener("hashchange", () => openAddress(location.hash));
  // A link to the present address changes no hash.
  document.addEventListener("click", ({ target }) => target.closest("a")?.hash === location.hash && openAddress(location.hash));
  openAddress(location.hash);
}
