"""Tells whether a recording's clients kept to a number of open requests, as a load test does."""

from bisect import bisect_right
from collections.abc import Sequence

from .trace import Request

MIN_SHARE = 0.05  # of the arrivals; independent ones reach their peak only a few times
MIN_ARRIVALS = 20


def max_concurrency(requests: Sequence[Request]) -> int:
    """Return the most that were open at once, if many arrivals reached that, or else 0."""
    timed = [(r.arrival, r.served.total_s) for r in requests if r.served and r.served.total_s]
    ends = sorted(arrival + total for arrival, total in timed)
    counts = [n - bisect_right(ends, arrival) for n, (arrival, _) in enumerate(timed, start=1)]
    peak = max(counts, default=0)
    is_limit = peak > 1 and counts.count(peak) >= max(MIN_ARRIVALS, MIN_SHARE * len(counts))
    return peak if is_limit else 0
