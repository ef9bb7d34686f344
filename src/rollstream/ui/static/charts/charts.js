// The charts and their settings. Picking steps on a chart filters the list of groups.

import { LONG_TIMEOUT_MS, get, oneAtATime } from "../api.js";
import { DEFAULT_CHARTS, chartIds, chartOf, linesOf, scoreNames } from "./lines.js";
import { $, el, fill, option, reconcile, set, update } from "../dom.js";
import { labelOf, steps } from "../format.js";
import { showEvals } from "./evals.js";
import { showLegend } from "./legend.js";
import { plot } from "./plot.js";
import { choices, choose, none, onChoice, run } from "../state.js";

const PICKED = ["min_step", "max_step", "min_seconds", "max_seconds"];
const SHOWN_IF_FLAT = ["evals", "length", "dropped", "throughput", "matches"];
const METRICS_TRIED = 16;
const MOST_DEFAULT_METRICS = 4;
const STEPS_TO_SMOOTH = 40;
let drawn = null;
let failure = null;
let pointedAt = null;

function axis() {
  if (["step", "time"].includes(choices.axis)) return choices.axis;
  // Without a trainer each batch is a step, and a run may have just one.
  return run.overview.last_step > (run.overview.status.trainer ? 0 : 1) ? "step" : "time";
}

const smoothing = () =>
  Math.min(
    0.95,
    Number(choices.smoothing ?? (axis() === "step" && run.overview.last_step >= STEPS_TO_SMOOTH ? 0.6 : 0)) || 0,
  );
const zoom = () => (axis() === "step" && /^\d+-\d+$/.test(choices.zoom) ? choices.zoom.split("-").map(Number) : null);
const listOf = (name) => (choices[name] ? choices[name].split("\n") : []);

// Return the ids of the charts: those that the user has added, and the default ones that the user has not removed.
function shownIds() {
  const metrics = run.overview.measures.filter((name) => name.startsWith("metrics/") && name !== "metrics/raw_reward");
  const usual = [...DEFAULT_CHARTS.slice(0, 3), ...metrics.sort().slice(0, METRICS_TRIED), ...DEFAULT_CHARTS.slice(3)];
  const removed = [...listOf("removed"), !run.overview.status.trainer && "staleness"];
  const ids = [...usual.filter((id) => !removed.includes(id)), ...listOf("added")];
  return [...new Set([...ids, ...(choices.search?.trim() ? ["matches"] : [])])];
}

// Leave out the default charts that are empty or flat, and those of all but the first few metrics.
function worthShowing(charts) {
  let metrics = 0;
  return charts.filter(({ chart: { id }, lines }) => {
    if (id === "reward" || listOf("added").includes(id)) return true;
    const values = new Set(lines.flatMap((line) => line.points.map((point) => point.y.toPrecision(9))));
    if (values.size < (SHOWN_IF_FLAT.includes(id) ? 1 : 2)) return false;
    return !id.startsWith("metrics/") || ++metrics <= MOST_DEFAULT_METRICS;
  });
}

function toggleChart(id, isShown) {
  const others = (name) => listOf(name).filter((other) => other !== id);
  const [into, outOf] = isShown ? ["added", "removed"] : ["removed", "added"];
  choose({ [into]: [...others(into), id].join("\n"), [outOf]: others(outOf).join("\n") });
}

function pickedRange() {
  const [first, last] = (axis() === "step" ? PICKED.slice(0, 2) : PICKED.slice(2)).map((name) => choices[name]);
  return first === undefined && last === undefined ? null : [Number(first ?? 0), Number(last ?? Infinity)];
}

function pick(chart, first, last, line) {
  const isEval = chart.id === "evals";
  const range =
    isEval || axis() === "step"
      ? { min_step: first.from, max_step: last.to }
      : { min_seconds: first.from, max_seconds: last.to };
  const hasColumn = ["reward", "evals", "length", "dropped", "throughput", "step_seconds", "matches"].includes(
    chart.id,
  );
  const filters = {
    kind: isEval ? "eval" : "train",
    taskset: line.taskset,
    outcome: line.outcome ?? null,
    superseded: null,
  };
  choose({ ...none([...PICKED, "group"]), ...range, ...filters, measure: hasColumn ? null : chart.id }, true);
}

function makeCard(chart) {
  const score =
    chart.id === "evals" && set(el("select"), { ariaLabel: "Score", onchange: () => choose({ score: score.value }) });
  const remove = set(el("button.plain", "×"), {
    ariaLabel: `Remove the chart ${chart.title}`,
    onclick: () => toggleChart(chart.id, false),
  });
  const heading = el("h2", chart.title, chart.unit && el("span.quiet", ` ${chart.unit}`));
  const card = el(
    "div.card.chart",
    el("div.title", heading, score, chart.id !== "matches" && remove),
    el("div.plot"),
    el("div.legend"),
  );
  card.dataset.chart = chart.id;
  return card;
}

function showSettings(shown) {
  for (const button of $("axis").children) button.ariaPressed = button.value === axis();
  $("split").hidden = run.overview.tasksets.length < 2;
  $("split").firstElementChild.checked = Boolean(choices.split);
  $("smoothing").value = smoothing();
  const others = chartIds(run.overview.measures)
    .filter((id) => !shown.includes(id))
    .map(chartOf);
  others.sort((a, b) => a.title.localeCompare(b.title));
  update(
    $("add-chart"),
    option("", "Add a chart…"),
    others.map((chart) => option(chart.id, chart.title)),
  ).value = "";

  const [picked, button] = [pickedRange(), (value, label) => set(el("button", label), { value })];
  const isRange = picked && axis() === "step" && picked[0] < picked[1] && Number.isFinite(picked[1]);
  update(
    $("range"),
    failure
      ? el("span.alarm", `The charts are not up to date: ${failure}`)
      : !picked && "Click or drag on a chart to see the groups behind it.",
    isRange && choices.zoom !== picked.join("-") && button(picked.join("-"), `Zoom to ${steps(...picked)}`),
    zoom() && button("", "Zoom out"),
  );
  $("jump").hidden = !picked;
}

function draw() {
  if (!run.overview) return;
  if (!drawn) return showSettings(shownIds());
  if ([...$("charts").querySelectorAll("svg")].some((image) => image.isDragged())) return;
  const { answer, ids } = drawn;
  const { tasksets, parent, rewinds } = run.overview;
  const scores = scoreNames(answer.own.evals);
  const score = scores.includes(choices.score) ? choices.score : "mean";
  const settings = { axis: drawn.axis, score, zoom: drawn.zoom, tasksets, parent };
  const charts = worthShowing(ids.map(chartOf).map((chart) => ({ chart, lines: linesOf(chart, answer, settings) })));
  const xs = charts.flatMap(({ lines }) => lines.flatMap(({ points }) => [points[0].x, points.at(-1).x]));
  const first = drawn.zoom?.[0] ?? (drawn.axis === "step" ? Math.min(1, ...xs) : 0);
  const domain = [first, Math.max(drawn.zoom?.[1] ?? Math.max(...xs), first + (drawn.axis === "step" ? 1 : 0.25))];
  const marks = rewinds.map((rewind) => ({
    x: drawn.axis === "step" ? rewind.step : rewind.seconds,
    label: rewind.parent ? "fork" : "rewind",
  }));
  const margin = drawn.axis === "step" ? 0.5 : 0;
  const picked = pickedRange()?.map((end, index) => end + (index ? margin : -margin));
  const cards = $("charts").children;
  const onPoint = (x) => {
    pointedAt = x;
    for (const card of cards) showLegend(card, drawn.axis, pointedAt, pickedRange());
  };

  showSettings(charts.map(({ chart }) => chart.id));
  reconcile(
    $("charts"),
    charts.map(({ chart }) => chart.id),
    (index) => makeCard(charts[index].chart),
  );
  charts.forEach(({ chart, lines }, index) => {
    const card = set(cards[index], { lines });
    const area = card.querySelector(".plot");
    const options = {
      axis: drawn.axis,
      domain,
      marks,
      picked,
      onPoint,
      width: area.clientWidth,
      smoothing: smoothing(),
      label: chart.title,
    };
    fill(
      area,
      lines.length
        ? plot(lines, { ...options, onPick: (...ends) => pick(chart, ...ends) })
        : el("p.empty", `Nothing by ${drawn.axis} yet.`),
    );
    if (chart.id === "evals")
      update(
        card.querySelector("select"),
        scores.map((name) => option(name, labelOf(name))),
      ).value = score;
    showLegend(card, drawn.axis, pointedAt, pickedRange());
  });
  showEvals(answer);
}

export const loadCharts = oneAtATime(async () => {
  if (!run.overview) return;
  const wanted = { axis: axis(), zoom: zoom(), ids: shownIds() };
  const name = wanted.ids.flatMap((id) => Object.keys(chartOf(id).lines));
  const [first, last] = wanted.zoom ?? [];
  const query = {
    name: [...new Set(name)],
    axis: wanted.axis,
    by_set: choices.split,
    first,
    last,
    search: choices.search?.trim(),
  };
  try {
    [drawn, failure] = [{ ...wanted, answer: await get("curves", query, LONG_TIMEOUT_MS) }, null];
  } catch (error) {
    failure = error.message;
  }
  draw();
});

export function refreshCharts(hasChanged) {
  // By time the curves grow with the clock too, so that a stall shows.
  if (hasChanged || failure || (axis() === "time" && run.overview.status.pending && !run.overview.status.stopped))
    loadCharts();
}

$("axis").onclick = ({ target }) => target.value && choose({ axis: target.value, ...none(PICKED.slice(2)) });
$("split").onchange = ({ target }) => choose({ split: target.checked });
$("smoothing").oninput = ({ target }) => choose({ smoothing: target.value });
$("add-chart").onchange = ({ target }) => toggleChart(target.value, true);
$("range").onclick = ({ target }) => target.matches("button") && choose({ zoom: target.value }, true);
onChoice(["axis", "split", "added", "removed", "zoom", "search"], loadCharts);
onChoice(["smoothing", "score", ...PICKED], draw);
window.addEventListener("resize", draw);
$("jump").onclick = () =>
  ($("comparison").hidden ? $("rollouts") : $("comparison")).scrollIntoView({ behavior: "smooth" });
// The button is for when a click on a chart changes a list that is out of sight below it.
new IntersectionObserver((changes) => $("jump").classList.toggle("needless", changes.at(-1).isIntersecting), {
  rootMargin: "100000px 0px -120px",
}).observe($("rollouts"));
