"""The metrics of requests. Labels are the fleet's names or fixed words, never a client's text.

Counters are plain numbers: one thread counts, and the library's would take a lock for each.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import get_args

import msgspec
from prometheus_client import Metric

from ...cext.sums import Histogram, Served
from ..engines.failures import Kind
from .decisions import Decision
from .histograms import Histograms
from .token_classes import TokenClasses
from .usage import UsageMetrics

_BUCKETS_S = [float(f"{digits}e{power}") for power in range(-4, 2) for digits in (1, 2.5, 5)]
_TIMES = {
    "kvfold_ttft_seconds": "From a streamed request's last byte to its first token",
    "kvfold_hold_seconds": "That a request waited for a busy pod",
    "kvfold_routing_seconds": "From a request's last byte to the choice of its pod, less queueing",
}
_TOKENS = "prompt", "available", "predicted", "delivered"


class _OfModel(msgspec.Struct):
    ttft: Histogram
    hold: Histogram
    routing: Histogram
    reported: Served  # the requests whose hit the engine reported
    unreported: Served


class RequestMetrics:
    def __init__(self) -> None:
        self._histograms = Histograms(_TIMES, ["model"], _BUCKETS_S)
        self.usage = UsageMetrics()
        self.requests = defaultdict[tuple[object, ...], int](int)  # by model, status and reason
        self.retries = Counter(dict.fromkeys(get_args(Kind), 0))
        self.prefills = Counter(handed_over=0, failed=0)
        self._models: dict[str, _OfModel] = {}

    @property
    def tokens(self) -> dict[tuple[str, bool], list[int]]:
        """Prompt, available, predicted and delivered, by model and by whether one was reported."""
        return {
            (model, served is each.reported): _tokens_of(served, _TOKENS)
            for model, each in self._models.items()
            for served in (each.reported, each.unreported)
        }

    @property
    def classes(self) -> dict[str, list[int]]:
        """By model, in the order of `TokenClasses`."""
        return {
            model: _tokens_of(each.reported + each.unreported, TokenClasses._fields)
            for model, each in self._models.items()
        }

    def add_model(self, model: str) -> _OfModel:
        """Start its series at zero, so that a rate counts the first requests."""
        if model not in self._models:
            ttft, hold, routing = self._histograms[model,]
            self._models[model] = _OfModel(ttft, hold, routing, Served(), Served())
        return self._models[model]

    def collect(self) -> Iterator[Metric]:
        yield from self._histograms.collect()
        yield from self.usage.collect()

    def count(self, decision: Decision, status: int | None, counts_tokens: bool) -> None:
        model = decision.model
        self.requests[model or "", status, decision.reason or "refused"] += 1
        if decision.prefill_pod:
            self.prefills["failed" if decision.error == "prefill_failed" else "handed_over"] += 1
        if model is None:
            return
        own = self._models.get(model) or self.add_model(model)
        own.hold.observe(decision.hold_s)
        if decision.routing_s is not None:
            own.routing.observe(decision.routing_s)
        if decision.ttft_s is not None:
            own.ttft.observe(decision.ttft_s)
        if counts_tokens:
            (own.unreported if decision.delivered_tokens is None else own.reported).add(decision)


def _tokens_of(served: Served, names: Iterable[str]) -> list[int]:
    sums = served.as_dict()
    return [sums[f"{name}_tokens"] for name in names]
