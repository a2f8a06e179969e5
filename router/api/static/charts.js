// The figures and plots of GET /kv/v1/history.

import { byId, count, duration, html, moment, note, percent, ratio, show, span, svg } from "./dom.js";

const HEIGHT = 160;
const MARGIN = { left: 54, right: 8, top: 8, bottom: 20 };
const MOST_POINTS = 60;
const MOST_DOTS = 20;
const DAY_S = 86400;

const available = (p) => ratio(p.available_tokens, p.prompt_tokens);
const predicted = (p) => ratio(p.predicted_tokens, p.prompt_tokens);
const delivered = (p) => ratio(p.delivered_tokens, p.reported_tokens);
const meanTtft = (p) => ratio(p.ttft_sum_s, p.timed_requests);
const compact = (n) => n.toLocaleString("en-US", { notation: "compact" });

function merged(points) {
  const sums = {};
  for (const point of points) {
    for (const [key, value] of Object.entries(point)) sums[key] = (sums[key] ?? 0) + value;
  }
  const longest = Math.max(...points.map((point) => point.ttft_max_s));
  return { ...sums, t: points[0]?.t, ttft_max_s: longest, blocks: points.at(-1)?.blocks };
}

// A rate over a request or two is only noise.
function thinned(points) {
  const size = Math.ceil(points.length / MOST_POINTS);
  const starts = points.map((_, at) => at).filter((at) => at % size === 0);
  return starts.map((at) => merged(points.slice(at, at + size)));
}

export function showHistory(history, pods, status) {
  const all = merged(history.points);
  const up = pods.filter((pod) => pod.healthy).length;
  const held = status.held ? `; ${status.held} held` : "";
  const figures = [
    ["Cached on the best pod", percent(available(all))],
    ["Predicted on the chosen", percent(predicted(all))],
    ["Delivered by the engine", percent(delivered(all))],
    ["Mean time to first token", duration(meanTtft(all))],
    [status.replay ? "Queries" : "Served in 10 minutes", count(all.requests ?? 0)],
    [status.replay ? "Pods" : "Pods up", status.replay ? count(pods.length) : `${up} of ${pods.length}${held}`],
  ];
  show("figures", figures.map(([name, value]) =>
    html("div", { class: "card" }, html("dt", {}, name), html("dd", {}, value))));

  byId("blocks").parentElement.hidden = !status.replay;
  plot("hits", history, percent, "No requests to show.", 1, [
    ["available", "third", available],
    ["delivered", "first", delivered],
    ["predicted", "second", predicted],
  ]);
  plot("ttft", history, duration, "No streamed requests to show.", null, [
    ["mean", "first", meanTtft],
    ["longest", "second", (p) => (p.timed_requests ? p.ttft_max_s : null)],
  ]);
  plot("blocks", history, compact, "No events to show.", null, [["all pods", "first", (p) => p.blocks]]);
}

function plot(id, { points, now, step_s }, words, ifEmpty, fixedTop, series) {
  const lines = series.map(([name, kind, of]) => ({
    name,
    kind,
    values: thinned(points).map((point) => [point.t, of(point)]).filter(([, value]) => value != null),
  }));
  const values = lines.flatMap((line) => line.values.map(([, value]) => value));
  if (!values.length) return show(id, note(ifEmpty));

  const width = byId(id).clientWidth;
  const top = fixedTop ?? roundedUp(Math.max(...values));
  const start = points[0].t;
  const end = Math.max(now, points.at(-1).t, start + step_s);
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
  const marks = lines.flatMap(({ name, kind, values }) => [
    svg("polyline", { class: kind, points: values.map(([t, v]) => `${x(t)},${y(v)}`).join(" ") }),
    ...values.map(([t, v]) =>
      svg("circle", { class: kind, cx: x(t), cy: y(v), r: 3, opacity: +(values.length <= MOST_DOTS) },
        svg("title", {}, `${moment(t)}: ${name} ${words(v)}`))),
  ]);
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
