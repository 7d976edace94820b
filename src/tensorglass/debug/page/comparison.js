// The comparison's section: its verdict, all that qualifies that, and the plot of each layer's error.

// Read an error. NaN and infinity come as strings, and both go at the top of the plot.
function errorValue(value) {
  return typeof value === "number" ? value : Infinity;
}

// Plot each layer's own error as a dot, with lines for the total error and the tolerance.
function drawErrors({ layers, first }, width, reveal) {
  const height = 170;
  const left = 40;
  const x = (n) => left + ((n + 0.5) * (width - left - 8)) / layers.length;
  const y = logScale(1e-9, 10, height - 24, 8);
  const shapes = [label("Layers, in the order in which the model finishes them", width / 2, height - 4, "middle")];
  for (const tick of [1e-8, 1e-6, 1e-4, 1e-2, 1]) {
    shapes.push(gridLine(left, y(tick), width, y(tick)), label(tick.toExponential(), left - 6, y(tick) + 4, "end"));
  }
  const points = (key) => layers.map((layer, n) => `${x(n)},${y(errorValue(layer[key]))}`);
  shapes.push(svg("polyline", { points: points("error").join(" ") }));
  // Integers have a tolerance of zero, which a logarithmic axis lacks.
  const tolerances = points("tolerance").filter((_, n) => layers[n].tolerance);
  shapes.push(svg("polyline", { points: tolerances.join(" "), class: "tolerance" }));

  // Dots are as large as they can be without hiding their neighbours.
  const radius = Math.min(Math.max((x(1) - x(0)) / 2.5, 2), 4.5);
  layers.forEach((layer, n) => {
    const own = errorValue(layer.own_error ?? layer.error);
    const total = errorValue(layer.error);
    const r = layer.name === first ? radius + 2.5 : radius;
    shapes.push(mark("circle", { cx: x(n), cy: y(own), r, class: layer.diverges && "diverges" }, {
      steps: tree.nodesByTensor.get(layer.name)?.tensor.steps ?? [],
      name: layer.name,
      tooltip: `${layer.name}: own error ${own.toExponential(1)}, in all ${total.toExponential(1)}`,
      afterwards: () => reveal(layer.name),
    }));
  });
  return { height, shapes };
}

// Fill in and show the section. `reveal(name)` shows a tensor in the tree.
function showComparison(comparison, reveal) {
  byId("comparison").hidden = false;
  showNotes(byId("comparison-notes"), comparison);
  byId("verdict").textContent = comparison.summary;
  mountPlot(byId("errors"), "Error by layer", (width) => drawErrors(comparison, width, reveal));
}
