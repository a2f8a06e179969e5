// Polling, and the admin key, which this tab keeps until it is closed.

import { showHistory } from "./charts.js";
import { byId, moment } from "./dom.js";
import { lookUp, showModels } from "./prompt.js";
import { showDecisions, showPods } from "./tables.js";

const POLL_MS = 1000;
const TIMEOUT_MS = 10000;
const PAGES = ["kv/v1/status", "kv/v1/pods", "kv/v1/history", "kv/v1/decisions", "v1/models"];

let timer;
let round = 0;

async function call(path, body) {
  const key = sessionStorage.getItem("key");
  const inBytes = key && String.fromCharCode(...new TextEncoder().encode(key));
  const reply = await fetch(path, {
    method: body ? "POST" : "GET",
    body: body && JSON.stringify(body),
    headers: key ? { authorization: `Bearer ${inBytes}` } : {},
    signal: AbortSignal.timeout(TIMEOUT_MS),
  });
  if (reply.ok) return reply.json();
  const said = await reply.json().catch(() => null);
  const message = said?.error?.message ?? `${path} answered ${reply.status}`;
  throw Object.assign(new Error(message), { status: reply.status });
}

function announce(state, notice, needsKey = false) {
  byId("state").textContent = state;
  Object.assign(byId("notice"), { textContent: notice ?? "", hidden: !notice });
  byId("login").hidden = !needsKey;
}

function showAll([status, { pods }, history, { decisions }, models]) {
  const { replay, recording } = status;
  const state = replay ? `Replay, at ${moment(replay.t, true)}` : recording ? "Live, recording" : "Live";
  announce(state, recording?.problem && `Records are being lost: ${recording.problem}`);
  document.querySelector("main").hidden = false;
  showHistory(history, pods, status);
  showPods(pods);
  showDecisions(decisions);
  showModels([...pods.map((pod) => pod.model), ...models.data.map((card) => card.id)].filter(Boolean));
}

function askForKey() {
  announce("Locked", null, true);
  document.querySelector("main").hidden = true;
  byId("refused").hidden = !sessionStorage.getItem("key");
  sessionStorage.removeItem("key");
  byId("key").focus();
}

async function refresh() {
  clearTimeout(timer);
  const ours = ++round;
  try {
    const pages = document.hidden ? null : await Promise.all(PAGES.map((path) => call(path)));
    if (pages && ours === round) showAll(pages);
  } catch (error) {
    if (ours !== round) return;
    if (error.status === 401) return askForKey();
    announce("Not updating", error.status ? error.message : `kvfold does not answer: ${error.message}`);
  }
  if (ours === round) timer = setTimeout(refresh, POLL_MS);
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value.trim());
  byId("key").value = "";
  refresh();
});
byId("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  lookUp(call);
});
// The link that kvfold prints has the key in its fragment, which a browser sends to nobody.
const linked = new URLSearchParams(location.hash.slice(1)).get("key");
if (linked) {
  sessionStorage.setItem("key", linked);
  history.replaceState(null, "", location.pathname);
}
refresh();
