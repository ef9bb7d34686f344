// DOM helpers. All content reaches the page through these, as elements and text nodes, never as markup.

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
  // On a narrow screen there is no row of headings, and the style sheet puts each before its cell.
  const cell = (content, index) => {
    const element = el("td", el("div.cell", content));
    element.dataset.heading = headings[index];
    return element;
  };
  const head = el(
    "thead",
    el(
      "tr",
      headings.map((heading) => el("th", heading)),
    ),
  );
  return el(
    "table",
    head,
    el(
      "tbody",
      rows.map((cells) => el("tr", cells.map(cell))),
    ),
  );
}

export const $ = (id) => document.getElementById(id);

export function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return fill(element, children);
}

// Set an element's properties, such as `title` or `onclick`, and return it.
export const set = Object.assign;

export const option = (value, label = value) => set(el("option", label), { value });

function hasSelection(element) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(element);
}

// Like `fill`, for what is redrawn as the run goes on: it changes nothing that is equal, or has selected text in it.
// An element that is left out of date for that reason is marked, and the style sheet says so.
export function update(element, ...children) {
  const fresh = fill(element.cloneNode(), children);
  const differs = !fresh.isEqualNode(element);
  const held = differs && hasSelection(element);
  if (differs && !held) element.replaceChildren(...fresh.childNodes);
  element.classList.toggle("held", held);
  return element;
}

// Make a parent's children those of `keys`, in order. A child that stays is not moved unless the order has changed, so
// it keeps its focus, its selection and its scroll position. `make` builds the child of a new key from its index.
export function reconcile(parent, keys, make) {
  const wanted = new Set(keys);
  const kept = new Map();
  for (const child of [...parent.children]) {
    if (wanted.has(child.key)) kept.set(child.key, child);
    else child.remove();
  }
  keys.forEach((key, index) => {
    const child = kept.get(key) ?? set(make(index), { key });
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
  });
}
