// The tables of GET /kv/v1/pods and /kv/v1/decisions.

import { NONE, count, duration, html, moment, note, podName, show, span } from "./dom.js";

const MOST_PODS = 200;
const MOST_DECISIONS = 50;
const STATES = { complete: "good", recovering: "warn", partial: "warn", silent: "bad" };
const FAILED_LATE = ["broke_off", "failed_in_stream", "refused_in_stream"];
const REASONS = {
  cached: () => "has the longest hit",
  no_hit: () => "no pod has a hit; by load",
  load: (d) => `hit on ${d.available_on} given up for load`,
  copy: (d) => `copies a hot prefix from ${d.available_on}`,
  retry: () => "another attempt failed",
  conversation: (d) => `tokens unknown (${d.fallback}); by conversation`,
  no_tokens: (d) => (d.fallback ? `tokens unknown (${d.fallback}); by load` : "by load alone"),
  home: () => "has the stored response",
};

// A column is its heading, its cell, and whether it is of numbers.
function table(columns, rows, below = () => null) {
  const kind = (isNumber) => (isNumber ? "number" : null);
  const cells = (row) => columns.map(([, of, isNumber]) => {
    const cell = html("td", { class: kind(isNumber) }, of(row));
    return Object.assign(cell, { title: cell.textContent });
  });
  const extra = (row) => below(row) && html("tr", {}, html("td", { colspan: columns.length }, below(row)));
  return html("table", {},
    html("thead", {}, html("tr", {},
      columns.map(([name, , isNumber]) => html("th", { class: kind(isNumber) }, name)))),
    html("tbody", {}, rows.flatMap((row) => [html("tr", {}, cells(row)), extra(row)])));
}

function tiers(pod) {
  const held = Object.entries(pod.blocks).map(([medium, n]) => span(medium, `${medium} ${count(n)} `));
  const shared = pod.tier && (pod.tier.subscribed
    ? span("CPU", `shared ${count(pod.tier.blocks)}`)
    : span("bad", "shared tier unreachable"));
  return held.length || shared ? [...held, shared] : NONE;
}

function indexState(pod) {
  if (!pod.events) return span("bad", "no events");
  return pod.subscribed ? span(STATES[pod.history], pod.history) : span("bad", "not connected");
}

function exactness({ checks }) {
  if (!checks.checked) return NONE;
  return span(checks.agreed < checks.checked ? "warn" : null, `${count(checks.agreed)} of ${count(checks.checked)}`);
}

export function showPods(pods) {
  if (!pods.length) return show("pods", note("There are no pods. Give --pod URL, or POST one to /kv/v1/pods."));
  const troubledFirst = [...pods].sort((a, b) => !a.problem - !b.problem);
  const columns = [
    ["Pod", (pod) => podName(pod.name, pod.dp_rank)],
    ["Model", (pod) => `${pod.model ?? NONE}${pod.role === "both" ? "" : ` (${pod.role})`}`],
    ["Health", (pod) => (!pod.healthy ? span("bad", "down") : pod.url ? span("good", "up") : span("faint", "watched"))],
    ["Index", indexState],
    ["Blocks", tiers],
    ["In flight", (pod) => count(pod.in_flight + pod.shared_in_flight), true],
    ["Last batch", (pod) => count(pod.last_seq), true],
    ["Gaps", (pod) => count(pod.gaps), true],
    ["Exact predictions", exactness, true],
  ];
  show("pods",
    table(columns, troubledFirst.slice(0, MOST_PODS), (pod) => pod.problem && span("warn", pod.problem)),
    pods.length > MOST_PODS ? note(`And ${count(pods.length - MOST_PODS)} more.`) : null);
}

function why(decision) {
  const prefill = decision.prefill_pod && `prefill on ${decision.prefill_pod}`;
  const words = [prefill, REASONS[decision.reason]?.(decision), decision.error].filter(Boolean).join("; ");
  const hasFailed = decision.status >= 400 || FAILED_LATE.includes(decision.error);
  return hasFailed ? span("bad", `${decision.status} ${words}`) : words || NONE;
}

function delivered({ delivered_tokens, predicted_tokens }) {
  const differs = delivered_tokens != null && delivered_tokens !== predicted_tokens;
  return span(differs ? "warn" : null, count(delivered_tokens));
}

export function showDecisions(decisions) {
  const columns = [
    ["Time", (d) => moment(d.t)],
    ["Request", (d) => span("faint", d.id)],
    ["Pod", (d) => (d.pod == null ? NONE : podName(d.pod, d.dp_rank))],
    ["Why", why],
    ["Prompt", (d) => count(d.prompt_tokens), true],
    ["Available", (d) => count(d.available_tokens), true],
    ["Predicted", (d) => count(d.predicted_tokens), true],
    ["Delivered", delivered, true],
    ["Held", (d) => duration(d.hold_s || null), true],
    ["TTFT", (d) => duration(d.ttft_s), true],
  ];
  show("decisions", decisions.length ? table(columns, decisions.slice(0, MOST_DECISIONS)) : note("None yet."));
}
