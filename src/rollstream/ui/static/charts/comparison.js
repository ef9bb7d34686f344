// The panel that compares the picked steps with those before them, to show what moved along with a curve.

import { LONG_TIMEOUT_MS, get, oneAtATime } from "../api.js";
import { $, el, update } from "../dom.js";
import { distinguishing, labelOf, number, steps } from "../format.js";
import { choices, onChoice, run } from "../state.js";

const MOST_MEASURES = 10;
// These follow from the others, or say more about the machines than about the data.
const LEFT_OUT = ["tokens:sum", "throughput", "step_seconds"];
let failed = false;

const hasMoved = ([before, after]) =>
  before === null || after === null || Math.abs(after - before) > 1e-9 * Math.abs(before);

function change(label, pair, format = distinguishing(pair)) {
  const arrow = pair.includes(null) || !hasMoved(pair) ? "→" : pair[1] > pair[0] ? "↗" : "↘";
  return el(
    "div.change",
    el("span.quiet", label),
    el("span", `${format(pair[0])} ${arrow} `, el("b", format(pair[1]))),
  );
}

function content({ measures, tasksets }) {
  const repeatsReward = (name) =>
    name.startsWith("reward_") && measures[name].every((value, index) => value === measures.reward?.[index]);
  const moved = Object.keys(measures).filter(
    (name) => name !== "reward" && !LEFT_OUT.includes(name) && !repeatsReward(name) && hasMoved(measures[name]),
  );
  const names = [...(measures.reward ? ["reward"] : []), ...moved.slice(0, MOST_MEASURES)];
  const percent = (share) => (share === null ? "–" : `${number(100 * share, 0)}%`);
  const bySet = Object.entries(tasksets).map(([name, { share, reward }]) =>
    el("div.of-set", change(`Share of ${name || "no set"}`, share, percent), change("Its reward", reward)),
  );
  return el(
    "div.changes",
    names.map((name) => change(labelOf(name), measures[name])),
    bySet.length > 1 && bySet,
  );
}

const load = oneAtATime(async () => {
  const panel = $("comparison");
  const first = Number(choices.min_step);
  const last = Math.min(Number(choices.max_step ?? Infinity), run.overview?.last_step);
  failed = false;
  if (!(first > 1 && first <= last) || choices.kind === "eval" || choices.superseded) return (panel.hidden = true);
  try {
    const found = await get("comparison", { first, last }, LONG_TIMEOUT_MS);
    const title = el(
      "h2",
      "What changed ",
      el("span.quiet", `from ${steps(...found.earlier)} to ${steps(first, last)}`),
    );
    update(panel, title, content(found));
  } catch (error) {
    failed = true;
    update(panel, el("p.note", error.message));
  }
  panel.hidden = false;
});

export function refreshComparison(hasChanged) {
  if (hasChanged || failed) load();
}

onChoice(["min_step", "max_step", "kind", "superseded"], load);
