// Making elements, and words for numbers. A string only ever becomes a text node.

export const NONE = "–";
export const byId = (id) => document.getElementById(id);

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null) element.setAttribute(name, value);
  }
  element.append(...children.flat().filter((child) => child != null));
  return element;
}

export const html = (tag, attributes, ...children) =>
  filled(document.createElement(tag), attributes, children);
export const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
export const span = (kind, text) => html("span", { class: kind }, text);
export const note = (text) => html("p", { class: "faint" }, text);

// A column is its heading, its cell and its class, or false if it is left out.
export function table(allColumns, rows, below = () => null) {
  const columns = allColumns.filter(Boolean);
  const cells = (row) => columns.map(([, of, kind]) => html("td", { class: kind }, span("cell", of(row))));
  const extra = (row) => below(row) && html("tr", {}, html("td", { colspan: columns.length }, below(row)));
  return html("table", {},
    html("thead", {}, html("tr", {}, columns.map(([name, , kind]) => html("th", { class: kind }, name)))),
    html("tbody", {}, rows.flatMap((row) => [html("tr", {}, cells(row)), extra(row)])));
}

// Leaves what has not changed, so that a selection or a tooltip stays.
export function show(id, ...children) {
  const place = byId(id);
  const next = filled(place.cloneNode(), {}, children);
  if (!next.isEqualNode(place)) place.replaceChildren(...next.childNodes);
}

export const ratio = (part, whole) => (whole ? part / whole : null);
export const count = (n) => (n == null ? NONE : n.toLocaleString("en-US"));
export const counted = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;
export const percent = (share) => (share == null ? NONE : `${+(100 * share).toFixed(1)}%`);
export const duration = (s) =>
  s == null ? NONE : s < 1 ? `${+(1000 * s).toPrecision(3)} ms` : `${+s.toPrecision(3)} s`;
export const podName = (name, rank) => (rank ? `${name} rank ${rank}` : name);

// A log's times need not be dates.
export function moment(t, withDate = false) {
  if (t < 1e9) return `${+t.toFixed(2)} s`;
  const date = new Date(1000 * t);
  return withDate ? date.toLocaleString([], { hourCycle: "h23" }) : date.toLocaleTimeString([], { hourCycle: "h23" });
}
