// What each pod has of one prompt: a lane for each group and medium, and why the hit ends.

import { count, counted, html, podName, span } from "./dom.js";

export const LEGEND = "Bars are cached blocks, and the mark is where the hit ends.";

export const podBlocks = (blocks, length) => blocks.map((pod) => html("section", {},
  html("h3", {}, `${podName(pod.pod, pod.dp_rank)} `, span("faint", `hits ${counted(pod.hit_tokens, "token")}`)),
  html("p", { class: "explanation" }, pod.explanation),
  pod.groups.map((group) => lane(group, pod.hit_tokens, length))));

function lane({ group_idx, kind, window, block_size, medium, runs }, hit, length) {
  const at = (element, start, tokens) => {
    element.style.left = `${(100 * start) / length}%`;
    if (tokens) element.style.width = `${(100 * tokens) / length}%`;
    return element;
  };
  const bars = runs.map(([start, end]) =>
    at(html("span", { class: `run ${medium}`, title: `tokens ${start + 1} to ${end}` }), start, end - start));
  const what = `${kind?.replaceAll("_", " ") ?? "kind not announced"}${window ? ` of ${count(window)}` : ""}`;
  return html("div", { class: "lane" },
    span("faint", `${medium}, group ${group_idx}: ${what}, blocks of ${count(block_size)}`),
    html("div", { class: "track" }, bars, at(html("span", { class: "end" }), hit)));
}
