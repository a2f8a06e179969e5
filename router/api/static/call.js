// Calling the gateway with the admin key, which this tab keeps until it is closed.

const TIMEOUT_MS = 5000;

export const bearer = (key) =>
  key ? { authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` } : {};

export async function call(path, body, timeoutMs = TIMEOUT_MS) {
  const reply = await fetch(path, {
    method: body ? "POST" : "GET",
    body: body && JSON.stringify(body),
    headers: bearer(sessionStorage.getItem("key")),
    signal: AbortSignal.timeout(timeoutMs),
  });
  if (reply.ok) return reply.json();
  const said = await reply.json().catch(() => null);
  const message = said?.error?.message ?? `${path} answered ${reply.status}`;
  throw Object.assign(new Error(message), { status: reply.status });
}
