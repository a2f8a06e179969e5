// Sums and ratios of the points of GET /kv/v1/history.

import { ratio } from "./dom.js";

export function merged(points) {
  const sums = {};
  for (const point of points) {
    for (const [key, value] of Object.entries(point)) sums[key] = (sums[key] ?? 0) + value;
  }
  const longest = Math.max(...points.map((point) => point.ttft_max_s));
  const blocks = points.findLast((point) => point.blocks != null)?.blocks;
  return { ...sums, t: points[0]?.t, ttft_max_s: longest, blocks };
}

// These are all over the same requests: the served ones whose token ids are known.
const classified = (p) => p.hit_tokens + p.first_sight_tokens + p.elsewhere_tokens + p.evicted_tokens;
export const hitRate = (p) => ratio(p.hit_tokens, classified(p));
export const predicted = (p) => ratio(p.predicted_tokens, classified(p));
export const onBestPod = (p) => ratio(p.hit_tokens + p.elsewhere_tokens, classified(p));

export const meanTtft = (p) => ratio(p.ttft_sum_s, p.timed_requests);
