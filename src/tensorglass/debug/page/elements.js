// The report's data, and helpers that build elements from it.
"use strict";
const report = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);

// Give an element its attributes and children. An attribute that is `false` is left out.
// Strings become text nodes, so no name is ever read as markup.
function populate(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false) element.setAttribute(name, value);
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

function formatNumber(number) {
  return number.toLocaleString("en");
}

function counted(number, noun) {
  return `${formatNumber(number)} ${noun}${number === 1 ? "" : "s"}`;
}

// Fill an element with a paragraph for each warning, and then for each note.
function showNotes(element, { warnings = [], notes = [] }) {
  const highlighted = warnings.map((text) => html("p", { class: "warning" }, text));
  setChildren(element, [highlighted, notes.map((text) => html("p", {}, text))]);
  element.hidden = !element.children.length;
}

// Fill a table, and give its rows. A heading that starts with ">" is of a column that is aligned to the right.
function fillTable(table, headings, cells) {
  const alignments = headings.map((heading) => heading.startsWith(">") && "right");
  const makeRow = (tag, texts) => html("tr", {}, texts.map((text, n) => html(tag, { class: alignments[n] }, text)));
  const head = makeRow("th", headings.map((heading) => heading.replace(">", "")));
  const rows = cells.map((texts) => makeRow("td", texts));
  setChildren(table, [html("thead", {}, head), html("tbody", {}, rows)]);
  return rows;
}

// Make a list of elements one stop for the Tab key, within which the arrow keys move the focus (a roving tabindex).
// `container` holds them, and `items()` lists them as they are at the moment.
function rove(container, items) {
  container.addEventListener("focusin", ({ target }) => {
    if (items().includes(target)) setTabStop(container, target);
  });
  container.addEventListener("keydown", (event) => {
    const all = items();
    const at = all.indexOf(event.target);
    const destinations = {
      ArrowLeft: at - 1,
      ArrowUp: at - 1,
      ArrowRight: at + 1,
      ArrowDown: at + 1,
      PageUp: at - 10,
      PageDown: at + 10,
      Home: 0,
      End: all.length - 1,
    };
    const hasModifier = event.altKey || event.ctrlKey || event.metaKey;
    if (at < 0 || hasModifier || !(event.key in destinations)) return;
    event.preventDefault();
    all[Math.min(Math.max(destinations[event.key], 0), all.length - 1)].focus();
  });
}

// Make `item` the one element in `container` at which the Tab key stops.
function setTabStop(container, item) {
  container.querySelector('[tabindex="0"]')?.setAttribute("tabindex", -1);
  item?.setAttribute("tabindex", 0);
}

// Scroll a pane until an element in it is visible, and leave the page where it is.
function revealInPane(element) {
  const pane = element.closest(".scroll");
  const inner = element.getBoundingClientRect();
  const outer = pane.getBoundingClientRect();
  const headingHeight = pane.querySelector("thead")?.offsetHeight ?? 0;
  const isVisible = inner.top >= outer.top + headingHeight && inner.bottom <= outer.bottom;
  if (!isVisible) pane.scrollTop += inner.top - outer.top - pane.clientHeight / 3;
}
