"""The metrics of requests. Labels are the fleet's names or fixed words, never a client's text."""

from functools import cache, partial
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics

from ..engines.failures import Kind
from .decisions import Decision

_BUCKETS_S = [float(f"{digits}e{power}") for power in range(-4, 2) for digits in (1, 2.5, 5)]
_TOKENS = {
    "prompt_tokens": "Prompt tokens of served requests",
    "available_tokens": "Of those, cached on the pod that had the most",
    "predicted_tokens": "Of those, predicted as cached on the chosen pod",
    "delivered_tokens": "Of those, reported as cached by the engine",
}
_TIMES = {
    "kvfold_ttft_seconds": "From a streamed request's last byte to its first token",
    "kvfold_hold_seconds": "That a request waited for a busy pod",
    "kvfold_routing_seconds": "From a request's last byte to the choice of its pod, less queueing",
}


class RequestMetrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        registry = self.registry = CollectorRegistry()

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"kvfold_{name}", text, labels, registry=registry)

        text = "Requests on forwarded routes; 499 is a client that left before any reply"
        self._requests = cache(counter("requests", text, "model", "status", "reason").labels)
        retries = counter("retries", "Attempts that followed a failed one", "kind")
        self.retries = {kind: retries.labels(kind) for kind in get_args(Kind)}
        prefills = counter("remote_prefills", "Requests sent to a prefill pod", "outcome")
        self._prefills = {False: prefills.labels("handed_over"), True: prefills.labels("failed")}
        self._token_counters = [counter(*each, "model", "reported") for each in _TOKENS.items()]
        histogram = partial(Histogram, labelnames=["model"], buckets=_BUCKETS_S, registry=registry)
        self._histograms = [histogram(*each) for each in _TIMES.items()]
        self._times: dict[str, list[Histogram]] = {}  # by model
        self._tokens: dict[tuple[str, bool], list[Counter]] = {}  # and by whether it was reported

    def add_model(self, model: str) -> None:
        """Start its series at zero, so that a rate counts the first requests."""
        if model not in self._times:
            self._times[model] = [each.labels(model) for each in self._histograms]
            for reported in (True, False):
                labels = model, str(reported).lower()
                self._tokens[model, reported] = [c.labels(*labels) for c in self._token_counters]

    def count(self, decision: Decision, *, counts_tokens: bool) -> None:
        model, delivered = decision.model, decision.delivered_tokens
        self._requests(model or "", decision.outcome(), decision.reason or "refused").inc()
        if decision.prefill_pod:
            self._prefills[decision.error == "prefill_failed"].inc()
        if model is None:
            return
        self.add_model(model)
        times = decision.ttft_s, decision.hold_s, decision.routing_s
        for histogram, seconds in zip(self._times[model], times, strict=True):
            if seconds is not None:
                histogram.observe(seconds)
        if counts_tokens:
            tokens = decision.prompt_tokens, decision.available_tokens, decision.predicted_tokens
            counters = self._tokens[model, delivered is not None]
            for counter, amount in zip(counters, (*tokens, delivered), strict=True):
                if amount:
                    counter.inc(amount)
