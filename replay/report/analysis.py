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
        self._by_pod: dict[tuple[str, int], Counter[str]] = defaultdict(Counter)
        self._models: dict[tuple[str, int], str] = {}  # of the pods that served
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
        ranks = self._requests.ranks()
        has_evicted = any(rank.totals.counts()["removed_blocks"] for rank in ranks)
        findings.notes = notes(findings, self._requests)
        findings.advice = advice(findings, has_evicted=has_evicted)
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
        seen = sum(classes) - classes.first_sight
        stored = max(request.stored_tokens, classes.hit + classes.elsewhere)
        self._counts["requests"] += 1
        self._counts["reported"] += decision.delivered_tokens is not None
        if decision.pod is not None:
            self._counts["hypothetical"] += decision.hypothetical
            self._models[pod := (decision.pod, decision.dp_rank or 0)] = decision.model or ""
            self._by_pod[pod].update(requests=1, tokens=decision.prompt_tokens, hit=classes.hit)

        distance = stop = 0
        for run in request.runs:
            start, stop = min(run.start * size, seen), min(run.stop * size, seen)
            self._curve.add(distance := run.distance, stop - start)
            missed = max(0, stop - max(start, classes.hit))
            self._returns.add(decision.t - run.time, stop - start, missed)
            if request.was_running(run):
                self._counts["not_yet_stored"] += max(0, stop - max(start, stored))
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
        in_use = [pod for pod in pods if pod.cache_tokens or pod.requests]
        findings = Findings(
            requests=counts["requests"],
            reported_requests=counts["reported"],
            hypothetical_requests=counts["hypothetical"],
            start=first,
            duration_s=round(last - first, 3),
            cache_tokens=stores.cache_tokens,
            is_full=bool(stores.cache_tokens) and all(pod.is_full for pod in in_use),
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
        """Yield the publishers, and then the pods that served requests and have no events."""
        ranks = {(rank.target.name, rank.target.dp_rank): rank for rank in self._requests.ranks()}
        models = {pod: rank.target.model for pod, rank in ranks.items()} | self._models
        for pod, model in models.items():
            served, rank = self._by_pod[pod], ranks.get(pod)
            traffic = served["requests"], served["tokens"], served["hit"]
            size = rank.peak_tokens if rank else 0
            lifetime = rank.totals.lifetimes.means()[0] if rank else None
            cache = size, lifetime is not None, lifetime and round(lifetime, 3)
            yield PodFindings(pod[0], pod[1], model, *traffic, *cache)


def analyse(placed: Iterable[tuple[str, Record]]) -> Findings:
    """Return the findings for a log's records, with the default settings."""
    return Analysis(Requests(Player())).run(placed)
