// A line chart of one measure. Points are evenly spaced, so that audits that ran minutes apart stay distinct.

import { createElement, createSvgElement } from "./dom.js";
import { formatDateTime } from "./format.js";

const [WIDTH, HEIGHT] = [340, 170];
const PLOT = { left: 52, right: WIDTH - 4, top: 12, bottom: HEIGHT - 28 };
const MAX_TICK_INTERVALS = 4;
const MARKER_PATHS = {
  pass: "M-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0",
  fail: "M-4-4L4 4M-4 4L4-4",
  inconclusive: "M0-5L5 0L0 5L-5 0Z",
};

// Each point is {value, time, label, href}, with optional `bound` and `status`. They are ordered by time.
export function createChart(title, points, formatValue) {
  const ticks = computeTicks(points.flatMap(({ value, bound }) => [value, bound ?? value]));
  const bandWidth = (PLOT.right - PLOT.left) / points.length;
  const getX = (index) => PLOT.left + bandWidth * (index + 0.5);
  const getY = (value) => PLOT.bottom - ((PLOT.bottom - PLOT.top) * (value - ticks[0])) / (ticks.at(-1) - ticks[0]);
  const grid = ticks.map((tick) => [
    createSvgElement("path", { class: "grid", d: `M${PLOT.left} ${getY(tick)}H${PLOT.right}` }),
    createSvgElement("text", { x: PLOT.left - 6, y: getY(tick) + 4, "text-anchor": "end" }, formatValue(tick)),
  ]);
  // Equal consecutive bounds share a subpath, because each subpath restarts the dash pattern.
  const limitPath = points.map(({ bound }, index) => {
    if (bound === undefined) return "";
    return `${bound === points[index - 1]?.bound ? "" : `M${getX(index - 0.5)} ${getY(bound)}`}h${bandWidth}`;
  });
  const [firstTime, lastTime] = [points[0], points.at(-1)].map(({ time }) => formatDateTime(time));
  const markers = points.map(({ value, status, label, href }, index) =>
    createSvgElement(
      "a",
      { href, class: status, "aria-label": label, transform: `translate(${getX(index)} ${getY(value)})` },
      createSvgElement("title", {}, label),
      createSvgElement("circle", { r: 12 }),
      createSvgElement("path", { d: MARKER_PATHS[status ?? "pass"] }),
    ),
  );
  const svg = createSvgElement(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "group", "aria-label": title },
    grid,
    firstTime !== lastTime && createSvgElement("text", { x: PLOT.left, y: HEIGHT - 6 }, firstTime),
    createSvgElement("text", { x: PLOT.right, y: HEIGHT - 6, "text-anchor": "end" }, lastTime),
    createSvgElement("path", { class: "limit", d: limitPath.join("") }),
    createSvgElement("polyline", {
      points: points.map(({ value }, index) => `${getX(index)},${getY(value)}`).join(" "),
    }),
    markers,
  );
  const caption = createElement(
    "figcaption",
    {},
    createElement("span", {}, title),
    createElement("b", {}, formatValue(points.at(-1).value)),
  );
  return createElement("figure", { class: "chart" }, caption, svg);
}

// Returns round values that cover zero and all of `values`.
function computeTicks(values) {
  const low = Math.min(0, ...values);
  const high = Math.max(low + 0.01, 0, ...values);
  const minStep = (high - low) / MAX_TICK_INTERVALS;
  const step = [1, 2, 2.5, 5, 10]
    .map((factor) => factor * 10 ** Math.floor(Math.log10(minStep)))
    .find((size) => size >= minStep);
  const first = Math.floor(low / step);
  return Array.from({ length: Math.ceil(high / step) - first + 1 }, (_, index) => (first + index) * step);
}
