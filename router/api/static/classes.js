// A bar of the four classes of prompt tokens.

import { count, html, percent, span } from "./dom.js";

const CLASSES = {
  hit: ["Hit", "were cached on the pod that served them"],
  elsewhere: ["Elsewhere", "were cached on another pod"],
  evicted: ["Evicted", "had been seen, but no pod had them"],
  first_sight: ["First sight", "were new, so no cache could help"],
};

// `tokensOf` gives the tokens of a class.
export function classBar(tokensOf) {
  const kinds = Object.keys(CLASSES);
  const total = kinds.reduce((sum, kind) => sum + tokensOf(kind), 0);
  const parts = kinds.map((kind) => {
    const part = span(kind, null);
    part.style.flexGrow = tokensOf(kind);
    return part;
  });
  return [
    html("div", { class: "bar" }, parts),
    html("ul", { class: "classes" }, kinds.map((kind) => html("li", {},
      html("strong", { class: kind }, `${CLASSES[kind][0]} ${percent(tokensOf(kind) / total)}`),
      span("faint", `${count(tokensOf(kind))} tokens ${CLASSES[kind][1]}.`)))),
  ];
}
