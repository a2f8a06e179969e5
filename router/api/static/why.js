// A decision's reason and outcome in words. A pod's name comes last, as it may be long.

const FAILED_LATE = ["broke_off", "failed_in_stream", "refused_in_stream"];
const REASONS = {
  cached: () => "has the longest hit",
  no_hit: () => "no pod has a hit; by load",
  load: (d) => `for load, gave up a longer hit on ${d.available_on}`,
  copy: (d) => `copies a hot prefix from ${d.available_on}`,
  retry: () => "another attempt failed",
  conversation: (d) => (d.fallback ? `by conversation; tokens unknown (${d.fallback})` : "by conversation"),
  no_tokens: (d) => (d.fallback ? `by load; tokens unknown (${d.fallback})` : "by load alone"),
  home: () => "has the stored response",
};
// A log says what was cached, and not what its router had in mind.
const IN_A_REPLAY = {
  cached: () => "had the longest hit",
  no_hit: (d) => (d.delivered_tokens ? "had a hit that no event showed" : "no pod had a hit"),
  load: (d) => `missed a longer hit on ${d.available_on}`,
};

export const hasFailed = (d) => d.status >= 400 || [...FAILED_LATE, "not_served"].includes(d.error);

export function why(d, isReplay) {
  const outcome = [hasFailed(d) && d.status, d.error?.replaceAll("_", " ")].filter(Boolean).join(" ");
  return [
    d.isOpen && (d.pod == null ? "open, with no pod yet" : "open"),
    d.hypothetical && "hypothetical pod",
    d.status === 499 ? "499 the client left" : outcome,
    (isReplay ? IN_A_REPLAY : REASONS)[d.reason]?.(d),
    d.prefill_pod && `prefill on ${d.prefill_pod}`,
  ].filter(Boolean).join("; ");
}
