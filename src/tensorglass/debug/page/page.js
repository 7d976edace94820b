// Builds the report page from the JSON that `facts.py` embeds in it.
"use strict";
const report = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const BLUE = "#2f6fb0";
const GREY = "#9aa5b1";
const LIGHT_GREY = "#d9dee3";
const DARK_GREY = "#616e7c";
const RED = "#c2410c";
const INK = "#1f2933";
// A tree of at most this many tensors starts fully expanded.
const MAX_EXPANDED_TENSORS = 80;
const comparedLayers = report.comparison?.layers ?? [];
const divergingNames = new Set(comparedLayers.filter((layer) => layer.diverges).map((layer) => layer.name));

// Elements

// Give an element its attributes, `on...` listeners and children. An attribute that is `false` is left out.
// Strings become text nodes, so no name is ever read as markup.
function populate(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false) element.setAttribute(name, value);
  }
  for (const child of children.flat()) element.append(child);
  return element;
}

function html(tag, attributes = {}, ...children) {
  return populate(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  return populate(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

// Replace an element's children with those of a list.
function setChildren(element, children) {
  element.replaceChildren();
  populate(element, {}, children);
}

// Modules

// Arrange tensors in a tree by the parts of their names. Each part keeps the "." or "/" in front of it.
function buildTree(tensors) {
  const root = { children: new Map() };
  for (const tensor of tensors) {
    let node = root;
    let path = "";
    for (const part of tensor.name.split(/(?<=.)(?=[./])/)) {
      path += part;
      if (!node.children.has(part)) node.children.set(part, { children: new Map(), path });
      node = node.children.get(part);
    }
    node.tensor = tensor;
  }
  return root;
}

// Make an element for each child of a tree's node. `startsOpen(node, parent)` says which are expanded at first.
function renderChildren(parent, startsOpen) {
  return [...parent.children].map(([part, node]) => {
    const title = renderTitle(part, node);
    if (!node.children.size) return html("div", { class: "leaf" }, title);
    const details = html("details", {}, html("summary", {}, title));
    // A node's children are made when it opens, so that a large model costs only what is looked at.
    const expand = () => {
      const hasOnlySummary = details.children.length === 1;
      if (hasOnlySummary) populate(details, {}, renderChildren(node, startsOpen));
    };
    details.ontoggle = expand;
    details.open = startsOpen(node, parent);
    if (details.open) expand();
    return details;
  });
}

// Make a tree node's label: a button that lists the module's steps, and the type of its tensor if it has one.
function renderTitle(part, node) {
  const name = part.replace(/^[./]/, "") || part;
  const button = html("button", { class: divergingNames.has(node.path) && "bad" }, name);
  button.onclick = () => showSteps((step) => step.sources.some(([, module]) => belongsTo(module, node.path)));
  let note = "";
  if (node.tensor) note = node.tensor.stored ? ` ${node.tensor.type}` : ` ${node.tensor.type} fused`;
  return [button, html("span", { class: "soft" }, note)];
}

// Spell a module's path with dots, and end it with one, so that a prefix matches only whole parts.
function dottedPath(path) {
  return `${path.replaceAll("/", ".").replace(/^\./, "")}.`;
}

// Tell whether an operator in `module` belongs to the tree's node at `path`.
function belongsTo(module, path) {
  const operatorPath = dottedPath(module);
  const nodePath = dottedPath(path.replace(/(@\d+)?([:#]\d+)?$/, ""));
  if (operatorPath.startsWith(nodePath)) return true;
  // ONNX's tensors have paths that start with "/", and that go on past their module's.
  return path.startsWith("/") && module !== "" && nodePath.startsWith(operatorPath);
}

// Steps

// List a step's distinct operators, with a count after each that repeats.
function listOperators(step) {
  const operators = step.sources.map(([operator]) => operator);
  const labels = [...new Set(operators)].map((operator) => {
    const count = operators.filter((other) => other === operator).length;
    return count > 1 ? `${operator} ×${count}` : operator;
  });
  return labels.join(", ");
}

// Make a step's row of the table, and the text that a search looks through.
function makeStepEntry(step) {
  const module = step.module || "(model)";
  const row = html("tr", { tabindex: 0 },
    html("td", { class: "right soft" }, `${step.number}`),
    html("td", { class: step.reason ? "bad" : false }, module, html("div", {}, listOperators(step))),
    html("td", {}, step.kernel, html("div", {}, step.result)));
  row.onclick = () => showKernel(step, row);
  row.onfocus = row.onclick;
  const text = [step.kernel, step.result, ...step.sources.flat()].join(" ").toLowerCase();
  return { step, row, text };
}

const stepEntries = report.steps.map(makeStepEntry);

// List only the steps for which `isWanted(step, text)` holds, and select the first.
function showSteps(isWanted) {
  const shown = stepEntries.filter(({ step, text }) => isWanted(step, text));
  setChildren(byId("steps").tBodies[0], shown.map(({ row }) => row));
  byId("count").textContent = `${shown.length} of ${stepEntries.length}`;
  if (shown.length) {
    showKernel(shown[0].step, shown[0].row);
  } else {
    byId("symbol").replaceChildren();
    byId("kernel").replaceChildren();
  }
}

// Select a step's row, and show its operators, its kernel's listing and those of the helpers that it calls.
function showKernel(step, row) {
  document.querySelector(".chosen")?.classList.remove("chosen");
  row.classList.add("chosen");
  byId("symbol").textContent = step.kernel;
  const listing = report.assembly[step.kernel] ?? "";
  const placeholder = step.kernel === "branch" ? "" : "Another release made this code, so it has no listing.";
  const isCalled = (symbol) => symbol !== step.kernel && new RegExp(`\\b_?${symbol}\\b`).test(listing);
  const helpers = Object.keys(report.assembly).filter(isCalled);
  byId("kernel").replaceChildren(
    ...step.sources.map(renderSource),
    html("pre", {}, step.reason || listing || placeholder),
    ...helpers.map(renderHelper));
}

function renderSource([operator, module, location]) {
  const shortLocation = html("span", { class: "soft", title: location }, location.split("/").pop());
  return html("p", {}, html("b", {}, operator), ` ${module} `, shortLocation);
}

function renderHelper(symbol) {
  return html("details", {}, html("summary", {}, `calls ${symbol}`), html("pre", {}, report.assembly[symbol]));
}

// Search

// Show only the modules and the steps that have every word of the search box.
function applySearch() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const matches = (text) => words.every((word) => text.includes(word));
  const tensors = report.tensors.filter((tensor) => matches(tensor.name.toLowerCase()));
  const firstDivergence = report.comparison?.first ?? "";
  const startsOpen = (node, parent) => {
    const isOnlyChild = parent.children.size === 1;
    const isTopLevel = !parent.path;
    const holdsDivergence = `${firstDivergence}.`.startsWith(`${node.path}.`);
    return tensors.length <= MAX_EXPANDED_TENSORS || isOnlyChild || isTopLevel || holdsDivergence;
  };
  setChildren(byId("tree"), renderChildren(buildTree(tensors), startsOpen));
  showSteps((_, text) => matches(text));
}

function searchFor(text) {
  byId("search").value = text;
  applySearch();
}

// Plots

function emptyPlot(width, height, name) {
  return svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": name });
}

function label(text, x, y, anchor = "start") {
  return svg("text", { x, y, "text-anchor": anchor, "font-size": 11, fill: DARK_GREY }, text);
}

function gridLine(x1, y1, x2, y2) {
  return svg("line", { x1, y1, x2, y2, stroke: LIGHT_GREY });
}

// Make a logarithmic scale that maps `low..high` to the coordinates `from..to`, and clamps what lies outside.
function logScale(low, high, from, to) {
  return (value) => {
    const clamped = Math.min(Math.max(value, low), high);
    return from + ((to - from) * Math.log(clamped / low)) / Math.log(high / low);
  };
}

// Read an error from a comparison's JSON, which has strings in place of NaN and infinity.
function errorValue(value) {
  return typeof value === "number" ? value : Infinity;
}

// Plot each layer's own error as a dot, with lines for the total error and the tolerance.
function plotErrors({ layers, summary, first }) {
  const width = 1500;
  const height = 170;
  const left = 46;
  const x = (n) => left + ((n + 0.5) * (width - left - 8)) / layers.length;
  const y = logScale(1e-9, 10, height - 22, 8);
  const plot = emptyPlot(width, height, "Error by layer");
  for (const tick of [1e-8, 1e-6, 1e-4, 1e-2, 1]) {
    plot.append(gridLine(left, y(tick), width, y(tick)), label(tick.toExponential(), left - 6, y(tick) + 4, "end"));
  }
  const curve = (key, stroke, dashes) => {
    const points = layers.map((layer, n) => `${x(n)},${y(errorValue(layer[key]))}`).join(" ");
    return svg("polyline", { points, fill: "none", stroke, "stroke-dasharray": dashes });
  };
  plot.append(curve("error", GREY, "none"), curve("tolerance", RED, "4 4"));
  layers.forEach((layer, n) => {
    const own = errorValue(layer.own_error ?? layer.error);
    const total = errorValue(layer.error);
    const dot = {
      cx: x(n),
      cy: y(own),
      r: layer.name === first ? 5 : 2.5,
      fill: layer.diverges ? RED : BLUE,
      onclick: () => searchFor(layer.name),
    };
    const tooltip = `${layer.name}: own error ${own.toExponential(1)}, in all ${total.toExponential(1)}`;
    plot.append(svg("circle", dot, svg("title", {}, tooltip)));
  });
  const caption = "Layers in order. Dots: own error. Grey line: with what was inherited. Dashes: the tolerance.";
  plot.append(label(caption, left, height - 4));
  byId("errors").append(plot);
  byId("verdict").textContent = summary;
  byId("comparison").hidden = false;
}

// Choose an event's colour: grey for waiting, red for a fallback, and else a hue by its name's place in `names`.
function eventColour({ kind, name }, names) {
  if (kind === "barrier") return LIGHT_GREY;
  if (kind === "fallback") return RED;
  const hue = 90 + ((names.indexOf(name) * 67) % 220);
  return `hsl(${hue} 45% 55%)`;
}

// Plot each event as a bar, on a track for each thread or stream. Times are in nanoseconds.
function plotTimeline(timeline) {
  const events = timeline.map(([track, kind, name, module, start, end]) => ({ track, kind, name, module, start, end }));
  const tracks = [...new Set(events.map((event) => event.track))];
  const names = [...new Set(events.map((event) => event.name))];
  const start = Math.min(...events.map((event) => event.start));
  const duration = Math.max(...events.map((event) => event.end)) - start;
  const width = 1500;
  const left = 140;
  const trackHeight = 26;
  const bottom = tracks.length * trackHeight;
  const intervals = 8;
  const x = (time) => left + ((time - start) * (width - left - 30)) / (duration || 1);
  const plot = emptyPlot(width, bottom + 20, "Timeline");
  tracks.forEach((track, n) => plot.append(label(track, left - 8, n * trackHeight + 16, "end")));
  for (let n = 0; n <= intervals; n++) {
    const elapsed = (duration * n) / intervals;
    plot.append(label(`${(elapsed / 1e6).toPrecision(3)} ms`, x(start + elapsed), bottom + 14, "middle"));
  }
  for (const event of events) {
    const bar = {
      x: x(event.start),
      y: tracks.indexOf(event.track) * trackHeight,
      width: Math.max(x(event.end) - x(event.start), 0.3),
      height: trackHeight - 4,
      fill: eventColour(event, names),
      onclick: () => searchFor(event.name),
    };
    const microseconds = (event.end - event.start) / 1e3;
    plot.append(svg("rect", bar, svg("title", {}, `${event.name} ${event.module}: ${microseconds.toFixed(1)} µs`)));
  }
  byId("timeline").append(plot);
}

// Plot each kernel's FLOP/s against its arithmetic intensity, under a roof for each measured bandwidth.
function plotRoofline(rows, { peaks, bandwidths }) {
  const peak = Math.max(...Object.values(peaks));
  const width = 1200;
  const height = 320;
  const left = 60;
  const right = width - 20;
  const top = 10;
  const bottom = 284;
  const minIntensity = 1 / 16;
  const maxIntensity = 1024;
  const x = logScale(minIntensity, maxIntensity, left, right);
  const y = logScale(peak / 1000, peak * 2, bottom, top);
  const plot = emptyPlot(width, height, "Roofline");
  for (let tick = minIntensity; tick <= maxIntensity; tick *= 4) {
    plot.append(gridLine(x(tick), top, x(tick), bottom), label(`${tick}`, x(tick), bottom + 14, "middle"));
  }
  for (const fraction of [1, 0.1, 0.01]) {
    const tick = fraction * peak;
    const gigaflops = (tick / 1e9).toPrecision(3);
    plot.append(gridLine(left, y(tick), right, y(tick)), label(gigaflops, left - 6, y(tick) + 4, "end"));
  }
  for (const [, bandwidth] of bandwidths) {
    const leftEnd = `${x(minIntensity)},${y(bandwidth * minIntensity)}`;
    const ridge = `${x(peak / bandwidth)},${y(peak)}`;
    const rightEnd = `${x(maxIntensity)},${y(peak)}`;
    plot.append(svg("polyline", { points: `${leftEnd} ${ridge} ${rightEnd}`, fill: "none", stroke: INK }));
  }
  for (const row of rows.filter((row) => row.flops && row.bytes && row.seconds)) {
    const rate = row.flops / row.seconds;
    const circle = {
      cx: x(row.flops / row.bytes),
      cy: y(rate),
      r: 2 + 22 * Math.sqrt(row.share),
      fill: BLUE,
      opacity: 0.55,
      onclick: () => searchFor(row.name),
    };
    const tooltip = `${row.name} ${row.where}: ${(rate / 1e9).toFixed(1)} GFLOP/s`;
    plot.append(svg("circle", circle, svg("title", {}, tooltip)));
  }
  const caption = "GFLOP/s by operations for each byte. The slopes are the own cache, the shared cache and memory.";
  plot.append(label(caption, width / 2, height - 4, "middle"));
  byId("roofline").append(plot);
}

// Fill in and reveal the profile's section: the timeline, the roofline and the table of times.
function showProfile({ timeline, rows, table, roofline }) {
  if (timeline.length) plotTimeline(timeline);
  if (roofline) plotRoofline(rows, roofline);
  // A heading that starts with ">" is of a column that is aligned to the right.
  const alignments = table.headings.map((heading) => heading.startsWith(">") && "right");
  const tableRow = (tag, cells) => html("tr", {}, cells.map((cell, n) => html(tag, { class: alignments[n] }, cell)));
  const headings = table.headings.map((heading) => heading.replace(">", ""));
  setChildren(byId("times"), [tableRow("th", headings), table.rows.map((cells) => tableRow("td", cells))]);
  byId("total").textContent = table.title;
  byId("advice").textContent = table.notes.join("\n");
  byId("profile").hidden = false;
}

document.title = `${report.model} - Tensorglass`;
byId("model").textContent = report.model;
byId("summary").textContent = report.summary.join(" · ");
const stepHeadings = ["", "Module and fused operators", "Kernel and result"].map((text) => html("th", {}, text));
byId("steps").append(html("thead", {}, html("tr", {}, stepHeadings)), html("tbody"));
byId("search").oninput = applySearch;
applySearch();
if (report.comparison) plotErrors(report.comparison);
if (report.profile) showProfile(report.profile);
