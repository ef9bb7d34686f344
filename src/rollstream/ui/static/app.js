// The dashboard's main script: polls the server every two seconds, and says so whenever what is shown is not live.

import { get } from "./api.js";
import { refreshCharts } from "./charts/charts.js";
import { refreshComparison } from "./charts/comparison.js";
import { $, el, set, update } from "./dom.js";
import { number } from "./format.js";
import { refreshGroup } from "./groups/group.js";
import { FILTERS, refreshList } from "./groups/list.js";
import { choices, choose, none, run } from "./state.js";
import { showStatus } from "./status.js";

const POLL_INTERVAL_MS = 2000;
const RECORDS_BEHIND = 2000;
let answeredAt = null;
let shownContents = "";

function showState(state, sentence) {
  update($("state"), state).className = `pill ${state}`;
  update($("sentence"), sentence);
}

function showFailure(error) {
  // The run is reopened when it has stopped, which is the end of the stop and not a state of its own.
  if (error.state !== "opening" || $("state").textContent !== "stopping") showState(error.state, error.message);
  if (!answeredAt) return;
  const time = answeredAt.toLocaleTimeString();
  update($("outdated"), `Not live: everything below is as it was at ${time}.`).hidden = false;
  $("outdated").classList.toggle("alarm", error.state === "unreachable");
  document.body.classList.add("outdated");
  shownContents = "";
}

function showNotes({ status, notes, indexed }) {
  const progress = `${number(indexed)} of ${number(status.position)} records`;
  const reading =
    status.position - indexed > RECORDS_BEHIND && `Reading the journal: the charts and the list have ${progress}.`;
  const warnings = status.warnings.map((warning) => `Warning: ${warning.message}`);
  const all = [reading, ...notes, ...warnings].filter(Boolean);
  update(
    $("notes"),
    all.map((note) => el("p.note", note)),
  ).hidden = !all.length;
}

async function refresh() {
  let overview;
  try {
    overview = await get("overview");
  } catch (error) {
    return showFailure(error);
  }
  answeredAt = new Date();
  run.overview = overview;
  $("outdated").hidden = true;
  document.body.classList.remove("outdated");
  if (choices.run !== overview.run) {
    // A position or a step of the old run means something else in the new one.
    $("replaced").hidden = !choices.run;
    choose({ ...(choices.run && none([...FILTERS, "group", "zoom"])), run: overview.run });
  }
  const { status, model, parent } = overview;
  document.title = `${status.name} · rollstream`;
  update($("name"), status.name, parent && el("span.quiet", ` fork of ${parent.name} at step ${number(parent.step)}`));
  set(update($("model"), model.startsWith("/") ? model.split("/").at(-1) : model), { title: model });
  showState(...overview.shown);
  showNotes(overview);
  showStatus(overview);

  const contents = [overview.run, overview.indexed, parent?.indexed].join();
  const hasChanged = contents !== shownContents;
  shownContents = contents;
  refreshCharts(hasChanged);
  refreshComparison(hasChanged);
  refreshList(hasChanged);
  refreshGroup();
}

$("replaced").querySelector("button").onclick = () => ($("replaced").hidden = true);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
for (;;) {
  if (!document.hidden) await refresh();
  const isLive = answeredAt && $("outdated").hidden;
  await new Promise((resolve) => setTimeout(resolve, isLive ? POLL_INTERVAL_MS : POLL_INTERVAL_MS / 4));
}
