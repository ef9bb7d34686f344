// The list of groups, with its filters, its order and its pages.

import { LONG_TIMEOUT_MS, get, oneAtATime } from "../api.js";
import { loadCharts } from "../charts/charts.js";
import { $, el, fill, option, reconcile, set, update } from "../dom.js";
import { counted, distinguishing, duration, labelOf, number } from "../format.js";
import { asLink, choices, choose, none, onChoice, run } from "../state.js";

const PAGE_SIZE = 50;
const TYPING_PAUSE_MS = 250;
const CHART_INTERVAL_MS = 3000;
const fields = [...$("filters").elements].filter((field) => field.name);
export const FILTERS = [...fields.map((field) => field.name), "min_seconds", "max_seconds"];
const QUERY = [...FILTERS, "sort", "ascending", "measure"];

// `through` is the last journal position of the pages that the user is going through, or null for the latest.
let page = { skip: 0, through: null };
let listed = null;
let isOutOfDate = false;
let hasFailed = false;
let isShaped = false;
let typing = null;
let chartedAt = 0;

const wanted = () => ({ ...Object.fromEntries(QUERY.map((name) => [name, choices[name]])), ...page });

function columns() {
  return [
    run.overview.last_step > 0 && { sort: "step", label: "Step" },
    { sort: "length", label: "Length", title: "Response tokens per sample" },
    { sort: "reward", label: isShaped ? "Reward before operators" : "Reward", title: "The mean over the samples" },
    isShaped && { sort: "reward_after", label: "Reward after operators" },
    choices.measure && { sort: "measure", label: labelOf(choices.measure) },
  ].filter(Boolean);
}

function showColumns(shown) {
  const heading = ({ sort, label, title = label }) => {
    const arrow = (choices.sort ?? "position") === sort && (choices.ascending ? " ↑" : " ↓");
    return set(el("button.plain", label, arrow), { value: sort, title });
  };
  const byName = [
    { sort: "position", label: "Task", title: "In the order that they ended" },
    run.overview.tasksets.length > 1 && { sort: "taskset", label: "set" },
    { sort: "outcome", label: "outcome" },
  ];
  update($("columns"), el("span.name", byName.filter(Boolean).map(heading)), shown.map(heading));
  $("rollouts").style.setProperty("--numbers", shown.length);
}

function showRows({ rows }) {
  isShaped ||= rows.some((row) => row.reward_after !== null);
  const shown = columns();
  const reward = distinguishing(rows.flatMap((row) => [row.reward, row.reward_after]));
  const cells = (row) => ({
    step: number(row.step),
    length: number(row.length, 1),
    reward: reward(row.reward),
    reward_after: row.outcome === "delivered" ? reward(row.reward_after ?? row.reward) : "–",
    measure: number(row.measure),
  });
  showColumns(shown);
  reconcile(
    $("rows"),
    rows.map((row) => `${choices.run} ${row.position}`),
    (index) => set(asLink(el("a.row"), { group: rows[index].position }), { position: String(rows[index].position) }),
  );
  rows.forEach((row, index) => {
    const outcome =
      row.outcome !== "delivered" && set(el(`span.pill.${row.outcome}`, row.outcome), { title: row.reason });
    const [name, values] = [el("span.name", outcome, row.task, " ", el("span.quiet", row.batch)), cells(row)];
    update(
      $("rows").children[index],
      name,
      shown.map(({ sort }) => el(`span.${sort}`, values[sort])),
    );
  });
  markChosen();
}

function showCount({ total, reward, unsearched, unreadable, rows }) {
  const times =
    choices.min_seconds && choices.max_seconds && [choices.min_seconds, choices.max_seconds].map(Number).map(duration);
  const facts = [
    times && `that ended from ${times[0]} to ${times[1]}`,
    reward !== null && `mean reward ${number(reward)}`,
    unsearched > 0 && `searching, ${number(unsearched)} to go`,
    unreadable > 0 && `${number(unreadable)} could not be read`,
    choices.search && !run.overview.keeps_text && "this run keeps no replies to search",
  ];
  update(
    $("count"),
    el("b", counted(total, "group")),
    el(
      "span.quiet",
      facts.filter(Boolean).map((fact) => ` · ${fact}`),
    ),
  );
  $("pages").hidden = total <= PAGE_SIZE && !page.skip;
  update($("pages").querySelector("span"), `${number(page.skip + 1)}–${number(page.skip + rows.length)}`);
  $("previous").disabled = !page.skip;
  $("next").disabled = page.skip + rows.length >= total;
}

function markChosen() {
  for (const link of $("rows").children) link.classList.toggle("chosen", link.position === choices.group);
}

function showFilters() {
  if (!run.overview) return;
  const sets = [...new Set([...run.overview.tasksets, choices.taskset].filter(Boolean))];
  update(
    $("filters").elements.taskset,
    option("", "Any task set"),
    sets.map((name) => option(name)),
  ).hidden = !sets.length;
  for (const field of fields) {
    if (field.type === "checkbox") field.checked = Boolean(choices[field.name]);
    else if (!typing && field.value !== (choices[field.name] ?? "")) field.value = choices[field.name] ?? "";
  }
  $("superseded").hidden = !choices.superseded && !run.overview.rewinds.length;
  $("clear").hidden = !FILTERS.some((name) => choices[name]);
}

const load = oneAtATime(async () => {
  if (!run.overview) return;
  const [query, runId] = [wanted(), choices.run];
  if (!page.through) isOutOfDate = false;
  let found;
  try {
    found = await get("groups", query, LONG_TIMEOUT_MS);
  } catch (error) {
    hasFailed = true;
    return update($("count"), el("span.alarm", `The list is not up to date: ${error.message}`));
  }
  if (runId !== choices.run || JSON.stringify(query) !== JSON.stringify(wanted())) return;
  [listed, hasFailed] = [found, false];
  $("newer").hidden = !isOutOfDate;
  showRows(found);
  showCount(found);
  if (!choices.group && found.rows.length) choose({ group: found.rows[0].position });
  if (!choices.group)
    fill($("group"), el("p.empty", run.overview.points.length ? "No group matches." : "No task has finished yet."));
  if (query.search && (!found.unsearched_in_run || Date.now() > chartedAt + CHART_INTERVAL_MS)) {
    chartedAt = Date.now();
    loadCharts();
  }
  // The server reads a part of the run for each request, so a search goes on for as long as the page asks.
  if (found.unsearched_in_run) load();
});

function turnTo(skip, through) {
  page = { skip, through };
  $("rows").scrollTop = 0;
  load();
}

// Reload the list after the journal has grown. While someone is using the list it stays, and says that it is old.
export function refreshList(hasChanged) {
  showFilters();
  isOutOfDate ||= hasChanged;
  const rows = $("rows");
  const isInUse =
    listed?.rows.length && (page.through || rows.scrollTop || rows.matches(":hover, :focus-within, :has(.held)"));
  if (hasFailed || (isOutOfDate && !isInUse)) load();
  else $("newer").hidden = !isOutOfDate;
}

function readFilters() {
  typing = null;
  const valueOf = (field) => (field.type === "checkbox" ? field.checked : field.validity.valid && field.value);
  choose({ ...Object.fromEntries(fields.map((field) => [field.name, valueOf(field)])), group: null });
}

$("filters").oninput = ({ target }) => {
  clearTimeout(typing);
  if (target.matches("select, [type=checkbox]")) readFilters();
  else typing = setTimeout(readFilters, TYPING_PAUSE_MS);
};
$("filters").onsubmit = (event) => event.preventDefault();
$("clear").onclick = () => choose(none([...FILTERS, "measure"]), true);
$("columns").onclick = ({ target: { value: sort } }) => {
  if (!sort) return;
  // The lowest rewards are the ones that are looked for, and so are the longest replies and the latest steps.
  const ascending =
    sort === (choices.sort ?? "position")
      ? !choices.ascending
      : ["reward", "reward_after", "outcome", "taskset"].includes(sort);
  choose({ sort, ascending, group: null });
};
$("newer").onclick = () => turnTo(0, null);
$("previous").onclick = () => turnTo(page.skip - PAGE_SIZE, page.skip > PAGE_SIZE ? page.through : null);
$("next").onclick = () => turnTo(page.skip + PAGE_SIZE, listed.through);
$("rows").onkeydown = (event) => {
  const link = event.target[{ ArrowDown: "nextElementSibling", ArrowUp: "previousElementSibling" }[event.key]];
  if (!link) return;
  event.preventDefault();
  link.focus();
  choose({ group: link.position });
};
onChoice(["run"], () => ([listed, isShaped] = [null, false]));
onChoice([...QUERY, "run"], () => {
  showFilters();
  turnTo(0, null);
});
onChoice(["group"], () => (choices.group ? markChosen() : load()));
