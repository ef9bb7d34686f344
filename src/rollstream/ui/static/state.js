// What the page shows. The user's choices are kept in the URL's fragment, so that any view can be linked to.

const listeners = [];

// The latest answer of /api/overview, or null before the first.
export const run = { overview: null };

function parse() {
  const fragment = location.hash.slice(1);
  // A fragment that is only a number is a link to a group, as release 0.1 wrote them.
  return /^\d+$/.test(fragment) ? { group: fragment } : Object.fromEntries(new URLSearchParams(fragment));
}

export let choices = parse();

function adopt(next) {
  const changed = [...new Set([...Object.keys(choices), ...Object.keys(next)])].filter(
    (name) => choices[name] !== next[name],
  );
  choices = next;
  for (const [names, listener] of listeners) if (changed.some((name) => names.includes(name))) listener();
}

function changed(changes) {
  const pairs = Object.entries({ ...choices, ...changes }).filter(
    ([, value]) => value !== null && value !== "" && value !== false,
  );
  return Object.fromEntries(pairs.map(([name, value]) => [name, String(value)]));
}

export const linkTo = (changes) => `#${new URLSearchParams(changed(changes))}`;

// Change some choices; null removes one. With `remember`, the browser's Back button undoes the change.
export function choose(changes, remember = false) {
  history[remember ? "pushState" : "replaceState"](null, "", linkTo(changes));
  adopt(changed(changes));
}

// Make a link change some choices. Its address follows the other choices, for opening it in a new tab.
export function asLink(anchor, changes) {
  anchor.href = linkTo(changes);
  anchor.onpointerdown = anchor.onfocus = () => (anchor.href = linkTo(changes));
  anchor.onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    choose(changes, true);
  };
  return anchor;
}

// Call `listener` whenever one of these choices changes.
export const onChoice = (names, listener) => listeners.push([names, listener]);

export const none = (names) => Object.fromEntries(names.map((name) => [name, null]));

window.addEventListener("hashchange", () => adopt(parse()));
