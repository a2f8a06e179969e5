// The table of GET /kv/v1/tenants.

import { NONE, byId, count, duration, note, percent, ratio, show, span, table } from "./dom.js";

const MOST_TENANTS = 200;

function inFlight({ in_flight, max_in_flight }) {
  if (max_in_flight == null) return count(in_flight);
  return span(in_flight >= max_in_flight ? "warn" : null, `${count(in_flight)} of ${count(max_in_flight)}`);
}

export function showTenants(tenants) {
  byId("tenants").closest("section").hidden = !tenants.length;
  const busiestFirst = [...tenants].sort((a, b) => b.requests - a.requests);
  const listed = new Set(busiestFirst.slice(0, MOST_TENANTS));
  const columns = [
    ["Tenant", (t) => t.name, "name"],
    ["Weight", (t) => count(t.weight), "number"],
    ["Limit", (t) => (t.tokens_per_minute == null ? NONE : `${count(t.tokens_per_minute)} tokens/min`), "number"],
    ["In flight", inFlight, "number"],
    ["Requests", (t) => count(t.requests), "number"],
    ["429s", (t) => span(t.limited_requests ? "warn" : null, count(t.limited_requests)), "number"],
    ["Prompt tokens", (t) => count(t.prompt_tokens), "number"],
    ["Output tokens", (t) => count(t.output_tokens), "number"],
    ["Hit rate", (t) => percent(ratio(t.cached_tokens, t.prompt_tokens)), "number"],
    ["Mean TTFT", (t) => duration(ratio(t.ttft_sum_s, t.timed_requests)), "number"],
  ];
  show("tenants",
    table(columns, tenants.filter((t) => listed.has(t))),
    tenants.length > MOST_TENANTS ? note(`And ${count(tenants.length - MOST_TENANTS)} more, with no more requests than these.`) : null);
}
