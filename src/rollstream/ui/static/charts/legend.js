// A chart's legend.

import { el, set, update } from "../dom.js";
import { distinguishing, duration, scoreText, steps } from "../format.js";

// Show each line's value under the pointer, or else at the picked step, or else its latest. None is smoothed.
export function showLegend(card, axis, pointedAt, pickedRange) {
  const picked = axis === "step" && pickedRange;
  const x = pointedAt ?? (picked && picked[0] === picked[1] ? picked[0] : null);
  const exactlyAt = (wanted, { points }) =>
    points.find((point) => point.x === wanted || (axis === "step" && point.from <= wanted && wanted <= point.to));
  const at = (line) =>
    x === null
      ? line.points.at(-1)
      : card.key === "evals"
        ? line.points.findLast((point) => point.x <= x)
        : exactlyAt(x, line);
  // A parent is compared with its fork at the same step.
  const ownX = card.lines
    .filter((line) => !line.ofParent)
    .map(at)
    .find(Boolean)?.x;
  const points = card.lines.map((line) => (line.ofParent && ownX !== undefined ? exactlyAt(ownX, line) : at(line)));
  const format = distinguishing(points.map((point) => point?.y));
  const text = (point) => {
    if (!point) return "none";
    return point.error === null || point.error === undefined
      ? format(point.y)
      : scoreText({ mean: point.y, stderr: point.error });
  };
  const place = points.find(Boolean);
  const placeOf = (point) => (axis === "step" ? steps(point.from, point.to) : duration(point.x));
  const entries = [];
  card.lines.forEach((line, index) => {
    const point = points[index];
    const entry = el(
      `span.colour${line.colour}${line.ofParent ? ".parent" : ""}.pattern${line.pattern ?? 0}`,
      el("i"),
      line.label && `${line.label} `,
      (point || !line.ofParent) && el("b", text(point)),
      point && point.x !== place.x && el("span.quiet", ` at ${placeOf(point)}`),
    );
    // A parent's line with no label follows the fork's line of the same name.
    if (!line.ofParent || line.label) entries.push(el("span.entry", entry));
    else if (point) entries.at(-1).append(set(entry, { title: "The parent" }));
  });
  const legend = card.querySelector(".legend");
  // A legend that shrank under the pointer would move the charts below it.
  legend.style.minHeight = pointedAt === null ? "" : `${legend.offsetHeight}px`;
  update(legend, place && el("span.quiet", placeOf(place)), entries);
  card.querySelector("svg")?.showCursor(pointedAt);
}
