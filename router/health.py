"""Whether a pod should get traffic, going by its probes and its replies. No I/O and no clock."""

from collections.abc import Callable

MISSED_PROBES_TO_EJECT = 2  # a busy pod may miss one
MISSED_PROBES_TO_GIVE_UP = 3  # unanswered, with no byte of any reply between them
FAILURES_TO_AVOID = 3  # in a row
AVOID_S = 2.0  # doubled by each further failure
MOST_DOUBLINGS = 4


class Health:
    def __init__(self, *, is_up: bool, on_change: Callable[[], None] = lambda: None) -> None:
        """`on_change` is told when `is_up` or `avoid_until` changes."""
        self.is_up = is_up
        self.avoid_until = float("-inf")
        self.was_heard = False  # a reply's byte has come since the last probe
        self.give_ups: set[Callable[[], None]] = set()  # one for each request that is open there
        self._passes, self._is_barred = is_up, False
        self._missed = 0
        self._unanswered = 0
        self._failures = 0
        self._on_change = on_change

    def set_up(self, passes: bool) -> None:
        self._passes = passes
        if (is_up := passes and not self._is_barred) != self.is_up:
            self.is_up = is_up
            self._on_change()

    def bar(self, is_barred: bool) -> None:
        """While it is barred it is not up, whatever its probes say."""
        self._is_barred = is_barred
        self.set_up(self._passes)

    def is_in_doubt(self) -> bool:
        """Whether its next probe should not wait."""
        return bool(self.give_ups) or (self.is_up and self._missed > 0)

    def probe_passed(self) -> None:
        self.set_up(True)
        self.was_heard = False
        self._missed = self._unanswered = 0

    def probe_failed(self) -> None:
        """Open requests are left alone: a pod that is shutting down may still finish them."""
        self._missed += 1
        self.set_up(self._passes and self._missed < MISSED_PROBES_TO_EJECT)

    def probe_timed_out(self) -> None:
        """A pod that still sends replies is only slow. One that does not is frozen, or cut off."""
        if self.was_heard:
            self.was_heard, self._unanswered = False, 0
            return
        self.probe_failed()
        self._unanswered += 1
        if self._unanswered >= MISSED_PROBES_TO_GIVE_UP:
            while self.give_ups:
                self.give_ups.pop()()

    def request_served(self) -> None:
        if self._failures:
            self._failures, self.avoid_until = 0, float("-inf")
            self._on_change()

    def request_failed(self, now: float) -> None:
        """By a 5xx, a broken reply or none. A pod that fails fast looks idle, and draws traffic."""
        if self.is_failing(now):
            return
        self._failures += 1
        if (doublings := self._failures - FAILURES_TO_AVOID) >= 0:
            self.avoid_until = now + AVOID_S * 2 ** min(doublings, MOST_DOUBLINGS)
            self._on_change()

    def is_failing(self, now: float) -> bool:
        """It is avoided, not ejected, so that a request which fails everywhere stops no other."""
        return now < self.avoid_until
