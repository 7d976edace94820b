// The memory plan's section: the arena's buffers over the steps, and the table of those that are live at the peak.

function formatBytes(size) {
  const power = Math.min(Math.floor(Math.log2(Math.max(size, 1)) / 10), 3);
  return power ? `${(size / 1024 ** power).toFixed(1)} ${"KMG"[power - 1]}iB` : `${Math.round(size)} B`;
}

function formatLifetime({ first, end }) {
  return `${first}-${end - 1}`;
}

// Write as much of a buffer's name as fits along the longer side of its box. Gives no shape if too little does.
function boxLabel(name, { x, y, width, height }) {
  const length = Math.max(width, height) - CHARACTER_WIDTH;
  if (Math.min(width, height) < 12 || length < 4 * CHARACTER_WIDTH) return [];
  const fitsAcross = height >= 12 && name.length * CHARACTER_WIDTH < width - CHARACTER_WIDTH;
  const angle = height > width && !fitsAcross ? -90 : 0;
  const transform = `translate(${x + width / 2} ${y + height / 2}) rotate(${angle})`;
  return [svg("text", { class: "name", dy: 4, "text-anchor": "middle", transform }, fitted(name, length))];
}

// Plot each buffer as a box, with steps along the x axis and offsets along the y axis.
function drawMemory({ buffers, size, step_count: stepCount, peak_step: peakStep }, width) {
  const height = Math.min(Math.max(width * 0.4, 300), 460);
  const left = 68;
  const right = width - 12;
  const top = 8;
  const bottom = height - 38;
  const x = (step) => left + (step * (right - left)) / stepCount;
  const y = (offset) => bottom - (offset * (bottom - top)) / size;

  const area = svg("rect", { class: "area", x: left, y: top, width: right - left, height: bottom - top });
  const shapes = [area, label("Step", (left + right) / 2, height - 4, "middle")];
  for (const offset of [0, 0.25, 0.5, 0.75, 1].map((fraction) => fraction * size)) {
    shapes.push(gridLine(left, y(offset), right, y(offset)));
    shapes.push(label(formatBytes(offset), left - 6, y(offset) + 4, "end"));
  }
  for (const step of roundTicks(stepCount - 1, (right - left) / 44)) {
    shapes.push(label(`${step}`, x(step + 0.5), bottom + 14, "middle"));
  }
  for (const buffer of buffers) {
    const { name, first, end, offset, steps } = buffer;
    const boxTop = y(offset + buffer.size);
    const box = { x: x(first), y: boxTop, width: x(end) - x(first), height: y(offset) - boxTop };
    const isAtPeak = first <= peakStep && peakStep < end;
    const place = `${counted(buffer.size, "byte")} at ${formatNumber(offset)}`;
    const tooltip = `${name}: ${place}, steps ${formatLifetime(buffer)}`;
    shapes.push(mark("rect", { ...box, class: isAtPeak ? "buffer at-peak" : "buffer" }, { steps, name, tooltip }));
    shapes.push(...boxLabel(name, box));
  }
  return { height, shapes };
}

// Fill in the section. An empty arena has no plot and no table.
function showMemory(memory) {
  const { buffers, peak } = memory;
  showNotes(byId("memory-notes"), memory);
  if (!buffers.length) {
    byId("arena").textContent = "A call needs no arena.";
    byId("peak-bytes").parentElement.hidden = true;
    return;
  }
  byId("arena").textContent = `${counted(memory.size, "byte")} in ${counted(buffers.length, "buffer")}`;
  byId("peak-bytes").textContent = `${counted(memory.live_bytes, "byte")} at step ${memory.peak_step}, orange above`;
  mountPlot(byId("buffers"), "Memory plan", (width) => drawMemory(memory, width));
  const cells = peak.map((x) => [x.name, formatNumber(x.size), formatNumber(x.offset), formatLifetime(x)]);
  fillLinkedTable(byId("peak"), ["buffer", ">bytes", ">offset", ">steps"], cells, peak);
}
