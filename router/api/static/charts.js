// The plots of GET /kv/v1/history.

import { byId, duration, html, moment, note, percent, show, span, svg } from "./dom.js";
import { hitRate, meanTtft, merged, onBestPod, predicted } from "./sums.js";

const HEIGHT = 160;
const MARGIN = { left: 54, right: 8, top: 8, bottom: 20 };
const MOST_POINTS = 30;
const DAY_S = 86400;

const compact = (n) => n.toLocaleString("en-US", { notation: "compact" });

// Sums over equal spans of time, since a rate over a request or two is only noise. Idle ones are null.
function resampled(points, start, end, step) {
  const size = step * Math.max(1, Math.ceil((end - start) / step / MOST_POINTS));
  const spans = Array.from({ length: MOST_POINTS + 2 }, () => []);
  for (const point of points) spans[Math.floor(point.t / size) - Math.floor(start / size)]?.push(point);
  return spans.map((some) => (some.length ? merged(some) : null));
}

export function showCharts({ points, now, step_s }, replay) {
  const start = Math.min(replay?.start ?? now, points[0]?.t ?? now);
  const end = Math.max(replay?.end ?? now, points.at(-1)?.t ?? now, start + step_s);
  const sums = { start, end, points: resampled(points, start, end, step_s) };
  byId("blocks").parentElement.hidden = !replay;
  byId("ttft").parentElement.hidden = Boolean(replay) && !points.some((point) => point.timed_requests);
  plot("hits", sums, percent, "No requests to show.", 1, [
    ["on the best pod (hypothetical)", "third", onBestPod],
    ["hit rate", "first", hitRate],
    ["predicted", "second", predicted],
  ]);
  plot("ttft", sums, duration, "No streamed requests to show.", null, [
    ["mean", "first", meanTtft],
    ["longest", "second", (p) => (p.timed_requests ? p.ttft_max_s : null)],
  ]);
  plot("blocks", sums, compact, "No events to show.", null, [["all pods", "first", (p) => p.blocks]]);
}

// The runs of [time, value] between spans that have no value, so that no line crosses idle time.
function stretches(points, of) {
  const found = [[]];
  for (const point of points) {
    const value = point && of(point);
    if (value == null) found.push([]);
    else found.at(-1).push([point.t, value]);
  }
  return found.filter((stretch) => stretch.length);
}

function plot(id, { start, end, points }, words, ifEmpty, fixedTop, series) {
  const lines = series.map(([name, kind, of]) => ({ name, kind, parts: stretches(points, of) }));
  const values = lines.flatMap((line) => line.parts.flat().map(([, value]) => value));
  if (!values.length) return show(id, note(ifEmpty));

  const width = byId(id).clientWidth;
  const top = fixedTop ?? roundedUp(Math.max(...values));
  const x = (t) => MARGIN.left + ((t - start) / (end - start)) * (width - MARGIN.left - MARGIN.right);
  const y = (v) => MARGIN.top + (1 - Math.min(v / top, 1)) * (HEIGHT - MARGIN.top - MARGIN.bottom);
  const axes = [
    ...[0, top / 2, top].flatMap((value) => [
      svg("line", { class: "grid", x1: x(start), x2: x(end), y1: y(value), y2: y(value) }),
      svg("text", { x: MARGIN.left - 6, y: y(value) + 4, "text-anchor": "end" }, words(value)),
    ]),
    ...[[start, "start"], [end, "end"]].map(([t, anchor]) =>
      svg("text", { x: x(t), y: HEIGHT - 4, "text-anchor": anchor }, moment(t, end - start > DAY_S))),
  ];
  const marks = lines.flatMap(({ name, kind, parts }) => parts.flatMap((part) => [
    svg("polyline", { class: kind, points: part.map(([t, v]) => `${x(t)},${y(v)}`).join(" ") }),
    ...part.map(([t, v]) =>
      svg("circle", { class: kind, cx: x(t), cy: y(v), r: 3, opacity: +(part.length === 1) },
        svg("title", {}, `${moment(t)}: ${name} ${words(v)}`))),
  ]));
  const label = byId(id).previousElementSibling.textContent;
  show(id,
    svg("svg", { width, height: HEIGHT, role: "img", "aria-label": label }, axes, marks),
    html("p", { class: "legend" }, lines.map(({ name, kind }) => span(kind, name))));
}

function roundedUp(value) {
  if (value <= 0) return 1;
  const power = 10 ** Math.floor(Math.log10(value));
  return power * ([1, 2, 4, 6, 8].find((step) => step * power >= value) ?? 10);
}
