// The routes of /openapi.json, each with a form that calls it.

import { bearer, call } from "./call.js";
import { html, note, show, span } from "./dom.js";

const MOST_CHARACTERS = 100000; // of a reply

const field = (label, attributes) => html("label", {}, `${label} `, html("input", attributes));

function route(path, method, { summary, description, parameters = [], requestBody }) {
  const example = requestBody?.content["application/json"]?.example;
  const body = example && html("textarea", { rows: 5, "aria-label": "Body" }, JSON.stringify(example, null, 2));
  const key = field("Bearer token", { type: "password", autocomplete: "off" });
  const reply = html("pre", { "aria-live": "polite", hidden: "" });
  const form = html("form", {}, body, html("div", { class: "controls" },
    parameters.map(({ name, required, schema }) =>
      field(name, { name, required: required ? "" : null, placeholder: schema.default })),
    key,
    html("button", {}, "Send")));
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    // The dashboard's admin key must not go to a route that is forwarded to a pod.
    const token = key.lastChild.value || (path.startsWith("/kv/") && sessionStorage.getItem("key"));
    const headers = { ...bearer(token), ...(body && { "content-type": "application/json" }) };
    const said = await fetch(address(path, new FormData(form)), { method, headers, body: body?.value })
      .then(describe).catch((error) => `kvfold does not answer: ${error.message}`);
    Object.assign(reply, { textContent: said, hidden: false });
  });
  return html("details", { class: "card" },
    html("summary", {}, html("code", {}, `${method} ${path}`), " ", span("faint", description ?? summary)),
    requestBody && !example ? note("Its body is not JSON, so it cannot be sent from here.") : form,
    reply);
}

function address(path, values) {
  const query = new URLSearchParams([...values].filter(([name, value]) => value && !path.includes(`{${name}}`)));
  const filled = path.slice(1).replace(/{(\w+)}/g, (_, name) => encodeURIComponent(values.get(name)));
  return query.size ? `${filled}?${query}` : filled;
}

async function describe(reply) {
  const type = reply.headers.get("content-type") ?? "";
  if (type.includes("octet-stream")) return `${reply.status}\n${(await reply.blob()).size} bytes`;
  const text = type.includes("json") ? JSON.stringify(await reply.json(), null, 2) : await reply.text();
  return `${reply.status}\n${text.slice(0, MOST_CHARACTERS)}`;
}

try {
  const { paths } = await call("openapi.json");
  show("routes", Object.entries(paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, entry]) => route(path, method.toUpperCase(), entry))));
} catch (error) {
  show("routes", html("p", { class: "bad" }, `The routes cannot be read: ${error.message}`));
}
