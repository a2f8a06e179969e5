"""One pass over a recording, which ends in its `Findings`."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from operator import add
from typing import IO

from ...decoder.records import BatchRecord, QueryRecord, Record
from ...router.telemetry.token_classes import TokenClasses
from ..log.player import Player
from ..log.requests import RecordedRequest, Requests
from ..log.times import EPOCH_S
from .advice import advice
from .curve import Curve
from .differences import Differences
from .findings import Findings, PodFindings, Stored
from .hot_prefixes import HotPrefixes
from .notes import notes
from .return_times import ReturnTimes
from .trace import TraceWriter


class Analysis:
    def __init__(self, requests: Requests, trace: IO[bytes] | None = None) -> None:
        """With `trace`, the requests are also written there."""
        self._requests = requests
        self._trace = TraceWriter(trace, requests) if trace else None
        self._classes = [0] * len(TokenClasses._fields)
        self._counts: Counter[str] = Counter()
        self._by_pod: dict[object, Counter[str]] = defaultdict(Counter)
        self._curve, self._differences = Curve(), Differences()
        self._hot = HotPrefixes(requests)
        self._returns, self._store_returns = ReturnTimes(), ReturnTimes()
        self._first, self._last = math.inf, 0.0  # of the log's times
        self._has_zero = False
        requests.stores.on_repeat = lambda s, tokens: self._store_returns.add(s, tokens, tokens)

    def run(self, placed: Iterable[tuple[str, Record]]) -> Findings:
        for request in self._requests.read(self._timed(placed)):
            self._add(request)
        findings = self._findings()
        findings.notes, findings.advice = notes(findings, self._requests), advice(findings)
        return findings

    def _timed(self, placed: Iterable[tuple[str, Record]]) -> Iterator[tuple[str, Record]]:
        for each in placed:
            if t := each[1].t:
                self._first, self._last = min(self._first, t), max(self._last, t)
            elif isinstance(each[1], QueryRecord | BatchRecord):
                self._has_zero = True  # which is a time only in a log that has no dates
            yield each

    def _add(self, request: RecordedRequest) -> None:
        decision, size = request.decision, request.block_size
        classes = decision.token_classes()
        assert classes
        self._classes = [*map(add, self._classes, classes)]
        seen, on_pod = (
            sum(classes) - classes.first_sight,
            self._by_pod[decision.pod, decision.dp_rank],
        )
        self._counts["requests"] += 1
        self._counts["reported"] += decision.delivered_tokens is not None
        self._counts["not_yet_stored"] += min(classes.evicted, max(0, seen - request.stored_tokens))
        on_pod["requests"] += 1
        on_pod["prompt_tokens"] += decision.prompt_tokens
        on_pod["hit"] += classes.hit

        distance = stop = 0
        for run in request.runs:
            start, stop = min(run.start * size, seen), min(run.stop * size, seen)
            self._curve.add(distance := run.distance, stop - start)
            missed = max(0, stop - max(start, classes.hit))
            self._returns.add(decision.t - run.time, stop - start, missed)
            distance += stop - start
        self._curve.add(distance, seen - stop, is_reply=True)  # as old as the prompt before it
        self._hot.add(request)
        self._differences.add(decision.model or "", request.prompt, seen)
        if self._trace:
            self._trace.add(request)

    def _findings(self) -> Findings:
        stores, counts, pods = self._requests.stores, self._counts, list(self._pods())
        last = self._last
        first = 0.0 if self._has_zero and last < EPOCH_S else min(self._first, last)
        returns = self._returns if counts["requests"] else self._store_returns
        findings = Findings(
            requests=counts["requests"],
            reported_requests=counts["reported"],
            start=first,
            duration_s=round(last - first, 3),
            cache_tokens=stores.cache_tokens,
            is_full=bool(stores.cache_tokens) and all(p.is_full for p in pods if p.cache_tokens),
            return_times=returns.found() if last > first else [],
            stored=Stored(**stores.tokens),
            pods=pods,
        )
        if total := sum(self._classes):
            findings.hit, findings.first_sight, findings.elsewhere, findings.evicted = self._classes
            findings.prompt_tokens, findings.hit_ratio = total, round(findings.hit / total, 6)
            findings.not_yet_stored = counts["not_yet_stored"]
            findings.curve = self._curve.points(total, stores.cache_tokens)
            findings.hottest_prefixes = self._hot.found()
            findings.differences = self._differences.found()
        return findings

    def _pods(self) -> Iterator[PodFindings]:
        for rank in self._requests.ranks():
            name, dp_rank, model = rank.target.name, rank.target.dp_rank, rank.target.model
            served, lifetime = self._by_pod[name, dp_rank], rank.totals.lifetimes.means()[0]
            traffic = served["requests"], served["prompt_tokens"], served["hit"]
            cache = rank.peak_tokens, lifetime is not None, lifetime and round(lifetime, 3)
            yield PodFindings(name, dp_rank, model, *traffic, *cache)


def analyse(placed: Iterable[tuple[str, Record]]) -> Findings:
    """Return the findings for a log's records, with the default settings."""
    return Analysis(Requests(Player())).run(placed)
