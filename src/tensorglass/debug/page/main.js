// The header and the search box, and the calls that build the page.

function showHeader() {
  document.title = `${report.model} - Tensorglass`;
  byId("model").textContent = report.model;
  const fallbacks = report.steps.filter((step) => step.kind === "fallback").map((step) => step.number);
  const count = counted(fallbacks.length, "fallback");
  const button = html("button", { class: "bad" }, count);
  button.onclick = () => openSteps(fallbacks, "fallbacks");
  setChildren(byId("summary"), [`${report.summary.join(" · ")} · `, fallbacks.length ? button : count]);
  showNotes(byId("notes"), { warnings: report.notes });
}

// Show only the modules and the steps that have every word of the search box.
// `preferred` is the entry of the step to choose, if it is among them.
function applySearch(preferred) {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const matches = (text) => words.every((word) => text.includes(word));
  listSteps([...stepEntries.values()].filter(({ text }) => matches(text)), "", preferred);
  showTree(matches, report.comparison?.first);
}

// Show a tensor in the whole tree, which a search may have cut down.
function revealTensor(name) {
  byId("search").value = "";
  showTree(() => true, name);
}

function showAllSteps() {
  byId("search").value = "";
  applySearch(chosenEntry);
  chosenEntry?.row.focus({ preventScroll: true });
}

showHeader();
setUpSteps();
setUpTree();
byId("search").oninput = () => applySearch();
byId("show-all").onclick = showAllSteps;
applySearch();
if (report.comparison) showComparison(report.comparison, revealTensor);
if (report.profile) showProfile(report.profile);
showMemory(report.memory);
