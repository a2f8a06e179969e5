"""Usage by tenant and model. Labels are names from the settings or the fleet, never a client's."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import msgspec
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily

from .decisions import CLIENT_LEFT, Decision
from .histograms import Histograms

_BUCKETS_S = [float(f"{digits}e{power}") for power in range(-3, 3) for digits in (1, 2.5, 5)]
_TIMES = {
    "kvfold_tenant_hold_seconds": "That a request waited for a busy pod",
    "kvfold_tenant_ttft_seconds": "From a streamed request's last byte to its first token",
    "kvfold_tenant_time_per_output_token_seconds": "A stream's mean, after its first token",
    "kvfold_tenant_request_seconds": "From a request's last byte to its reply's",
}
_LABELS = ["tenant", "model", "requested_model"]


class Totals(msgspec.Struct):
    """One tenant's use since the gateway started. docs/api.md has the fields."""

    requests: int = 0
    limited_requests: int = 0
    failed_requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    timed_requests: int = 0
    ttft_sum_s: float = 0.0


class UsageMetrics:
    def __init__(self) -> None:
        self.totals: defaultdict[str, Totals] = defaultdict(Totals)
        self._times = Histograms(_TIMES, _LABELS[:2], _BUCKETS_S)
        self._requests: Counter[tuple[str, ...]] = Counter()
        self._tokens: Counter[tuple[str, ...]] = Counter()

    def count(self, decision: Decision) -> None:
        tenant, model = decision.tenant or "", decision.adapter or decision.model or ""
        # A name is a label only once it has been found to mean a model.
        labels = tenant, model, (decision.requested_model or model) if model else ""
        status, totals = decision.outcome() or 0, self.totals[tenant]
        self._requests[*labels, str(status)] += 1
        totals.requests += 1
        totals.limited_requests += status == 429
        totals.failed_requests += status >= 400 and status not in (429, CLIENT_LEFT)
        if not decision.usage:
            return
        cached, output = decision.cached_tokens or 0, decision.output_tokens or 0
        for kind, count in (
            ("prompt", decision.prompt_tokens),
            ("cached", cached),
            ("output", output),
        ):
            self._tokens[*labels, kind, decision.usage] += count
        totals.prompt_tokens += decision.prompt_tokens
        totals.cached_tokens += cached
        totals.output_tokens += output
        totals.timed_requests += decision.ttft_s is not None
        totals.ttft_sum_s += decision.ttft_s or 0.0
        times = (
            decision.hold_s,
            decision.ttft_s,
            decision.time_per_output_token_s(),
            decision.duration_s,
        )
        for histogram, seconds in zip(self._times[tenant, model], times, strict=True):
            if seconds is not None:
                histogram.observe(seconds)

    def collect(self) -> Iterator[Metric]:
        for name, text, more_labels, counts in (
            ("requests", "Requests on forwarded routes", ["status"], self._requests),
            ("tokens", "Prompt, cached and output tokens", ["type", "usage"], self._tokens),
        ):
            family = CounterMetricFamily(
                f"kvfold_tenant_{name}", text, labels=_LABELS + more_labels
            )
            for labels, count in counts.items():
                family.add_metric(labels, count)
            yield family
        yield from self._times.collect()
