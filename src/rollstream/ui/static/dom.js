// DOM and formatting helpers. All content reaches the page through these, as elements and text nodes, never as markup.

const CONTROL = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

// Escape the characters that would be invisible, or would reorder the text around them.
function visible(text) {
  return String(text).replace(CONTROL, (character) => {
    const hex = character.charCodeAt(0).toString(16);
    return hex.length > 2 ? `\\u${hex}` : `\\x${hex.padStart(2, "0")}`;
  });
}

// Replace an element's children, skipping null, undefined, false and "", and return the element.
export function fill(element, ...children) {
  const nodes = document.createDocumentFragment();
  for (const child of children.flat(Infinity)) {
    if (child !== null && child !== undefined && child !== false && child !== "") {
      nodes.append(child instanceof Node ? child : visible(child));
    }
  }
  element.replaceChildren(nodes);
  return element;
}

// Create an element. `spec` is its tag and classes, such as "span.pill.dead".
export function el(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  return fill(element, children);
}

export function table(headings, rows) {
  const row = (cells, tag) => el("tr", cells.map((cell) => el(tag, cell)));
  return el("table", el("thead", row(headings, "th")), el("tbody", rows.map((cells) => row(cells, "td"))));
}

export const $ = (id) => document.getElementById(id);

export async function get(path) {
  const response = await fetch(path).catch(() => Promise.reject(new Error("the dashboard's server does not answer")));
  const body = await response.json();
  if (!response.ok) throw new Error(body.error);
  return body;
}

export function number(value) {
  if (value === null || value === undefined) return "–";
  const digits = Math.abs(value) >= 100 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 };
  return (value || 0).toLocaleString("en-US", digits);
}

export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export function duration(seconds) {
  if (seconds === null) return "–";
  if (seconds < 120) return `${seconds < 10 ? +seconds.toFixed(1) : Math.round(seconds)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}
