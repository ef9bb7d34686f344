// Numbers, times and names as text.

const formats = new Map();

function withDecimals(value, decimals) {
  if (!formats.has(decimals))
    formats.set(decimals, new Intl.NumberFormat("en-US", { maximumFractionDigits: decimals }));
  return formats.get(decimals).format(value).replace(/^-0$/, "0");
}

// Format a number with three significant digits, or with `decimals` decimals if that shows more.
export function number(value, decimals = Math.abs(value) < 1000 ? 2 : 0) {
  if (value === null || value === undefined) return "–";
  if (value && (Math.abs(value) < 1e-6 || Math.abs(value) >= 1e15)) return value.toExponential(2);
  const significant = value ? 2 - Math.floor(Math.log10(Math.abs(value))) : 0;
  return withDecimals(value, Math.max(decimals, significant));
}

// Return a formatter under which those of `values` that differ, by more than rounding, look different.
export function distinguishing(values) {
  const distinct = [...new Set(values.filter(Number.isFinite).map((value) => +value.toPrecision(7)))];
  const candidates = [undefined, 2, 3, 4, 5, 6].map((decimals) => (value) => number(value, decimals));
  return candidates.find((format) => new Set(distinct.map(format)).size === distinct.length) ?? candidates.at(-1);
}

export const signed = (value, format = number) => `${value > 0 ? "+" : ""}${format(value)}`;

export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export const steps = (first, last) =>
  first === last ? `step ${number(first)}` : `steps ${number(first)}–${number(last)}`;

// Format an eval's score as `rollstream eval` does.
export function scoreText(score) {
  if (!score) return "";
  return score.mean.toFixed(3) + (score.stderr === null ? "" : ` ± ${score.stderr.toFixed(3)}`);
}

export function duration(seconds) {
  if (seconds === null) return "–";
  if (seconds < 120) return `${seconds < 10 ? +seconds.toFixed(2) : Math.round(seconds)} s`;
  return seconds < 7200 ? `${+(seconds / 60).toFixed(1)} min` : `${+(seconds / 3600).toFixed(1)} h`;
}

const LABELS = {
  reward: "Reward",
  reward_after_operators: "Reward after operators",
  reward_with_dropped: "Reward with dropped groups",
  "reward:min": "Lowest reward",
  "reward:max": "Highest reward",
  zero_variance_groups: "Groups with equal rewards",
  length: "Length",
  dropped_length: "Length of dropped groups",
  logprob: "Logprob",
  staleness: "Staleness",
  throughput: "Throughput",
  step_seconds: "Seconds per step",
  "groups:sum": "Delivered groups",
  "tokens:sum": "Generated tokens",
  filtered: "Share filtered",
  stale: "Share stale",
  cancelled: "Share cancelled",
  dead: "Share dead",
};

// Return the name under which one of the server's measures is shown.
export const labelOf = (measure) =>
  Object.hasOwn(LABELS, measure) ? LABELS[measure] : measure.replace(/^metrics\//, "");
