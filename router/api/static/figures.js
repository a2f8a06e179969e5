// The headline figures, and the classes of all tokens with the requests that they cover.

import { classBar } from "./classes.js";
import { count, counted, duration, html, note, percent, ratio, show } from "./dom.js";
import { isUp } from "./pods.js";
import { hitRate, meanTtft, merged, onBestPod } from "./sums.js";

const figure = (name, value, covers, kind) =>
  html("div", { class: "card" }, html("dt", {}, name), html("dd", { class: kind }, value), html("dd", { class: "covers" }, covers));

export function showFigures({ points }, pods, { replay, held }) {
  const all = merged(points);
  const { requests = 0, classified_requests: covered = 0, failed_requests: failed = 0 } = all;
  const some = covered < requests ? `${count(covered)} of ${counted(requests, "served request")}` : null;
  const period = replay ? "up to this moment" : "in the last 10 minutes";
  const up = pods.filter(isUp).length;
  show("figures",
    figure(all.hypothetical_requests ? "Hit rate (hypothetical)" : "Hit rate", percent(hitRate(all)),
      `of the prompt tokens of ${some ?? counted(requests, "served request")}${source(all)}`),
    figure("On the best pod", percent(onBestPod(all)), "hypothetical: had each gone to its longest hit"),
    figure("Time to first token", duration(meanTtft(all)), `the mean of ${counted(all.timed_requests ?? 0, "stream")}`),
    figure("Served", count(requests), `${period}${held ? `; ${count(held)} more are queued` : ""}`),
    replay
      ? figure("Not served", count(failed), "attempts that failed or were abandoned", failed ? "bad" : null)
      : figure("Failed", count(failed), `with 5xx or 429; ${count(all.rejected_requests ?? 0)} got another 4xx`, failed ? "bad" : null),
    replay
      ? figure("Pods", count(pods.length), "at this moment")
      : figure("Pods up", `${up} of ${pods.length}`, "healthy and connected", up < pods.length ? "bad" : null));
  const none = replay ? "The log has no served request up to this moment." : `No request was served ${period}.`;
  show("classes",
    hitRate(all) == null ? null : classBar((kind) => all[`${kind}_tokens`]),
    note(requests ? coverage(all).filter(Boolean).join(" ") : none));
}

function source({ classified_requests: covered, unreported_requests: unreported }) {
  if (!unreported) return "";
  return unreported < covered ? `; predicted for ${count(unreported)}` : "; all predicted";
}

function coverage(all) {
  const { classified_requests: covered, unreported_requests: unreported, hypothetical_requests: hypothetical } = all;
  const leftOut = all.requests - covered;
  const theirs = ratio(all.unclassified_delivered_tokens, all.unclassified_reported_tokens);
  return [
    covered > unreported && `The hit is the engine's own count for ${counted(covered - unreported, "request")}.`,
    unreported && `The hit is kvfold's prediction for ${counted(unreported, "request")} with no count from the engine, such as a stream without usage.`,
    hypothetical && `The log does not say which pod served ${counted(hypothetical, "request")}, so the best pod is assumed.`,
    leftOut && `This leaves out ${counted(leftOut, "request")} whose token ids are unknown, as with previous_response_id.`,
    theirs != null && `Where the engine gave a count for those, ${percent(theirs)} of the tokens were cached.`,
  ];
}
