"""Finished requests over a link. They go in batches, which are counted several times as fast."""

import asyncio
from collections import deque
from operator import attrgetter

from ..telemetry.counts import Counts
from ..telemetry.decisions import Decision
from . import plain
from .link import Link
from .plain import Plain

BATCH, BATCH_S = 64, 0.2


class RemoteCounts:
    """A `Counting`. Call `flush` before the main process shows the counts."""

    def __init__(self, link: Link) -> None:
        self.open: dict[int, Decision] = {}
        self._link = link
        self._finished: list[tuple[Decision, bool]] = []
        link.handlers["open_decisions"] = lambda: list(self.open.values())

    def add(self, decision: Decision, could_hit: bool) -> None:
        del self.open[decision.number]
        self._finished.append((decision, could_hit))
        if len(self._finished) == 1:
            self._timer = asyncio.get_running_loop().call_later(BATCH_S, self.flush)
        elif len(self._finished) >= BATCH:
            self.flush()

    def flush(self) -> None:
        if self._finished:
            self._timer.cancel()
            self._link.tell("count", [(plain.of_costed(each), hit) for each, hit in self._finished])
            self._finished.clear()


def count_batch(counts: Counts, batch: list[tuple[Plain, bool]]) -> None:
    for decision, could_hit in batch:
        counts.add(plain.to_decision(decision), could_hit)


def show_decisions(counts: Counts, still_open: list[Decision]) -> None:
    """Put the workers' requests in the order of a single process, with those as the open ones."""
    finished = sorted(counts.log.decisions, key=lambda each: each.t + (each.duration_s or 0))
    counts.log.decisions = deque(finished, counts.log.decisions.maxlen)
    counts.open.clear()
    counts.open.update({each.number: each for each in sorted(still_open, key=attrgetter("t"))})
    for each in finished:
        counts.open.pop(each.number, None)
