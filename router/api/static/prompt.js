// The box that shows what each pod has of a prompt, by POST /kv/v1/score?blocks=true.

import { byId, count, html, note, podName, show, span } from "./dom.js";

export function showModels(names) {
  const chosen = byId("model").value;
  show("model", [...new Set(names)].sort().map((name) => html("option", { value: name }, name)));
  if (names.includes(chosen)) byId("model").value = chosen;
}

function request() {
  const [text, form, model] = ["prompt", "form", "model"].map((id) => byId(id).value);
  if (form === "chat") return { model, messages: [{ role: "user", content: text }] };
  if (form === "text") return { model, prompt: text };
  const given = JSON.parse(/^[\d\s,]+$/.test(text) ? `[${text.match(/\d+/g) ?? []}]` : text);
  return Array.isArray(given) ? { model, tokens: given } : { model, ...given };
}

export async function lookUp(call) {
  try {
    show("answer", answer(await call("kv/v1/score?blocks=true", request())));
  } catch (error) {
    show("answer", html("p", { class: "bad" }, error.message));
  }
}

function answer({ best, prompt_tokens, blocks, unscored }) {
  if (unscored) return html("p", { class: "warn" }, `Its tokens are unknown: ${unscored}`);
  const choice = best == null ? "No pod is healthy." : `It would go to ${best}.`;
  return [
    note(`${count(prompt_tokens)} tokens. ${choice} Bars are cached blocks, and the mark is where the hit ends.`),
    ...blocks.map((pod) => html("section", {},
      html("h3", {}, `${podName(pod.pod, pod.dp_rank)} `, span("faint", verdict(pod))),
      pod.groups.map((group) => lane(group, pod.hit_tokens, prompt_tokens)))),
  ];
}

function verdict({ hit_tokens, ended_by_group, groups }) {
  if (!groups.length) return "has announced no blocks";
  const end = ended_by_group == null ? "no further block fits the prompt" : `group ${ended_by_group} ends it`;
  return `hit ${count(hit_tokens)} tokens; ${end}`;
}

function lane({ group_idx, kind, medium, runs }, hit, length) {
  const at = (element, start, tokens) => {
    element.style.left = `${(100 * start) / length}%`;
    if (tokens) element.style.width = `${(100 * tokens) / length}%`;
    return element;
  };
  const bars = runs.map(([start, end]) =>
    at(html("span", { class: `run ${medium}`, title: `tokens ${start} to ${end}` }), start, end - start));
  return html("div", { class: "lane" },
    span("faint", `${medium}, group ${group_idx}${kind ? `: ${kind.replaceAll("_", " ")}` : ""}`),
    html("div", { class: "track" }, bars, at(html("span", { class: "end" }), hit)));
}
