// Polling, the header's state and notice, and asking for the admin key.

import { call } from "./call.js";
import { showCharts } from "./charts.js";
import { showDecisions } from "./decisions.js";
import { byId, count, moment, show } from "./dom.js";
import { showFigures } from "./figures.js";
import { isUp, showPods } from "./pods.js";
import { showModels, showTenantNames } from "./prompt.js";
import { onSeek, showSlider } from "./slider.js";
import { showTenants } from "./tenants.js";

const POLL_MS = 1000;
const SEEKING_POLL_MS = 200;
const PAGES = ["kv/v1/status", "kv/v1/pods", "kv/v1/history", "kv/v1/decisions", "kv/v1/tenants", "v1/models"];

let timer;
let round = 0;
let updatedAt;

function announce(state, notices = [], needsKey = false) {
  const notice = notices.filter(Boolean).join(" ");
  byId("state").textContent = state;
  Object.assign(byId("notice"), { textContent: notice, hidden: !notice });
  document.title = notice ? "(!) kvfold" : "kvfold";
  byId("login").hidden = !needsKey;
}

function outage(pods) {
  const down = pods.filter((pod) => !isUp(pod)).length;
  if (!down) return null;
  if (!pods.some((pod) => pod.healthy && (pod.url || isUp(pod)))) return "No pod is up.";
  return `${count(down)} of ${count(pods.length)} pods ${down > 1 ? "are" : "is"} down or not connected.`;
}

function showAll([status, { pods }, history, decisions, { tenants }, models]) {
  const { replay, recording } = status;
  announce(replay ? showSlider(replay) : recording ? "Live, recording" : "Live", [
    !replay && outage(pods),
    recording?.problem && `Records are being lost: ${recording.problem}`,
    replay?.problem && `That moment cannot be shown: ${replay.problem}`,
  ]);
  updatedAt = Date.now() / 1000;
  Object.assign(document.querySelector("main"), { hidden: false, className: replay?.seeking == null ? "" : "stale" });
  showFigures(history, pods, status);
  showCharts(history, replay);
  showPods(pods, replay);
  showTenants(tenants);
  showDecisions(decisions, replay);
  showTenantNames(tenants.map((tenant) => tenant.name));
  showModels([...pods.map((pod) => pod.model), ...models.data.map((card) => card.id)].filter(Boolean));
}

function showFailure(error) {
  document.querySelector("main").className = "stale";
  announce("Not updating", [
    error.status ? `${error.message}.` : "kvfold does not answer.",
    updatedAt && `This page shows how things stood at ${moment(updatedAt)}.`,
  ]);
}

function askForKey() {
  announce("Locked", [], true);
  document.querySelector("main").hidden = byId("slider").hidden = true;
  byId("refused").hidden = !sessionStorage.getItem("key");
  sessionStorage.removeItem("key");
  byId("key").focus();
}

async function refresh() {
  clearTimeout(timer);
  const ours = ++round;
  let pages;
  try {
    pages = document.hidden ? null : await Promise.all(PAGES.map((path) => call(path)));
    if (pages && ours === round) showAll(pages);
  } catch (error) {
    if (ours !== round) return;
    if (error.status === 401) return askForKey();
    showFailure(error);
  }
  if (ours === round) timer = setTimeout(refresh, pages?.[0].replay?.seeking == null ? POLL_MS : SEEKING_POLL_MS);
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value.trim());
  byId("key").value = "";
  refresh();
});
onSeek((t) => {
  show("answer"); // which was of another moment
  return call("kv/v1/replay", { t }).then(refresh, showFailure);
});
// The link that kvfold prints has the key in its fragment, which a browser sends to nobody.
const linked = new URLSearchParams(location.hash.slice(1)).get("key");
if (linked) {
  sessionStorage.setItem("key", linked);
  history.replaceState(null, "", location.pathname);
}
refresh();
