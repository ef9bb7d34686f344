// Draws one line chart in SVG, and turns pointing, clicking and dragging on it into calls.
//
// A line has a `label`, a `colour` and `points`, may have a `pattern` of dashes, and may be `ofParent` or `exact` (never
// smoothed). A point has `x`, `y`, the `from` and `to` that it covers on the horizontal axis, and may have a `low`, a
// `high` and an `error`.

import { set, svg } from "../dom.js";
import { duration, number } from "../format.js";

const HEIGHT = 150;
const PAD = { right: 10, top: 8, bottom: 20 };
const CHARACTER_WIDTH = 6.6;
const MOST_DOTS = 30;
const LEAST_DRAG = 5;
const TIME_STEPS = [0.25, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200, 86400];

function roundStep(rough) {
  const power = 10 ** Math.floor(Math.log10(rough));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
}

const multiples = (step, first, last) => Array.from({ length: last - first + 1 }, (_, index) => (first + index) * step);

// Return the levels of the vertical axis, with their labels. It fits the values, so that a small change can be seen.
function levelsOf(values) {
  let [low, high] = [values.reduce((a, b) => Math.min(a, b)), values.reduce((a, b) => Math.max(a, b))];
  if (high - low <= Math.abs(high) * 1e-9) [low, high] = high ? [Math.min(0, high), Math.max(0, high)] : [0, 1];
  const step = roundStep((high - low) / 4);
  const levels = multiples(step, Math.floor(low / step + 1e-9), Math.ceil(high / step - 1e-9));
  const label = (level) =>
    step >= 1000
      ? level.toLocaleString("en-US", { notation: "compact", maximumSignificantDigits: 6 })
      : number(+level.toPrecision(12), Math.min(15, Math.max(0, -Math.floor(Math.log10(step)))));
  return levels.map((level) => [level, label(level)]);
}

function ticksOf(axis, [first, last], width) {
  const rough = (last - first) / Math.max(2, Math.floor(width / (axis === "step" && last < 1000 ? 34 : 56)));
  const step =
    axis === "step" ? Math.max(1, roundStep(rough)) : (TIME_STEPS.find((one) => one >= rough) ?? roundStep(rough));
  return multiples(step, Math.ceil(first / step), Math.floor(last / step)).map((x) => [
    x,
    axis === "step" ? number(x) : duration(x),
  ]);
}

// Return an exponential moving average, corrected so that it does not start from 0.
function smoothed(points, smoothing) {
  let [sum, weight] = [0, 0];
  return points.map((point) => {
    [sum, weight] = [sum * smoothing + point.y, weight * smoothing + 1];
    return { x: point.x, y: sum / weight };
  });
}

function drawLine(line, x, y, smoothing) {
  const { points } = line;
  const path = (some, key = "y") =>
    some.map((point) => `${x(point.x).toFixed(1)},${y(point[key]).toFixed(1)}`).join(" ");
  const isSmoothed = smoothing > 0 && !line.exact && points.length > 2;
  const hasBand = points.some((point) => point.low < point.high);
  const bars = points
    .filter((point) => point.error)
    .map((point) => {
      const [middle, top, bottom] = [x(point.x), y(point.y + point.error), y(point.y - point.error)];
      return svg("path", {
        class: "error",
        d: `M${middle},${top}V${bottom}M${middle - 3},${top}h6M${middle - 3},${bottom}h6`,
      });
    });
  const hasDots = points.length <= MOST_DOTS && !isSmoothed;
  return svg(
    "g",
    { class: `line colour${line.colour} pattern${line.pattern ?? 0}${line.ofParent ? " parent" : ""}` },
    hasBand && svg("polygon", { points: `${path(points, "high")} ${path([...points].reverse(), "low")}` }),
    isSmoothed && svg("polyline", { class: "raw", points: path(points) }),
    svg("polyline", { points: path(isSmoothed ? smoothed(points, smoothing) : points) }),
    bars,
    hasDots && points.map((point) => svg("circle", { cx: x(point.x), cy: y(point.y), r: 2.5 })),
  );
}

// Return a chart of `lines`. `onPoint` gets the x under the pointer, or null, and `onPick` the first and last point
// picked, with the nearest line. The chart's `showCursor` takes an x or null.
export function plot(lines, { axis, domain, width, smoothing, marks, picked, label, onPoint, onPick }) {
  const all = lines.flatMap((line) => line.points);
  const levels = levelsOf(all.flatMap(({ y, low = y, high = y, error }) => [low - (error ?? 0), high + (error ?? 0)]));
  const left = 8 + CHARACTER_WIDTH * Math.max(4, ...levels.map(([, text]) => text.length));
  const [right, bottom] = [width - PAD.right, HEIGHT - PAD.bottom];
  const x = (value) => left + ((value - domain[0]) / (domain[1] - domain[0])) * (right - left);
  const y = (value) => bottom - ((value - levels[0][0]) / (levels.at(-1)[0] - levels[0][0])) * (bottom - PAD.top);
  const inside = (pixel) => Math.min(right, Math.max(left, pixel));

  const grid = levels.map(([level, text]) => [
    svg("line", { class: "grid", x1: left, x2: right, y1: y(level), y2: y(level) }),
    svg("text", { x: left - 6, y: y(level) + 3.5, "text-anchor": "end" }, text),
  ]);
  const ticks = ticksOf(axis, domain, right - left).map(([value, text]) =>
    svg("text", { x: x(value), y: HEIGHT - 4, "text-anchor": x(value) > width - 20 ? "end" : "middle" }, text),
  );
  const marked = marks
    .filter((mark) => mark.x >= domain[0] && mark.x <= domain[1])
    .map((mark) => {
      const isLate = x(mark.x) > right - 50;
      return svg(
        "g",
        { class: "mark" },
        svg("line", { x1: x(mark.x), x2: x(mark.x), y1: PAD.top, y2: bottom }),
        svg(
          "text",
          { x: x(mark.x) + (isLate ? -4 : 4), y: bottom - 4, "text-anchor": isLate ? "end" : "start" },
          mark.label,
        ),
      );
    });
  const band = svg("rect", { class: "picked", y: PAD.top, height: bottom - PAD.top });
  const showBand = (from, to) => {
    band.setAttribute("x", inside(Math.min(from, to)) - 1);
    band.setAttribute("width", Math.abs(inside(to) - inside(from)) + 2);
  };
  if (picked && picked[1] >= domain[0] && picked[0] <= domain[1]) showBand(x(picked[0]), x(picked[1]));
  const cursor = svg("line", { class: "cursor", x1: -9, x2: -9, y1: PAD.top, y2: bottom });
  const drawn = [...lines].reverse().map((line) => drawLine(line, x, y, smoothing));
  const image = svg(
    "svg",
    { width, height: HEIGHT, role: "img", "aria-label": label },
    band,
    grid,
    ticks,
    marked,
    drawn,
    cursor,
  );

  const pixelOf = (event) => event.clientX - image.getBoundingClientRect().left;
  const least = (items, cost) => items.reduce((best, item) => (cost(item) < cost(best) ? item : best));
  const nearest = (points, pixel) => least(points, (point) => Math.abs(x(point.x) - pixel));
  const own = lines.filter((line) => !line.ofParent);
  let start = null;
  image.onpointerdown = (event) => {
    if (event.button || !own.length) return;
    start = pixelOf(event);
    image.setPointerCapture(event.pointerId);
  };
  image.onpointermove = (event) => {
    onPoint(nearest(all, pixelOf(event)).x);
    if (start !== null && Math.abs(pixelOf(event) - start) >= LEAST_DRAG) showBand(start, pixelOf(event));
  };
  image.onpointerup = (event) => {
    if (start === null) return;
    const [end, height] = [pixelOf(event), event.clientY - image.getBoundingClientRect().top];
    const ends = Math.abs(end - start) < LEAST_DRAG ? [end, end] : [Math.min(start, end), Math.max(start, end)];
    const [first, last] = ends.map((pixel) =>
      nearest(
        own.flatMap((line) => line.points),
        pixel,
      ),
    );
    const distance = (point) => 10 * Math.abs(x(point.x) - x(first.x)) + Math.abs(y(point.y) - height);
    start = null;
    onPick(
      first,
      last,
      least(own, (line) => distance(nearest(line.points, x(first.x)))),
    );
  };
  image.onpointercancel = () => (start = null);
  image.onpointerleave = () => onPoint(null);
  return set(image, {
    isDragged: () => start !== null,
    showCursor: (value) => ["x1", "x2"].forEach((name) => cursor.setAttribute(name, value === null ? -9 : x(value))),
  });
}
