// The dashboard's main script: polls the server for the run's status every two seconds, and shows it.

import { showCharts } from "./charts.js";
import { $, counted, duration, el, fill, get, number, table } from "./dom.js";
import { refreshRollouts } from "./rollouts.js";

const POLL_INTERVAL_MS = 2000;
let latest = null;
let listedThrough = null;
let deadShown = "";

function showState(state, sentence) {
  fill($("state"), state).className = `pill ${state}`;
  fill($("sentence"), sentence);
}

function showTiles(run) {
  const tile = (label, value, note, kind = "") =>
    el(`div.tile${kind}`, el("span.quiet", label), el("strong", value), el("span.quiet", note));
  const actors = (label, { healthy, count, in_flight, restarts }) =>
    tile(label, `${healthy}/${count}`, `${number(in_flight)} in flight, ${counted(restarts, "restart")}`);
  const outcomes = Object.entries(run.outcomes)
    .filter(([name, count]) => count || name === "delivered" || name === "dead")
    .map(([name, count]) => {
      const note = name in run.mean_length && `mean length ${number(run.mean_length[name])}`;
      return tile(name, number(count), note, name === "dead" && count ? ".alarm" : "");
    });
  const age = run.trainer?.oldest_seconds;
  fill(
    $("tiles"),
    el(
      "div.card.flow",
      tile("queued", number(run.queued), run.held ? `held: ${run.held}` : `of ${number(run.submitted)} submitted`),
      tile("running", number(run.running)),
      tile("scoring", number(run.scoring)),
    ),
    el("div.card", outcomes, run.mean_reward !== null && tile("mean reward", number(run.mean_reward))),
    run.trainer &&
      el(
        "div.card",
        tile("steps trained", `${run.acked}/${run.sealed}`, age !== null && `next ready for ${duration(age)}`),
        tile("weights", `v${run.version}`, `of step ${number(run.weights_step)}`),
      ),
    !run.stopped && el("div.card", actors("runners", run.runners), actors("engines", run.engines)),
  );
  for (const card of $("tiles").children) card.style.flexGrow = card.children.length;
}

function showPanel(id, title, content) {
  fill($(id), el("h2", title), content).hidden = !content;
}

function showWaiting(run) {
  const step = run.trainer && run.next_step.tasks.length > 0;
  const rows = (step ? run.next_step.tasks : run.oldest).map((task) => [
    task.task, task.batch, task.state, duration(task.seconds), task.attempt, task.runner, task.last_failure,
  ]);
  const headings = ["Task", "Batch", "State", "For", "Attempt", "Runner", "Last failure"];
  showPanel("waiting", step ? `Step ${run.next_step.number} waits for` : "Oldest tasks", rows.length > 0 && table(headings, rows));
}

function showOperators(run) {
  const rows = Object.entries(run.operators).map(([name, { groups, filtered, errors, seconds }]) => [
    name, number(groups), number(filtered), number(errors), duration(seconds),
  ]);
  showPanel("operators", "Operators", rows.length > 0 && table(["Name", "Groups", "Filtered", "Errors", "Time"], rows));
}

function showProcesses(run) {
  const pairs = (values) =>
    Object.entries(values)
      .filter(([, value]) => typeof value !== "object")
      .map(([name, value]) => el("span.pair", el("span.quiet", `${name} `), String(value)));
  const attempt = ({ task, seconds, published, ...rest }) =>
    el("div.attempt", el("span.pair", `task ${task}, ${duration(seconds)}`), pairs(rest), pairs(published));
  const rows = run.processes.map(({ name, state, host, pid, detail }) => [
    name.split("@")[0],
    el(`span.pill.${state === "up" ? "running" : "paused"}`, state),
    host,
    pid || "",
    [pairs(detail), (detail.oldest ?? []).slice(0, 3).map(attempt)],
  ]);
  showPanel("processes", "Processes", rows.length > 0 && table(["Name", "State", "Host", "PID", "Doing"], rows));
}

function showDead(dead, total) {
  // The panel is redrawn only when it changes, since redrawing collapses a traceback that is being read.
  const signature = `${total}: ${dead.map((row) => row.position)}`;
  if (signature === deadShown) return;
  deadShown = signature;
  const items = dead.map((row) => {
    const text = el("pre");
    const item = el("details", el("summary", el("b", row.task), el("span.quiet", ` of batch ${row.batch} `), row.reason), text);
    const read = () => get(`api/outcomes/${row.position}`).then((found) => found.traceback || "No traceback.");
    item.addEventListener("toggle", async () => fill(text, await read().catch((error) => error.message)), { once: true });
    return item;
  });
  const some = dead.length < total ? `: the latest ${dead.length} of ${number(total)}` : "";
  showPanel("dead", `Dead tasks${some}`, items.length > 0 && items);
}

const drawCharts = () => latest && showCharts($("charts"), latest.points, Boolean(latest.status.trainer));

async function refresh() {
  try {
    latest = await get("api/overview");
  } catch (error) {
    return showState("unreachable", error.message);
  }
  const run = latest.status;
  document.title = `${run.name} · rollstream`;
  fill($("name"), run.name);
  fill($("model"), latest.model);
  fill($("gap"), latest.gap).hidden = !latest.gap;
  showState(run.state, run.waiting_for);
  showTiles(run);
  if (!$("charts").matches(":hover")) drawCharts();
  showWaiting(run);
  showDead(latest.dead, run.outcomes.dead);
  showOperators(run);
  showProcesses(run);
  if (run.position !== listedThrough && refreshRollouts()) listedThrough = run.position;
}

window.addEventListener("resize", drawCharts);
for (;;) {
  if (!document.hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, latest ? POLL_INTERVAL_MS : POLL_INTERVAL_MS / 4));
}
