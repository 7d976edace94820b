"use strict";
const facts = JSON.parse(document.getElementById("data").textContent);
const $ = (id) => document.getElementById(id);
const [BLUE, GREY, RED, LINE] = ["#2f6fb0", "#9aa5b1", "#c2410c", "#d9dee3"];
const diverging = new Set((facts.comparison?.layers ?? []).filter((x) => x.diverges).map((x) => x.name));

// Strings become text nodes, so no name is ever read as markup.
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false) node.setAttribute(name, value);
  }
  for (const child of children.flat()) node.append(child);
  return node;
}
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const label = (text, x, y, anchor = "start", colour = "#616e7c") =>
  svg("text", { x, y, "text-anchor": anchor, "font-size": 11, fill: colour }, text);
const rule = (x1, y1, x2, y2, stroke = LINE) => svg("line", { x1, y1, x2, y2, stroke });
const logScale = (low, high, from, to) => (x) =>
  from + ((to - from) * Math.log(Math.min(Math.max(x, low), high) / low)) / Math.log(high / low);

function search(text) {
  $("search").value = text;
  filter();
}

// Modules

function buildTree(tensors) {
  const root = { children: new Map() };
  for (const tensor of tensors) {
    let node = root;
    const parts = tensor.name.split(/(?<=.)(?=[./])/);
    parts.forEach((part, n) => {
      if (!node.children.has(part)) node.children.set(part, { children: new Map(), path: parts.slice(0, n + 1).join("") });
      node = node.children.get(part);
    });
    node.tensor = tensor;
  }
  return root;
}

// A branch's children are made when it opens, so that a large model costs only what is looked at.
function branches(parent, opened) {
  return [...parent.children].map(([part, node]) => {
    const name = html("button", { class: diverging.has(node.path) && "bad" }, part.replace(/^[./]/, "") || part);
    name.onclick = () => showSteps((step) => step.sources.some(([, module]) => within(module, node.path)));
    const note = node.tensor ? ` ${node.tensor.type}${node.tensor.stored ? "" : " fused"}` : "";
    const title = [name, html("span", { class: "soft" }, note)];
    if (!node.children.size) return html("div", { class: "leaf" }, title);
    const details = html("details", {}, html("summary", {}, title));
    const expand = () => details.children.length === 1 && fill(details, {}, branches(node, opened));
    details.ontoggle = expand;
    if ((details.open = opened(node, parent))) expand();
    return details;
  });
}

function within(module, path) {
  const [inner, outer] = [module, path.replace(/(@\d+)?([:#]\d+)?$/, "")].map((x) => `${x.replaceAll("/", ".").replace(/^\./, "")}.`);
  return inner.startsWith(outer) || (path.startsWith("/") && outer.startsWith(inner) && module !== "");
}

// Steps

const count = (names) => [...new Set(names)].map((x) => [x, names.filter((y) => y === x).length]);
const rows = facts.steps.map((step) => {
  const fused = count(step.sources.map(([operator]) => operator)).map(([x, n]) => (n > 1 ? `${x} ×${n}` : x));
  const row = html("tr", { tabindex: 0 },
    html("td", { class: "right soft" }, `${step.number}`),
    html("td", { class: step.reason ? "bad" : false }, step.module || "(model)", html("div", {}, fused.join(", "))),
    html("td", {}, step.kernel, html("div", {}, step.result)));
  row.onclick = row.onfocus = () => showKernel(step, row);
  return { step, row, text: [step.kernel, step.result, ...step.sources.flat()].join(" ").toLowerCase() };
});

function showSteps(wanted) {
  const shown = rows.filter(({ step, text }) => wanted(step, text));
  $("steps").tBodies[0].replaceChildren();
  fill($("steps").tBodies[0], {}, shown.map(({ row }) => row));
  $("count").textContent = `${shown.length} of ${rows.length}`;
  if (shown.length) showKernel(shown[0].step, shown[0].row);
  else [$("symbol"), $("kernel")].forEach((x) => x.replaceChildren());
}

function showKernel(step, row) {
  document.querySelector(".chosen")?.classList.remove("chosen");
  row.classList.add("chosen");
  $("symbol").textContent = step.kernel;
  const code = facts.assembly[step.kernel];
  const helpers = Object.keys(facts.assembly).filter((x) => x !== step.kernel && new RegExp(`\\b_?${x}\\b`).test(code ?? ""));
  const sources = step.sources.map(([operator, module, place]) =>
    html("p", {}, html("b", {}, operator), ` ${module} `, html("span", { class: "soft", title: place }, place.split("/").pop())));
  $("kernel").replaceChildren(...sources,
    html("pre", {}, step.reason || code || (step.kernel === "branch" ? "" : "Another release made this code, so it has no listing.")),
    ...helpers.map((x) => html("details", {}, html("summary", {}, `calls ${x}`), html("pre", {}, facts.assembly[x]))));
}

function filter() {
  const words = $("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const matches = (text) => words.every((word) => text.includes(word));
  const tensors = facts.tensors.filter((x) => matches(x.name.toLowerCase()));
  const first = facts.comparison?.first ?? "";
  const opened = (node, parent) =>
    tensors.length <= 80 || parent.children.size === 1 || !parent.path || `${first}.`.startsWith(`${node.path}.`);
  $("tree").replaceChildren();
  fill($("tree"), {}, branches(buildTree(tensors), opened));
  showSteps((_, text) => matches(text));
}

// Plots

function plotErrors({ layers, summary, first }) {
  const [width, height, left] = [1500, 170, 46];
  const x = (n) => left + ((n + 0.5) * (width - left - 8)) / layers.length;
  const y = logScale(1e-9, 10, height - 22, 8);
  const number = (value) => (typeof value === "number" ? value : Infinity);
  const plot = svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "Error by layer" });
  for (const tick of [1e-8, 1e-6, 1e-4, 1e-2, 1]) {
    plot.append(rule(left, y(tick), width, y(tick)), label(tick.toExponential(), left - 6, y(tick) + 4, "end"));
  }
  const line = (key, stroke, dashes) => svg("polyline", {
    points: layers.map((layer, n) => `${x(n)},${y(number(layer[key]))}`).join(" "),
    fill: "none", stroke, "stroke-dasharray": dashes,
  });
  plot.append(line("error", GREY, "none"), line("tolerance", RED, "4 4"));
  layers.forEach((layer, n) => {
    const own = number(layer.own_error ?? layer.error);
    plot.append(svg("circle",
      { cx: x(n), cy: y(own), r: layer.name === first ? 5 : 2.5, fill: layer.diverges ? RED : BLUE, onclick: () => search(layer.name) },
      svg("title", {}, `${layer.name}: own error ${own.toExponential(1)}, in all ${number(layer.error).toExponential(1)}`)));
  });
  plot.append(label("Layers in order. Dots: own error. Grey line: with what was inherited. Dashes: the tolerance.", left, height - 4));
  $("errors").append(plot);
  $("verdict").textContent = summary;
  $("comparison").hidden = false;
}

function plotTimeline(events) {
  const lines = [...new Set(events.map(([line]) => line))];
  const [start, end] = [Math.min(...events.map((x) => x[4])), Math.max(...events.map((x) => x[5]))];
  const [width, left, band] = [1500, 140, 26];
  const x = (time) => left + ((time - start) * (width - left - 30)) / (end - start || 1);
  const plot = svg("svg", { viewBox: `0 0 ${width} ${lines.length * band + 20}`, role: "img", "aria-label": "Timeline" });
  const names = [...new Set(events.map((event) => event[2]))];
  lines.forEach((line, n) => plot.append(label(line, left - 8, n * band + 16, "end")));
  for (let n = 0; n <= 8; n++) {
    plot.append(label(`${(((end - start) * n) / 8e6).toPrecision(3)} ms`, x(start + ((end - start) * n) / 8), lines.length * band + 14, "middle"));
  }
  for (const [line, kind, name, module, from, to] of events) {
    const colour = kind === "barrier" ? LINE : kind === "fallback" ? RED : `hsl(${90 + ((names.indexOf(name) * 67) % 220)} 45% 55%)`;
    plot.append(svg("rect",
      { x: x(from), y: lines.indexOf(line) * band, width: Math.max(x(to) - x(from), 0.3), height: band - 4, fill: colour, onclick: () => search(name) },
      svg("title", {}, `${name} ${module}: ${((to - from) / 1e3).toFixed(1)} µs`)));
  }
  $("timeline").append(plot);
}

function plotRoofline(rows, { peaks, bandwidths }) {
  const flops = Math.max(...Object.values(peaks));
  const [width, height, left, bottom] = [1200, 320, 60, 284];
  const [x, y] = [logScale(1 / 16, 1024, left, width - 20), logScale(flops / 1000, flops * 2, bottom, 10)];
  const plot = svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "Roofline" });
  for (let tick = 1 / 16; tick <= 1024; tick *= 4) plot.append(rule(x(tick), 10, x(tick), bottom), label(`${tick}`, x(tick), bottom + 14, "middle"));
  for (const tick of [1, 0.1, 0.01].map((share) => share * flops)) {
    plot.append(rule(left, y(tick), width - 20, y(tick)), label((tick / 1e9).toPrecision(3), left - 6, y(tick) + 4, "end"));
  }
  for (const [, rate] of bandwidths) {
    const points = `${x(1 / 16)},${y(rate / 16)} ${x(flops / rate)},${y(flops)} ${x(1024)},${y(flops)}`;
    plot.append(svg("polyline", { points, fill: "none", stroke: "#1f2933" }));
  }
  for (const row of rows.filter((row) => row.flops && row.bytes && row.seconds)) {
    plot.append(svg("circle",
      { cx: x(row.flops / row.bytes), cy: y(row.flops / row.seconds), r: 2 + 22 * Math.sqrt(row.share), fill: BLUE, opacity: 0.55, onclick: () => search(row.name) },
      svg("title", {}, `${row.name} ${row.where}: ${(row.flops / row.seconds / 1e9).toFixed(1)} GFLOP/s`)));
  }
  plot.append(label("GFLOP/s by operations for each byte. The slopes are the own cache, the shared cache and memory.", width / 2, height - 4, "middle"));
  $("roofline").append(plot);
}

function showProfile({ timeline, rows, table, roofline }) {
  const line = (tag, cells) => html("tr", {}, cells.map((cell, n) =>
    html(tag, { class: table.headings[n].startsWith(">") && "right" }, tag === "th" ? cell.replace(">", "") : cell)));
  if (timeline.length) plotTimeline(timeline);
  if (roofline) plotRoofline(rows, roofline);
  fill($("times"), {}, [line("th", table.headings), table.rows.map((cells) => line("td", cells))]);
  $("total").textContent = table.title;
  $("advice").textContent = table.notes.join("\n");
  $("profile").hidden = false;
}

document.title = `${facts.model} - Tensorglass`;
$("model").textContent = facts.model;
$("summary").textContent = facts.summary.join(" · ");
$("steps").append(
  html("thead", {}, html("tr", {}, ["", "Module and fused operators", "Kernel and result"].map((x) => html("th", {}, x)))),
  html("tbody"));
$("search").oninput = filter;
filter();
if (facts.comparison) plotErrors(facts.comparison);
if (facts.profile) showProfile(facts.profile);
