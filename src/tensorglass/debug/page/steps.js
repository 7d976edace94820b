// The list of steps, the chosen step's code, and the links that lead to them.
// Everything on the page refers to a step by its number in the program, and never by a name.
const NO_LISTING = "This code has no listing. The compiler that wrote this page does not reproduce its bytes, " +
  "as happens when it is from another release, version of LLVM or operating system.";
const codeBySymbol = new Map(report.code.map((code) => [code.symbol, code]));
// By step number: the step, its row, the tensors that it computes, and the text that a search looks through.
const stepEntries = new Map();
// The step numbers of each element that is marked while one of them is chosen.
const stepsOfLink = new WeakMap();
let chosenEntry = null;
// The link that was last followed by keyboard, to which Escape returns.
let followedLink = null;

// The list

function setUpSteps() {
  for (const step of report.steps) stepEntries.set(step.number, { step, row: makeStepRow(step), tensors: [] });
  for (const tensor of report.tensors.filter(({ computed }) => computed)) {
    for (const number of tensor.steps) stepEntries.get(number).tensors.push(tensor);
  }
  for (const entry of stepEntries.values()) {
    const { step, row, tensors } = entry;
    const words = [step.kernel, step.result, step.sources.flat(), tensors.map(({ name }) => name)];
    entry.text = words.flat().join(" ").toLowerCase();
    row.onclick = () => chooseStep(entry);
    row.onfocus = row.onclick;
  }
  fillTable(byId("steps"), ["", "Module and fused operators", "Kernel and result"], []);
  const body = byId("steps").tBodies[0];
  rove(body, () => [...body.rows]);
  byId("panes").addEventListener("keydown", ({ key }) => key === "Escape" && followedLink?.focus());
}

function makeStepRow(step) {
  // A long path wraps after one of its dots.
  const module = (step.module || "(model)").split(/(?<=[./])/).flatMap((part) => [part, html("wbr")]);
  return html("tr", { tabindex: -1 },
    html("td", { class: "right soft" }, `${step.number}`),
    html("td", { class: step.kind === "fallback" && "bad" }, module, listOperators(step)),
    html("td", {}, step.kernel, html("div", {}, step.result)));
}

// List a step's distinct operators, with a count after each that repeats.
function listOperators(step) {
  const operators = step.sources.map(([operator]) => operator);
  const labels = [...new Set(operators)].map((operator) => {
    const count = operators.filter((other) => other === operator).length;
    return count > 1 ? `${operator} ×${count}` : operator;
  });
  return html("div", {}, labels.join(", "));
}

// List only `entries`, under a `label` that says what they have in common. Choose `preferred`, or else the first.
function listSteps(entries, label, preferred) {
  for (const { row } of entries) row.setAttribute("tabindex", -1);
  setChildren(byId("steps").tBodies[0], entries.map(({ row }) => row));
  byId("count").textContent = `${entries.length} of ${stepEntries.size}`;
  byId("filter").textContent = label && `for ${label}`;
  byId("show-all").hidden = entries.length === stepEntries.size;
  chooseStep(entries.includes(preferred) ? preferred : entries[0]);
  if (chosenEntry) revealInPane(chosenEntry.row);
}

// List the steps with these numbers, and choose the one numbered `preferred` if that is given.
function openSteps(numbers, label, preferred) {
  const entries = numbers.map((number) => stepEntries.get(number)).filter(Boolean);
  listSteps(entries, label, stepEntries.get(preferred));
  if (!entries.length) setChildren(byId("kernel"), [html("p", {}, `No step of this engine runs code for ${label}.`)]);
}

// The chosen step

// Select a step's row, show its code, and mark all that is linked to it. With no entry, nothing is chosen.
function chooseStep(entry) {
  setTabStop(byId("steps"), entry?.row);
  if (entry && entry === chosenEntry) return;
  chosenEntry?.row.classList.remove("chosen");
  chosenEntry = entry;
  entry?.row.classList.add("chosen");
  byId("symbol").textContent = entry?.step.kernel ?? "";
  setChildren(byId("kernel"), entry ? renderStep(entry) : []);
  byId("kernel").scrollTo(0, 0);
  document.querySelectorAll(".link").forEach(markIfChosen);
}

// Show a step's operators, its tensors, its kernel's listing and those of the helpers that it calls.
function renderStep({ step, tensors }) {
  const parts = step.sources.map(renderSource);
  const names = tensors.map(({ name }) => name);
  if (names.length) parts.push(html("p", { class: "soft" }, `Computes ${names.join(", ")}`));
  if (step.kind !== "kernel") return [...parts, html("pre", { class: "prose" }, step.reason)];
  const code = codeBySymbol.get(step.kernel);
  return [...parts, renderListing(code), ...helpersOf(code).map(renderHelper)];
}

function renderSource([operator, module, location]) {
  const shortLocation = html("span", { class: "soft", title: location }, location.split("/").pop());
  return html("p", {}, html("b", {}, operator), ` ${module} `, shortLocation);
}

function renderListing(code) {
  return code?.listing ? html("pre", {}, code.listing) : html("pre", { class: "prose" }, NO_LISTING);
}

function helpersOf(code) {
  return (code?.calls ?? []).map((symbol) => codeBySymbol.get(symbol));
}

function renderHelper(code) {
  return html("details", {}, html("summary", {}, `calls ${code.symbol}`), renderListing(code));
}

// Links

// Have an element marked whenever one of the steps with these numbers is the chosen one.
function markWithSteps(element, numbers) {
  stepsOfLink.set(element, numbers);
  element.classList.add("link");
  markIfChosen(element);
  return element;
}

function markIfChosen(element) {
  element.classList.toggle("linked", stepsOfLink.get(element).includes(chosenEntry?.step.number));
}

// Make a plot's mark or a table's row open its steps on a click. Enter and Space also move the focus to them.
function linkToSteps(element, numbers, label, afterwards = () => {}) {
  const follow = () => {
    openSteps(numbers, label);
    afterwards();
    byId("steps").closest("section").scrollIntoView({ block: "nearest" });
  };
  element.setAttribute("tabindex", -1);
  element.addEventListener("click", follow);
  element.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    follow();
    followedLink = element;
    chosenEntry?.row.focus();
  });
  return markWithSteps(element, numbers);
}

// Fill a table whose rows open steps. Each of `items` has the `name` and the `steps` of one row of `cells`.
function fillLinkedTable(table, headings, cells, items) {
  const rows = fillTable(table, headings, cells);
  rows.forEach((row, n) => linkToSteps(row, items[n].steps, items[n].name));
  rove(table, () => rows);
  setTabStop(table, rows[0]);
}
