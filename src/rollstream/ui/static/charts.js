// Line charts of the timeline's points, in SVG.

import { duration, el, fill, number } from "./dom.js";

const HEIGHT = 112;
const PAD = { left: 44, right: 8, top: 8, bottom: 20 };

const CHARTS = [
  { title: "Reward", lines: { reward: "train", eval_reward: "eval" } },
  { title: "Throughput", unit: "tokens/s", lines: { throughput: "" } },
  { title: "Length", unit: "tokens", lines: { length: "delivered", dropped_length: "dropped" } },
  { title: "Staleness", unit: "steps", lines: { staleness: "" }, needsTrainer: true },
];

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return fill(element, children);
}

// Return round tick values for an axis that spans zero and all of `values`.
function ticks(values) {
  const low = Math.min(0, ...values);
  const high = Math.max(0, ...values) || (low ? 0 : 1);
  const rough = (high - low) / 3;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.floor(low / step);
  return Array.from({ length: Math.ceil(high / step) - first + 1 }, (_, index) => (first + index) * step);
}

const compact = (value) => value.toLocaleString("en-US", { notation: "compact", maximumSignificantDigits: 3 });

function plot(lines, points, width, onHover) {
  const levels = ticks(lines.flatMap((line) => line.points.map((point) => point[line.key])));
  const end = points.at(-1).seconds;
  const x = (seconds) => PAD.left + (seconds / end) * (width - PAD.left - PAD.right);
  const y = (value) =>
    HEIGHT - PAD.bottom - ((value - levels[0]) / (levels.at(-1) - levels[0])) * (HEIGHT - PAD.top - PAD.bottom);

  const grid = levels.map((level) => [
    svg("line", { class: "grid", x1: PAD.left, x2: x(end), y1: y(level), y2: y(level) }),
    svg("text", { x: PAD.left - 6, y: y(level) + 3.5, "text-anchor": "end" }, compact(level)),
  ]);
  const times = ["start", "middle", "end"].map((anchor, index) =>
    svg("text", { x: x((end * index) / 2), y: HEIGHT - 4, "text-anchor": anchor }, duration((end * index) / 2)),
  );
  const drawn = lines.map((line) => {
    const places = line.points.map((point) => [x(point.seconds), y(point[line.key])]);
    const dots = places.length <= 24 ? places.map(([cx, cy]) => svg("circle", { cx, cy, r: 2.5 })) : [];
    return svg("g", { class: line.colour }, svg("polyline", { points: places.join(" ") }), dots);
  });
  const cursor = svg("line", { class: "cursor", x1: -9, x2: -9, y1: PAD.top, y2: HEIGHT - PAD.bottom });
  const image = svg("svg", { width, height: HEIGHT, role: "img" }, grid, times, drawn, cursor);

  function point(at) {
    for (const name of ["x1", "x2"]) cursor.setAttribute(name, at ? x(at.seconds) : -9);
    onHover(at);
  }
  image.addEventListener("pointermove", (event) => {
    const distance = (other) => Math.abs(x(other.seconds) - (event.clientX - image.getBoundingClientRect().left));
    point(points.reduce((best, other) => (distance(other) < distance(best) ? other : best)));
  });
  image.addEventListener("pointerleave", () => point(null));
  return image;
}

function draw(card, chart, points) {
  const lines = Object.entries(chart.lines)
    .map(([key, label], index) => ({ key, label, colour: `line${index}`, points: points.filter((p) => p[key] !== null) }))
    .filter((line) => line.points.length);
  const legend = el("span.legend");
  const heading = el("h2", chart.title, chart.unit && el("span.quiet", ` ${chart.unit}`));
  if (!lines.length) return fill(card, el("div.title", heading), el("p.empty", "Nothing yet."));
  // Without a pointer on the chart, the legend gives the latest values.
  const label = (at) =>
    fill(
      legend,
      at && el("span.quiet", duration(at.seconds)),
      lines.map((line) =>
        el(`span.${line.colour}`, lines.length > 1 && `${line.label} `, number((at ?? line.points.at(-1))[line.key])),
      ),
    );
  label(null);
  return fill(card, el("div.title", heading, legend), plot(lines, points, card.clientWidth - 24, label));
}

export function showCharts(section, points, hasTrainer) {
  const charts = CHARTS.filter((chart) => hasTrainer || !chart.needsTrainer);
  if (section.children.length !== charts.length) fill(section, charts.map(() => el("div.card.chart")));
  charts.forEach((chart, index) => draw(section.children[index], chart, points));
}
