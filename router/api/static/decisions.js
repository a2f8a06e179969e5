// The table of GET /kv/v1/decisions, which can be searched and paused.

import { NONE, byId, count, counted, duration, html, moment, note, podName, show, span, table } from "./dom.js";
import { showRequest, totalOf } from "./request.js";
import { hasFailed, why } from "./why.js";

let listed = [];
let isReplay = false;
let isPaused = false;

export function showDecisions({ open, decisions }, replay) {
  if (isPaused) return;
  listed = [...open.map((d) => ({ ...d, isOpen: true })), ...decisions];
  isReplay = byId("pause").hidden = Boolean(replay);
  draw();
}

function matches(d, words) {
  const text = [d.id, d.trace_id, d.tenant, d.requested_model, d.model, d.pod, d.status, d.reason, d.error, why(d, isReplay)].join(" ");
  return words.every((word) => text.toLowerCase().includes(word));
}

function delivered({ delivered_tokens, predicted_tokens }) {
  const differs = delivered_tokens != null && delivered_tokens !== predicted_tokens;
  return span(differs ? "warn" : null, count(delivered_tokens));
}

function draw() {
  const words = byId("search").value.toLowerCase().split(/\s+/);
  const rows = listed.filter((d) => matches(d, words));
  const columns = [
    ["Time", (d) => moment(d.t)],
    ["Request", (d) => html("button", { class: "link", title: d.id, "data-number": d.number }, d.id || `number ${d.number}`)],
    listed.some((d) => d.tenant) && ["Tenant", (d) => d.tenant ?? NONE, "name"],
    ["Pod", (d) => (d.pod == null ? NONE : podName(d.pod, d.dp_rank)), "name"],
    ["Why", (d) => span(hasFailed(d) ? "bad" : d.isOpen ? "good" : null, why(d, isReplay) || NONE), "words"],
    ["Prompt", (d) => count(d.prompt_tokens), "number"],
    ["Available", (d) => count(d.available_tokens), "number"],
    ["Predicted", (d) => count(d.predicted_tokens), "number"],
    ["Delivered", delivered, "number"],
    !isReplay && ["Cost", (d) => count(d.cost && totalOf(d.cost)), "number"],
    !isReplay && ["Held", (d) => duration(d.hold_s || null), "number"],
    ["TTFT", (d) => duration(d.ttft_s), "number"],
  ];
  const some = rows.length < listed.length ? `${count(rows.length)} of the` : "The";
  show("listed", listed.length ? `${some} last ${counted(listed.length, "request")}. Click one for its details.` : null);
  show("decisions", rows.length ? table(columns, rows) : note(listed.length ? "None matches." : "None yet."));
}

byId("search").addEventListener("input", draw);
byId("pause").addEventListener("click", () => {
  isPaused = !isPaused;
  byId("pause").textContent = isPaused ? "Resume" : "Pause";
});
byId("decisions").addEventListener("click", ({ target }) => {
  const number = target.closest("tr")?.querySelector("[data-number]")?.dataset.number;
  const isSelecting = !getSelection().isCollapsed && !target.dataset.number;
  if (number && !isSelecting) showRequest(listed.find((d) => d.number === +number), isReplay);
});
