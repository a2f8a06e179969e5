// The table of GET /kv/v1/pods.

import { NONE, count, note, podName, show, span, table } from "./dom.js";

const MOST_PODS = 200;
const STATES = { complete: "good", recovering: "warn", partial: "warn", silent: "bad" };

// A pod with no `url` stays healthy for some seconds after it loses its connection.
export const isUp = (pod) => pod.healthy && (pod.events ? pod.subscribed : Boolean(pod.url));

function health(pod) {
  if (isUp(pod)) return span("good", pod.url ? "up" : "watched");
  if (pod.url) return pod.healthy ? span("warn", "serves without events") : span("bad", "down");
  return span("bad", pod.last_seq == null ? "not connected" : "down");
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

export function showPods(pods, replay) {
  const none = replay ? "The log has no pods at this moment." : "There are no pods. Give --pod URL, or POST one to /kv/v1/pods.";
  if (!pods.length) return show("pods", note(none));
  const troubledFirst = [...pods].sort((a, b) => !a.problem - !b.problem);
  const columns = [
    ["Pod", (pod) => podName(pod.name, pod.dp_rank), "name"],
    ["Model", (pod) => `${pod.model ?? NONE}${pod.role === "both" ? "" : ` (${pod.role})`}`, "name"],
    !replay && ["Health", (pod) => [health(pod), pod.cordoned ? span("warn", ", cordoned") : null]],
    ["Index", indexState],
    ["Blocks", tiers],
    !replay && ["In flight", (pod) => count(pod.in_flight + pod.shared_in_flight), "number"],
    ["Last batch", (pod) => count(pod.last_seq), "number"],
    ["Gaps", (pod) => count(pod.gaps), "number"],
    ["Exact predictions", exactness, "number"],
  ];
  show("pods",
    table(columns, troubledFirst.slice(0, MOST_PODS), (pod) => pod.problem && span("warn", pod.problem)),
    pods.length > MOST_PODS ? note(`And ${count(pods.length - MOST_PODS)} more.`) : null);
}
