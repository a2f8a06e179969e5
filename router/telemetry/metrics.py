"""The metrics of requests. Labels are the fleet's names or fixed words, never a client's text.

Counters are plain numbers: one thread counts, and the library's would take a lock for each.
"""

from collections import Counter
from collections.abc import Iterator
from typing import get_args

from prometheus_client import Metric

from ..engines.failures import Kind
from .decisions import Decision
from .histograms import Histogram, Histograms
from .token_classes import TokenClasses
from .usage import UsageMetrics

_BUCKETS_S = [float(f"{digits}e{power}") for power in range(-4, 2) for digits in (1, 2.5, 5)]
_TIMES = {
    "kvfold_ttft_seconds": "From a streamed request's last byte to its first token",
    "kvfold_hold_seconds": "That a request waited for a busy pod",
    "kvfold_routing_seconds": "From a request's last byte to the choice of its pod, less queueing",
}


class RequestMetrics:
    def __init__(self) -> None:
        self._histograms = Histograms(_TIMES, ["model"], _BUCKETS_S)
        self.usage = UsageMetrics()
        self.requests: Counter[tuple[object, ...]] = Counter()  # by model, status and reason
        self.retries = Counter(dict.fromkeys(get_args(Kind), 0))
        self.prefills = Counter(handed_over=0, failed=0)
        # Prompt, available, predicted and delivered, by model and by whether a hit was reported.
        self.tokens: dict[tuple[str, bool], list[int]] = {}
        self.classes: dict[str, list[int]] = {}  # by model, in the order of `TokenClasses`
        self._times: dict[str, list[Histogram]] = {}  # by model

    def add_model(self, model: str) -> None:
        """Start its series at zero, so that a rate counts the first requests."""
        if model not in self._times:
            self._times[model] = self._histograms[model,]
            self.classes[model] = [0, 0, 0, 0]
            self.tokens |= {(model, reported): [0, 0, 0, 0] for reported in (True, False)}

    def collect(self) -> Iterator[Metric]:
        yield from self._histograms.collect()
        yield from self.usage.collect()

    def count(self, decision: Decision, status: int | None) -> None:
        model = decision.model
        self.requests[model or "", status, decision.reason or "refused"] += 1
        if decision.prefill_pod:
            self.prefills["failed" if decision.error == "prefill_failed" else "handed_over"] += 1
        if model is None:
            return
        if model not in self._times:
            self.add_model(model)
        ttft, hold, routing = self._times[model]
        hold.observe(decision.hold_s)
        if decision.routing_s is not None:
            routing.observe(decision.routing_s)
        if decision.ttft_s is not None:
            ttft.observe(decision.ttft_s)

    def count_tokens(self, model: str, decision: Decision, classes: TokenClasses | None) -> None:
        sums = self.tokens[model, decision.delivered_tokens is not None]
        sums[0] += decision.prompt_tokens
        sums[1] += decision.available_tokens
        sums[2] += decision.predicted_tokens
        sums[3] += decision.delivered_tokens or 0
        if classes:
            sums = self.classes[model]
            for place, tokens in enumerate(classes):
                sums[place] += tokens
