"""Outlier detection: one engine's rate of failures, against its peers'. No I/O and no clock.

A pod that fails quickly looks idle and keeps its hits, so left alone it would draw the traffic.
"""

from collections import Counter
from collections.abc import Sequence
from statistics import median_low

from ..engines.failures import Failure, Kind

# Two moving averages of failures: each one's weight for the newest request, and how far it may
# exceed twice its peers' median. The first trips at three failures in a row, and the second finds
# a pod that fails one request in ten.
RATES = ((0.1, 0.25), (0.01, 0.05))
RECENT_WEIGHT = 0.1
MEMORY_S = 300.0  # with no failure, after which an engine starts afresh
EJECTION_S = 2.0  # doubled each time
MAX_DOUBLINGS = 4
PROBLEM_S = 60.0  # for which a failure is shown, unless a request is served first
RETRY_BURST = 10  # retries that did not help, for each engine and kind of failure
RETRY_SHARE = 0.2  # of its requests, after those


class FailureStats:
    """What has become of one engine's requests."""

    def __init__(self) -> None:
        self.ejected_until = float("-inf")
        self.ejections = 0
        self.recent_failures = 0.0  # a moving average of its attempts, whoever was at fault
        self.failures: Counter[Kind] = Counter()
        self._rates = [0.0] * len(RATES)
        self._counted_at = float("-inf")
        self._doublings = 0
        self._last: tuple[Failure, float] | None = None
        self._is_last_shown = False
        self._wasted: dict[Kind, float] = {}

    def served(self) -> None:
        self._is_last_shown = False
        self.recent_failures *= 1 - RECENT_WEIGHT
        if self._rates[-1]:
            self._add(0)

    def failed(self) -> None:
        self.recent_failures += RECENT_WEIGHT * (1 - self.recent_failures)

    def note(self, failure: Failure, now: float) -> None:
        """Show a failure in the metrics and in `problem`. Only `count` leads to an ejection."""
        self.failures[failure.kind] += 1
        self._last, self._is_last_shown = (failure, now), True

    def count(self, peers: Sequence["FailureStats"], now: float, *, is_proven: bool = True) -> bool:
        """Count a failure, and say whether it ejects the engine.

        It never ejects the last one, nor more than half for what may be the requests' own fault.
        """
        if now > self._counted_at + MEMORY_S:
            self._rates, self._doublings = [0.0] * len(RATES), 0
        self._counted_at = now
        self._add(1)
        max_ejected = len(peers) if is_proven else (len(peers) + 1) // 2
        if self.is_ejected(now) or sum(peer.is_ejected(now) for peer in peers) >= max_ejected:
            return False
        theirs = zip(*(peer._rates_at(now) for peer in peers), strict=True)
        compared = zip(self._rates, theirs, RATES, strict=True)
        if all(ours <= 2 * median_low(each) + margin for ours, each, (_, margin) in compared):
            return False
        self.ejected_until = now + EJECTION_S * 2**self._doublings
        self._doublings = min(self._doublings + 1, MAX_DOUBLINGS)
        self.ejections += 1
        return True

    def is_ejected(self, now: float) -> bool:
        return now < self.ejected_until

    def problem(self, now: float) -> str | None:
        if self._last is None:
            return None
        failure, failed_at = self._last
        if self.is_ejected(now):
            return f"it is ejected, as more requests failed there than elsewhere: {failure.cause}"
        is_shown = self._is_last_shown and now < failed_at + PROBLEM_S
        return f"its last request failed: {failure.cause}" if is_shown else None

    def attempted(self) -> None:
        """Count an attempt, which adds a share of a retry to the retry budget."""
        if self._wasted:
            left = ((kind, wasted - RETRY_SHARE) for kind, wasted in self._wasted.items())
            self._wasted = {kind: wasted for kind, wasted in left if wasted > 0}

    def may_retry(self, kind: Kind) -> bool:
        return self._wasted.get(kind, 0) < RETRY_BURST

    def wasted_retry(self, kind: Kind) -> None:
        """Charge a retry that did not help. Others are free, so one bad pod uses up no budget."""
        self._wasted[kind] = min(self._wasted.get(kind, 0) + 1, RETRY_BURST + 1)

    def _add(self, failed: int) -> None:
        pairs = zip(self._rates, RATES, strict=True)
        self._rates = [rate + weight * (failed - rate) for rate, (weight, _) in pairs]

    def _rates_at(self, now: float) -> list[float]:
        return self._rates if now <= self._counted_at + MEMORY_S else [0.0] * len(RATES)
