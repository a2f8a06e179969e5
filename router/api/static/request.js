// One request in a dialog: its tokens' classes, its cost terms, and its blocks on each pod.

import { LEGEND, podBlocks } from "./blocks.js";
import { call } from "./call.js";
import { classBar } from "./classes.js";
import { byId, count, counted, html, moment, note, podName, show, table } from "./dom.js";
import { hasFailed, why } from "./why.js";

const TERMS = {
  backlog: "prefill that was ahead of it",
  prefill: "its own prefill",
  recompute: "computing what another pod had; negative for a hot prefix",
  sharing: "running beside other requests",
  memory: "cache that it needed beyond what was free",
};

let shown;

export const totalOf = (cost) => Object.values(cost).reduce((sum, term) => sum + term);

function costTerms(cost) {
  const columns = [
    ["Term", ([name]) => name],
    ["Work", ([, work]) => count(work), "number"],
    ["For", ([name]) => TERMS[name], "words"],
  ];
  return [html("h3", {}, "Cost on that pod"), table(columns, [...Object.entries(cost), ["total", totalOf(cost)]])];
}

function usage(d) {
  const served = d.adapter ?? d.model;
  const alias = served && served !== d.requested_model ? `, which was served as ${served}` : "";
  const said = [
    d.tenant && `Its tenant is ${d.tenant}.`,
    d.requested_model && `It asked for ${d.requested_model}${alias}.`,
    d.output_tokens != null && `Its output was ${d.usage === "estimated" ? "an estimated " : ""}${counted(d.output_tokens, "token")}.`,
  ].filter(Boolean);
  return said.length ? html("p", {}, said.join(" ")) : null;
}

export async function showRequest(d, isReplay) {
  const went = d.pod == null ? "reached no pod" : `${d.hypothetical ? "would go" : "went"} to ${podName(d.pod, d.dp_rank)}`;
  const reported = d.delivered_tokens == null ? "gave no count" : `reported ${count(d.delivered_tokens)}`;
  const hits = `Of ${counted(d.prompt_tokens, "token")}, kvfold predicted a hit of ${count(d.predicted_tokens)}, and the engine ${reported}.`;
  shown = d;
  show("request-name", `Request ${d.id || `number ${d.number}`}`);
  show("request-facts",
    html("p", {}, `It came at ${moment(d.t)} and ${went} (${why(d, isReplay)}). `, d.pod == null ? null : hits),
    usage(d),
    d.token_classes && d.prompt_tokens && !hasFailed(d) ? classBar((kind) => d.token_classes[kind]) : null,
    d.cost && costTerms(d.cost));
  show("request-blocks", note("Looking up its blocks."));
  byId("request").showModal();
  const blocks = await call(`kv/v1/decisions/${d.number}/blocks`).then(
    ({ blocks, prompt_tokens }) => [
      note(`${isReplay ? "This is what the pods had when it came." : "This is what the pods have now, and not what they had when it came."} ${LEGEND}`),
      ...podBlocks(blocks, prompt_tokens),
    ],
    (error) => note(`Its blocks cannot be shown: ${error.message}.`));
  if (shown === d) show("request-blocks", blocks);
}
