// What the plots share: drawing at the width of the screen, axes, and marks that open steps.
// Of the plots' 11 px text, in a fixed-width font. The digits of other fonts are no wider.
const CHARACTER_WIDTH = 7;
// A narrower plot would be all margins.
const MIN_PLOT_WIDTH = 240;
const KEYBOARD_HINT = "The arrow keys move, Enter opens the steps, and Escape comes back.";

// Draw a plot in `container`, and again whenever that gets another width.
// `draw(width)` gives the plot's `height` and its `shapes`.
function mountPlot(container, name, draw) {
  const frame = html("div", { class: "plot" });
  const readout = html("p", { class: "readout soft" });
  container.append(frame, readout);
  const marks = () => [...frame.querySelectorAll(".mark")];
  let drawnWidth = null;

  const redraw = () => {
    const width = Math.max(frame.clientWidth, MIN_PLOT_WIDTH);
    if (width === drawnWidth) return;
    drawnWidth = width;
    const focused = marks().indexOf(document.activeElement);
    const { height, shapes } = draw(width);
    frame.replaceChildren(svg("svg", { width, height, role: "group", "aria-label": name }, shapes));
    setTabStop(frame, marks()[0]);
    marks()[focused]?.focus();
  };

  // A tooltip shows only under a mouse, so the line below the plot says the same for the keyboard.
  frame.addEventListener("keyup", ({ target }) => {
    readout.textContent = `${target.textContent}. ${KEYBOARD_HINT}`;
  });
  rove(frame, marks);
  redraw();
  // Drawing in the observer itself would change the height that it is reporting on, which browsers log as an error.
  new ResizeObserver(() => requestAnimationFrame(redraw)).observe(frame);
  window.addEventListener("resize", redraw);
}

// Make a shape that has a tooltip and opens its `steps`, which are listed under `name`.
function mark(tag, attributes, { steps, name, tooltip, afterwards }) {
  const shape = svg(tag, { ...attributes, role: "button" }, svg("title", {}, tooltip));
  shape.classList.add("mark");
  return linkToSteps(shape, steps, name, afterwards);
}

function label(text, x, y, anchor = "start") {
  return svg("text", { x, y, "text-anchor": anchor }, text);
}

function gridLine(x1, y1, x2, y2) {
  return svg("line", { x1, y1, x2, y2 });
}

// Cut a text to fit a width, keeping its end, which is what tells names apart.
function fitted(text, width) {
  const room = Math.floor(width / CHARACTER_WIDTH);
  return text.length <= room ? text : `…${text.slice(text.length - room + 1)}`;
}

// Make a logarithmic scale that maps `low..high` to the coordinates `from..to`, and clamps what lies outside.
function logScale(low, high, from, to) {
  return (value) => {
    const clamped = Math.min(Math.max(value, low), high);
    return from + ((to - from) * Math.log(clamped / low)) / Math.log(high / low);
  };
}

// List round numbers from 0 to at most `end`, with at most `count` intervals between them, each at least 1.
function roundTicks(end, count) {
  const least = Math.max(end / Math.max(count, 1), 1);
  const decade = 10 ** Math.floor(Math.log10(least));
  const interval = decade * [1, 2, 5, 10].find((factor) => decade * factor >= least);
  return Array.from({ length: Math.floor(end / interval) + 1 }, (_, n) => n * interval);
}
