// Says which charts there are, and makes their lines from the answer of /api/curves.

import { labelOf } from "../format.js";

const COLOURS = 8;
const DROPS = ["filtered", "stale", "cancelled", "dead"];

// The charts that combine several measures, or have a unit. Any other measure is a chart of one line.
const CHARTS = {
  reward: {
    lines: { reward: "delivered", reward_after_operators: "after operators", reward_with_dropped: "with dropped" },
  },
  evals: { title: "Eval", lines: {} },
  length: { unit: "tokens per sample", lines: { length: "delivered", dropped_length: "dropped" } },
  dropped: { title: "Dropped", unit: "share of tasks", lines: Object.fromEntries(DROPS.map((name) => [name, name])) },
  logprob: { unit: "per token" },
  zero_variance_groups: { unit: "share" },
  throughput: { unit: "tokens/s" },
  staleness: { unit: "steps", exact: true },
  matches: { title: "Search matches", unit: "share of samples" },
};

export const DEFAULT_CHARTS = [
  "reward",
  "evals",
  "length",
  "logprob",
  "zero_variance_groups",
  "dropped",
  "throughput",
  "staleness",
];

export function chartOf(id) {
  return { id, title: labelOf(id), lines: { [id]: "" }, ...(Object.hasOwn(CHARTS, id) && CHARTS[id]) };
}

export const chartIds = (measures) => [
  "evals",
  "dropped",
  ...measures.filter((name) => !DROPS.includes(name) && name !== "eval_reward"),
];

const isSame = (a, b) => a.length === b.length && a.every((point, index) => Math.abs(point[2] - b[index][2]) < 1e-9);

function curveLines(chart, curves, axis) {
  const names = Object.keys(chart.lines);
  const mine = curves.filter((curve) => names.includes(curve.name));
  const first = (curve) => mine.find((other) => other.name === names[0] && other.taskset === curve.taskset);
  // A line that is all 0, or that repeats the chart's first, would only hide the others.
  const shown = mine.filter((curve) =>
    chart.id === "dropped"
      ? curve.points.some((point) => point[4])
      : !first(curve) || curve === first(curve) || !isSame(curve.points, first(curve).points),
  );
  const isShaped = shown.some((curve) => curve.name === "reward_after_operators");
  const hasVariants = chart.id === "dropped" || shown.some((curve) => curve.name !== names[0]);
  return shown.map(({ name, taskset, points }) => {
    const variant = hasVariants && (name === "reward" && isShaped ? "before operators" : chart.lines[name]);
    return {
      label: [taskset !== null && (taskset || "no set"), variant].filter(Boolean).join(" "),
      exact: chart.exact,
      taskset,
      variant: names.indexOf(name),
      outcome: DROPS.includes(name) ? name : null,
      pattern: taskset === null ? 0 : names.indexOf(name),
      points: points.map(([from, to, y, low, high]) => ({
        x: axis === "step" ? (from + to) / 2 : to,
        from,
        to,
        y,
        low,
        high,
      })),
    };
  });
}

// Return the scores and metrics of which an eval chart can show one. `mean` is mean@n, for each set's own n.
export function scoreNames(evals) {
  const order = (name) => ["pass", "best", "worst"].indexOf(name.split("@")[0]) * 1e6 + Number(name.split("@")[1]);
  const scores = new Set(evals.flatMap((one) => Object.keys(one.scores)).filter((name) => !name.startsWith("mean@")));
  const metrics = new Set(evals.flatMap((one) => Object.keys(one.metrics)).filter((name) => name !== "reward"));
  return [
    "mean",
    ...[...scores].sort((a, b) => order(a) - order(b)),
    ...[...metrics].sort().map((name) => `metrics/${name}`),
  ];
}

function scoreOf({ scores, metrics }, name) {
  if (name.startsWith("metrics/")) return Object.hasOwn(metrics, labelOf(name)) && { mean: metrics[labelOf(name)] };
  return Object.entries(scores).find(([key]) => key === name || (name === "mean" && key.startsWith("mean@")))?.[1];
}

function evalLines(evals, axis, scoreName, [first, last]) {
  const bySet = new Map();
  // An eval that is under way has scored its quickest tasks, which are no fair sample.
  for (const one of evals.filter(({ abandoned, pending }) => !abandoned && !pending)) {
    const [score, x] = [scoreOf(one, scoreName), axis === "step" ? one.step : one.seconds];
    if (!score || x === null || x < first || x > last) continue;
    if (!bySet.has(one.name)) bySet.set(one.name, []);
    bySet.get(one.name).push({ x, from: one.step, to: one.step, y: score.mean, error: score.stderr ?? null });
  }
  return [...bySet].map(([name, points]) => ({
    label: name,
    taskset: name,
    exact: true,
    points: points.sort((a, b) => a.x - b.x),
  }));
}

// Return a chart's lines: each of the run's own, followed by the same one of a fork's parent. A task set has one colour on all charts.
export function linesOf(chart, answer, { axis, score, zoom, tasksets, parent }) {
  const [first, last] = zoom ?? [0, Infinity];
  const of = (drawn, from) =>
    chart.id === "evals" ? evalLines(drawn.evals, axis, score, [from, last]) : curveLines(chart, drawn.curves, axis);
  const inherited = answer.parent && parent ? of(answer.parent, Math.max(first, parent.step)) : [];
  const own = of(answer.own, first);
  const isTwin = (a, b) => a.taskset === b.taskset && a.variant === b.variant;
  const ofParent = (line, label) => ({ ...line, ofParent: true, label });
  const isSingle = own.length === 1 && !own[0].label;
  const lines = [
    ...own.flatMap((line) => {
      const twins = inherited
        .filter((other) => isTwin(line, other))
        .map((other) => ofParent(other, isSingle ? parent.name : ""));
      return [isSingle && twins.length ? { ...line, label: "this fork" } : line, ...twins];
    }),
    ...inherited
      .filter((line) => !own.some((other) => isTwin(line, other)))
      .map((line) => ofParent(line, `${parent.name} ${line.label}`)),
  ];
  const sets = [...new Set([...tasksets, ...lines.map((line) => line.taskset)])];
  const colourOf = (line) =>
    isSingle && line.ofParent ? "-parent" : line.taskset === null ? line.variant : sets.indexOf(line.taskset) % COLOURS;
  return lines.map((line) => ({ ...line, colour: colourOf(line) }));
}
