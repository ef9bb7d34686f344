// The rollout browser: a list of outcomes, and the chosen group's answers side by side.

import { $, counted, el, fill, get, number } from "./dom.js";

const DARKEST_LOGPROB = -5;
const HINT = "Point at a token for its id, logprob and version.";

let listed = { rows: [], older: null };
let paged = false;
let requests = 0;
let colourBy = "logprob";
// The URL's fragment is the chosen outcome's journal position, so that an outcome can be linked to.
const chosen = () => Number(location.hash.slice(1)) || null;

function showRows() {
  const rows = listed.rows.map((row) => {
    const outcome = row.outcome !== "delivered" && el(`span.pill.${row.outcome}`, row.outcome);
    const name = el("span.name", outcome, row.task, el("span.quiet", ` ${row.batch}`));
    const link = el("a.row", name, el("span.quiet", number(row.length)), el("span", number(row.reward)));
    link.href = `#${row.position}`;
    link.classList.toggle("chosen", row.position === chosen());
    return link;
  });
  const more = listed.older && el("button.more", "Look further back");
  more?.addEventListener("click", () => list(listed.older));
  fill($("rows"), rows, more, !rows.length && el("p.empty", "Nothing matches."));
}

async function list(before = "") {
  const request = ++requests;
  const query = new URLSearchParams({ before, outcome: $("outcome").value, text: $("text").value });
  try {
    const page = await get(`api/outcomes?${query}`);
    if (request !== requests) return;
    paged = Boolean(before);
    listed = { rows: [...(paged ? listed.rows : []), ...page.rows], older: page.older };
    if (!chosen() && listed.rows.length) location.replace(`#${listed.rows[0].position}`);
    showRows();
  } catch (error) {
    fill($("rows"), el("p.note", error.message));
  }
}

function tokens(experience, versions, readout) {
  const { ids, pieces, logprobs, mask } = experience;
  const spans = ids.map((id, index) => {
    const span = el(mask[index] ? "span" : "span.masked", pieces ? pieces[index] : `${id} `);
    span.dataset.index = index;
    if (mask[index] && colourBy === "version") {
      span.className = `version${versions.indexOf(experience.versions[index]) % 4}`;
    } else if (mask[index]) {
      span.style.setProperty("--surprise", Math.min(1, logprobs[index] / DARKEST_LOGPROB));
    }
    return span;
  });
  const text = el("div.tokens", spans);
  text.addEventListener("pointerover", ({ target }) => {
    const index = target.dataset.index;
    if (index === undefined) return;
    const logprob = logprobs[index];
    const sampled = `logprob ${number(logprob)} (p ${number(Math.exp(logprob))}) · version ${experience.versions[index]}`;
    const facts = [experience.versions[index] >= 0 && sampled, !mask[index] && "masked out"].filter(Boolean);
    fill(readout, [`id ${ids[index]}`, ...facts].join(" · "));
  });
  text.addEventListener("pointerleave", () => fill(readout, HINT));
  return text;
}

const versionsOf = (experiences) =>
  [...new Set(experiences.flatMap((one) => one.versions))].filter((version) => version >= 0).sort((a, b) => a - b);

function answer(experience, versions, readout) {
  const { sample, turn, reward, advantage, ids, mask, pieces, prompt } = experience;
  const masked = mask.filter((counts) => !counts).length;
  const facts = [
    counted(ids.length, "token") + (masked ? `, ${number(masked)} masked` : ""),
    experience.finish_reason !== "stop" && "cut short",
    `version ${versionsOf([experience]).join(", ")}`,
    ...Object.entries(experience.metrics).map(([name, value]) => `${name} ${number(value)}`),
  ];
  const advantageClass = advantage > 0 ? ".better" : advantage < 0 ? ".worse" : "";
  return el(
    "article.answer",
    el(
      "div.title",
      el("h3", `Sample ${sample}`, turn > 0 && `, part ${turn + 1}`),
      advantage !== null && el("span.quiet", `advantage ${advantage > 0 ? "+" : ""}${number(advantage)}`),
      el(`span.pill${advantageClass}`, `reward ${number(reward)}`),
    ),
    !pieces && experience.response && el("div.tokens", experience.response),
    tokens(experience, versions, readout),
    el("div.facts", facts.filter(Boolean).join(" · ")),
    prompt && el("details", el("summary", `Prompt, ${counted(experience.prompt_length, "token")}`), el("pre", prompt)),
  );
}

function key(group, versions, readout) {
  const select = el("select", el("option", "logprob"), el("option", "version"));
  select.value = colourBy;
  select.addEventListener("change", () => {
    colourBy = select.value;
    showGroup(group);
  });
  const scale =
    colourBy === "version"
      ? versions.map((version, index) => el(`span.swatch.version${index % 4}`, version))
      : el("span", "0 ", el("span.ramp"), ` ${DARKEST_LOGPROB}`);
  return el("div.key", el("label", "Colour by ", select), scale, el("span.swatch.masked", "masked out"), readout);
}

function showGroup(group) {
  const { experiences = [], messages = [] } = group;
  const versions = versionsOf(experiences);
  const readout = el("span.readout", HINT);
  const line = (role, content) => el("div.message", el("span.quiet", role), el("div", content));
  fill(
    $("group"),
    el(
      "div.title",
      el("h2", `Task ${group.task}`, el("span.quiet", ` of batch ${group.batch}`)),
      el(`span.pill.${group.outcome}`, group.outcome),
    ),
    group.reason && el("p.note", group.reason),
    group.traceback && el("pre", group.traceback),
    messages.map((message) => line(message.role, message.content)),
    group.reference && line("reference", group.reference),
    group.note && el("p.note", group.note),
    experiences.length > 0 && [
      el("div.answers", experiences.map((experience) => answer(experience, versions, readout))),
      key(group, versions, readout),
    ],
  );
}

async function open() {
  const position = chosen();
  if (!position) return;
  try {
    const group = await get(`api/outcomes/${position}`);
    if (position !== chosen()) return;
    showGroup(group);
    if (group.ask_again) open();
  } catch (error) {
    fill($("group"), el("p.note", error.message));
  }
}

// Reload the list after the journal has grown, unless someone is using it. Return whether it was reloaded.
export function refreshRollouts() {
  const rows = $("rows");
  const inUse = listed.rows.length && (paged || rows.scrollTop || rows.matches(":hover, :focus-within"));
  if (!inUse) list();
  if (!$("group").querySelector("h2")) open();
  return !inUse;
}

$("outcome").addEventListener("change", () => list());
$("text").addEventListener("input", () => list());
window.addEventListener("hashchange", () => {
  for (const link of $("rows").querySelectorAll("a")) link.classList.toggle("chosen", link.hash === location.hash);
  open();
});
