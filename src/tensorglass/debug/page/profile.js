// The profile's section: the timeline, the roofline and the table of times.

// Format nanoseconds in the largest unit that `scale` reaches.
function formatTime(nanoseconds, scale = nanoseconds) {
  const units = [[1e9, "s"], [1e6, "ms"], [1e3, "µs"]];
  const [size, unit] = units.find(([size]) => scale >= size) ?? [1, "ns"];
  return `${Number((nanoseconds / size).toPrecision(3))} ${unit}`;
}

// Plot each event as a bar, on a track for each thread or stream. Times are in nanoseconds.
function drawTimeline(events, width) {
  const tracks = [...new Set(events.map((event) => event.track))];
  const names = [...new Set(events.map((event) => event.name))];
  const start = Math.min(...events.map((event) => event.start));
  const duration = Math.max(...events.map((event) => event.end)) - start;
  const longestTrack = Math.max(...tracks.map((track) => track.length));
  const labelWidth = Math.min(longestTrack * CHARACTER_WIDTH, width / 4);
  const left = labelWidth + 8;
  const right = width - 24;
  const trackHeight = 26;
  const bottom = tracks.length * trackHeight + 2;
  const x = (time) => left + ((time - start) * (right - left)) / (duration || 1);

  const shapes = tracks.map((track, n) => label(fitted(track, labelWidth), labelWidth, n * trackHeight + 17, "end"));
  for (const tick of roundTicks(duration, (right - left) / 70)) {
    const at = x(start + tick);
    shapes.push(gridLine(at, 0, at, bottom + 2), label(formatTime(tick, duration), at, bottom + 14, "middle"));
  }
  for (const event of events) {
    // The style sheet colours waits and fallbacks. Each kernel gets a hue that is far from theirs.
    const hue = 90 + ((names.indexOf(event.name) * 67) % 220);
    const bar = {
      x: x(event.start),
      y: tracks.indexOf(event.track) * trackHeight + 2,
      width: Math.max(x(event.end) - x(event.start), 0.3),
      height: trackHeight - 4,
      fill: `hsl(${hue} 45% 55%)`,
      class: event.kind,
    };
    const name = `${event.name} ${event.module}`.trim();
    const tooltip = `${name}: ${formatTime(event.end - event.start)}`;
    shapes.push(mark("rect", bar, { steps: event.steps, name, tooltip }));
  }
  return { height: bottom + 20, shapes };
}

// Plot each kernel's FLOP/s against its arithmetic intensity, under a roof for each measured bandwidth.
function drawRoofline(rows, { peaks, bandwidths }, available) {
  const plotted = rows.filter((row) => row.flops && row.bytes && row.seconds);
  const peak = Math.max(...Object.values(peaks));
  const slowest = Math.min(peak / 500, ...plotted.map((row) => row.flops / row.seconds));
  const width = Math.min(available, 1200);
  const height = 320;
  const left = 56;
  const right = width - 20;
  const top = 22;
  const bottom = height - 38;
  const minIntensity = 1 / 16;
  const maxIntensity = 1024;
  const x = logScale(minIntensity, maxIntensity, left, right);
  const y = logScale(slowest / 2, peak * 2, bottom, top);

  const shapes = [label("GFLOP/s", 0, 12), label("FLOPs for each byte", (left + right) / 2, height - 4, "middle")];
  for (let tick = minIntensity; tick <= maxIntensity; tick *= 4) {
    const text = tick < 1 ? `1/${1 / tick}` : `${tick}`;
    shapes.push(gridLine(x(tick), top, x(tick), bottom), label(text, x(tick), bottom + 14, "middle"));
  }
  for (const tick of [1, 1e-1, 1e-2, 1e-3, 1e-4, 1e-5].map((fraction) => fraction * peak)) {
    if (tick < slowest) break;
    const gigaflops = `${Number((tick / 1e9).toPrecision(3))}`;
    shapes.push(gridLine(left, y(tick), right, y(tick)), label(gigaflops, left - 6, y(tick) + 4, "end"));
  }
  for (const [, bandwidth] of bandwidths) {
    const leftEnd = `${x(minIntensity)},${y(bandwidth * minIntensity)}`;
    const ridge = `${x(peak / bandwidth)},${y(peak)}`;
    const rightEnd = `${x(maxIntensity)},${y(peak)}`;
    shapes.push(svg("polyline", { points: `${leftEnd} ${ridge} ${rightEnd}`, class: "roof" }));
  }
  // The rows come slowest first, so a small circle is drawn over a large one.
  for (const row of plotted) {
    const rate = row.flops / row.seconds;
    const circle = { cx: x(row.flops / row.bytes), cy: y(rate), r: 3 + 21 * Math.sqrt(row.share) };
    const tooltip = `${row.name} ${row.where}: ${(rate / 1e9).toFixed(1)} GFLOP/s`;
    shapes.push(mark("circle", circle, { steps: row.steps, name: row.name, tooltip }));
  }
  return { height, shapes };
}

// Fill in and show the section. A plot that has no data is left out, with its heading.
function showProfile(profile) {
  const { timeline, rows, table, roofline } = profile;
  const [timelineHeading, rooflineHeading] = byId("profile").querySelectorAll("h2");
  byId("profile").hidden = false;
  showNotes(byId("profile-notes"), profile);
  timelineHeading.hidden = !timeline.length;
  rooflineHeading.hidden = !roofline;
  if (timeline.length) mountPlot(byId("timeline"), "Timeline", (width) => drawTimeline(timeline, width));
  if (roofline) mountPlot(byId("roofline"), "Roofline", (width) => drawRoofline(rows, roofline, width));
  fillLinkedTable(byId("times"), table.headings, table.rows, rows);
  byId("total").textContent = table.title;
  byId("advice").textContent = table.notes.join("\n");
}
