// The box that shows what each pod has of a prompt, by POST /kv/v1/score?blocks=true.

import { LEGEND, podBlocks } from "./blocks.js";
import { call } from "./call.js";
import { byId, count, counted, html, note, show } from "./dom.js";

const TIMEOUT_MS = 30000; // a pod may have to tokenize it
const MOST_NAMES = 4;

function offer(id, names) {
  const chosen = byId(id).selectedOptions[0]?.value;
  show(id, names.map((name) => html("option", { value: name }, name || "no tenant")));
  byId(id).value = names.includes(chosen) ? chosen : names[0];
}

export const showModels = (names) => offer("model", [...new Set(names)].sort());

export function showTenantNames(names) {
  byId("tenant").closest("label").hidden = !names.length;
  offer("tenant", names.length ? [...names, ""] : []);
}

function request() {
  const [text, form, model] = ["prompt", "form", "model"].map((id) => byId(id).value);
  if (form === "chat") return { model, messages: [{ role: "user", content: text }] };
  if (form === "text") return { model, prompt: text };
  const given = JSON.parse(/^[\d\s,]+$/.test(text) ? `[${text.match(/\d+/g) ?? []}]` : text);
  return Array.isArray(given) ? { model, tokens: given } : { model, ...given };
}

function choice(best, tied) {
  if (best == null) return "No pod is healthy.";
  if (!tied.length) return `It would go to ${best}.`;
  const names = [best, ...tied];
  const more = names.length > MOST_NAMES ? `, and ${count(names.length - MOST_NAMES)} more` : "";
  return `${count(names.length)} pods tie, so it could go to any of them: ${names.slice(0, MOST_NAMES).join(", ")}${more}.`;
}

function answer({ best, tied, prompt_tokens, blocks, unscored }) {
  if (unscored) return html("p", { class: "warn" }, `Its tokens are unknown: ${unscored}`);
  return [note(`${counted(prompt_tokens, "token")}. ${choice(best, tied)} ${LEGEND}`), ...podBlocks(blocks, prompt_tokens)];
}

byId("ask").addEventListener("submit", async (event) => {
  event.preventDefault();
  const tenant = byId("tenant").value;
  const query = new URLSearchParams({ blocks: true, explain: true, ...(tenant && { tenant }) });
  try {
    show("answer", answer(await call(`kv/v1/score?${query}`, request(), TIMEOUT_MS)));
  } catch (error) {
    show("answer", html("p", { class: "bad" }, error.message));
  }
});
