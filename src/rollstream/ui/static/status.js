// The run's status: the tiles at the top, and the panels of waiting tasks, dead tasks, operators and processes.

import { get } from "./api.js";
import { $, el, fill, reconcile, table, update } from "./dom.js";
import { counted, duration, number } from "./format.js";

function showTiles(run) {
  const tile = (label, value, note, kind = "") =>
    el(
      `div.tile${kind}`,
      el("span.quiet", label),
      el("span", el("strong", value), note && el("span.quiet", ` ${note}`)),
    );
  const actors = (label, { healthy, count, in_flight, restarts }) =>
    tile(
      label,
      `${healthy}/${count}`,
      `${number(in_flight)} in flight${restarts ? `, ${counted(restarts, "restart")}` : ""}`,
    );
  const outcomes = Object.entries(run.outcomes)
    .filter(([name, count]) => count || name === "delivered" || name === "dead")
    .map(([name, count]) => tile(name, number(count), "", name === "dead" && count ? ".alarm" : ""));
  const age = run.trainer?.oldest_seconds;
  const cards = [
    run.trainer && [
      tile(
        "steps trained",
        `${run.acked}/${run.sealed}`,
        age !== null && !run.stopped && `next ready for ${duration(age)}`,
      ),
      tile("weights", `v${run.version}`, `of step ${number(run.weights_step)}`),
    ],
    [
      tile("queued", number(run.queued), run.held ? `held: ${run.held}` : `of ${number(run.submitted)}`),
      tile("running", number(run.running)),
      tile("scoring", number(run.scoring)),
    ],
    [...outcomes, run.mean_reward !== null && tile("mean reward", number(run.mean_reward))],
    !run.stopped && [actors("runners", run.runners), actors("engines", run.engines)],
  ];
  update(
    $("tiles"),
    cards.filter(Boolean).map((tiles) => el("div.card", tiles)),
  );
}

export function showPanel(id, title, headings, rows) {
  update($(id), el("h2", title), table(headings, rows)).hidden = !rows.length;
}

function showWaiting(run) {
  const step = run.trainer && run.next_step.tasks.length > 0;
  const rows = (step ? run.next_step.tasks : run.oldest).map((task) => [
    task.task,
    task.batch,
    task.state,
    duration(task.seconds),
    task.attempt,
    task.runner,
    task.last_failure,
  ]);
  const headings = ["Task", "Batch", "State", "For", "Attempt", "Runner", "Last failure"];
  showPanel("waiting", step ? `Step ${run.next_step.number} waits for` : "Oldest tasks", headings, rows);
}

function showOperators(run) {
  const rows = Object.entries(run.operators).map(([name, { groups, filtered, errors, seconds }]) => [
    name,
    number(groups),
    number(filtered),
    number(errors),
    duration(seconds),
  ]);
  showPanel("operators", "Operators", ["Name", "Groups", "Filtered", "Errors", "Time"], rows);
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
  showPanel("processes", "Processes", ["Name", "State", "Host", "PID", "Doing"], rows);
}

function deadTask(row) {
  const text = el("pre");
  const summary = el("summary", el("b", row.task), el("span.quiet", ` of batch ${row.batch} `), row.reason);
  const item = el("details", summary, text);
  item.row = row;
  item.ontoggle = async () => {
    if (!item.open || item.isRead) return;
    try {
      fill(text, (await get(`outcomes/${row.position}`)).traceback || "No traceback.");
      item.isRead = true;
    } catch (error) {
      fill(text, error.message);
    }
  };
  return item;
}

function showDead({ run, dead, status }) {
  const [heading, list] = $("dead").children;
  const keyOf = (row) => `${run} ${row.position}`;
  const listed = new Set(dead.map(keyOf));
  // A traceback that is being read stays, even if its task has been retried or is no longer among the latest.
  const open = [...list.children].filter((item) => item.open && item.key.startsWith(run) && !listed.has(item.key));
  const rows = [...dead, ...open.map((item) => item.row)].sort((a, b) => b.position - a.position);
  reconcile(list, rows.map(keyOf), (index) => deadTask(rows[index]));
  for (const item of list.children) item.classList.toggle("unlisted", !listed.has(item.key));
  const total = status.outcomes.dead;
  update(heading, "Dead tasks", dead.length < total && `: the latest ${dead.length} of ${number(total)}`);
  $("dead").hidden = !rows.length;
}

export function showStatus(overview) {
  showTiles(overview.status);
  showWaiting(overview.status);
  showDead(overview);
  showOperators(overview.status);
  showProcesses(overview.status);
}
