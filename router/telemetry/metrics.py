"""GET /metrics. Labels are the fleet's names or fixed words, and never a client's text.

Requests are counted in plain numbers, since one thread does it, and all else is read at a scrape.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any, get_args

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from ...indexer.events.sequencer import History
from ..engines.failures import Kind
from ..fleet.pod import Pod
from ..net.errors import Reason
from .decisions import Decision

if TYPE_CHECKING:
    from ..app.gateway import Gateway

_BOUNDS_S = [float(f"{digits}e{power}") for power in range(-4, 2) for digits in (1, 2.5, 5)]
_TOKENS = {
    "prompt": "Prompt tokens of served requests",
    "available": "Of those, cached on the pod that had the most",
    "predicted": "Of those, predicted as cached on the chosen pod",
    "delivered": "Of those, reported as cached by the engine",
}
_TIMES = {
    "ttft": "From a streamed request's last byte to its first token",
    "hold": "That a request waited for a busy pod",
    "routing": "From a request's last byte to the choice of its pod, less holding",
}
_POD_GAUGES = {
    "healthy": "Whether it gets traffic",
    "subscribed": "Whether its event socket is connected",
    "in_flight": "Requests open there",
    "shared_in_flight": "Requests that other replicas have open there",
}
_POD_COUNTERS = {
    "received_events": "KV events",
    "stored_blocks": "Blocks that events stored",
    "removed_blocks": "Blocks that events removed",
    "gaps": "Gaps in its events that could not be filled",
    "restarts": "Restarts that were seen or could not be ruled out",
    "orphans": "Stores of blocks whose prefix was unknown",
    "malformed_batches": "Batches that could not be read",
    "ignored_events": "Events of unknown type, absurd, or past a limit",
    "dropped_blocks": "Blocks forgotten to keep to max_blocks_per_pod",
}
_Samples = Iterable[tuple[Sequence[object], float]]


class _Histogram:
    def __init__(self) -> None:
        self.counts = [0] * (len(_BOUNDS_S) + 1)
        self.sum = 0.0

    def observe(self, seconds: float | None) -> None:
        if seconds is not None:
            self.counts[bisect_left(_BOUNDS_S, seconds)] += 1
            self.sum += seconds


class _Served:
    """One model's requests."""

    def __init__(self) -> None:
        self.tokens = {reported: [0] * len(_TOKENS) for reported in (True, False)}
        self.ttft, self.hold, self.routing = _Histogram(), _Histogram(), _Histogram()


class Metrics:
    def __init__(self) -> None:
        self._requests: Counter[tuple[object, ...]] = Counter()
        self._prefills = Counter(handed_over=0, failed=0)
        self.retries = Counter(dict.fromkeys(get_args(Kind), 0))
        self._served: dict[str, _Served] = defaultdict(_Served)

    def count(self, decision: Decision) -> None:
        self._requests[decision.model or "", decision.outcome(), decision.reason or "refused"] += 1
        if decision.prefill_pod:
            self._prefills["failed" if decision.error == "prefill_failed" else "handed_over"] += 1
        if decision.model is not None:
            served = self._served[decision.model]
            served.routing.observe(decision.routing_s)
            served.hold.observe(decision.hold_s)
            served.ttft.observe(decision.ttft_s)

    def count_tokens(self, decision: Decision) -> None:
        sums = self._served[decision.model or ""].tokens[decision.delivered_tokens is not None]
        sums[0] += decision.prompt_tokens
        sums[1] += decision.available_tokens
        sums[2] += decision.predicted_tokens
        sums[3] += decision.delivered_tokens or 0

    def families(self, gateway: "Gateway") -> list[Metric]:
        pods = gateway.fleet.describe()
        for model in {pod["model"] for pod in pods if pod["model"]} - self._served.keys():
            self._served[model] = _Served()  # so that a rate starts from zero
        text = "Room that the bodies of requests take"
        return [
            *self._of_requests(),
            GaugeMetricFamily("kvfold_buffered_bytes", text, gateway.buffers.used),
            *_of_status(gateway.describe()),
            *_of_pods(pods),
            *_of_failures(gateway.fleet.pods.values()),
        ]

    def _of_requests(self) -> Iterator[Metric]:
        text = "Requests on forwarded routes; 499 is a client that left before any reply"
        yield _counter("requests", text, ["model", "status", "reason"], self._requests.items())
        retries = (([kind], count) for kind, count in self.retries.items())
        yield _counter("retries", "Attempts that followed a failed one", ["kind"], retries)
        prefills = (([outcome], count) for outcome, count in self._prefills.items())
        yield _counter("remote_prefills", "Requests sent to a prefill pod", ["outcome"], prefills)
        for place, (name, text) in enumerate(_TOKENS.items()):
            samples = (
                ((model, str(reported).lower()), sums[place])
                for model, served in self._served.items()
                for reported, sums in served.tokens.items()
            )
            yield _counter(f"{name}_tokens", text, ["model", "reported"], samples)
        for name, text in _TIMES.items():
            family = HistogramMetricFamily(f"kvfold_{name}_seconds", text, labels=["model"])
            for model, served in self._served.items():
                times: _Histogram = getattr(served, name)
                bounds = [*map(str, _BOUNDS_S), "+Inf"]
                buckets = list(zip(bounds, accumulate(times.counts), strict=True))
                family.add_metric([model], buckets, times.sum)
            yield family


def _of_status(status: Mapping[str, Any]) -> Iterator[Metric]:
    yield GaugeMetricFamily("kvfold_held_requests", "Requests that wait for a pod", status["held"])
    for name, text in {
        "fallbacks": "Requests that could not be tokenized here",
        "unrendered": "Of those, the ones that no pod tokenized either",
    }.items():
        counts = status["rendering"][name]
        samples = (([reason], counts.get(reason, 0)) for reason in get_args(Reason))
        yield _counter(name, text, ["reason"], samples)
    parts = (name for name in ("kubernetes", "replicas") if name in status)
    working = (([name], not status[name]["problem"]) for name in parts)
    yield _gauge("connected", "Whether the API server, or Valkey, answers", ["part"], working)
    if snapshot := status["snapshot"]:
        text = "Whether the last snapshot could be written"
        yield GaugeMetricFamily("kvfold_snapshot_up", text, not snapshot["problem"])
        text = "Snapshots that could not be written"
        yield CounterMetricFamily("kvfold_snapshot_failures", text, snapshot["failures"])
    if recording := status["recording"]:
        for name, text, value in (
            ("up", "Whether records are being kept", not recording["problem"]),
            ("behind_seconds", "The age of the oldest record not on disk", recording["behind_s"]),
        ):
            yield GaugeMetricFamily(f"kvfold_recording_{name}", text, value)
        for name, text in {"written_bytes": "Bytes written", "losses": "Holes in the log"}.items():
            yield CounterMetricFamily(f"kvfold_recording_{name}", text, recording[name])


def _of_pods(entries: list[dict[str, Any]]) -> Iterator[Metric]:
    """From the entries of GET /kv/v1/pods."""
    pods = {(pod["name"], pod["dp_rank"]): pod for pod in entries}.items()
    labels = ["pod", "dp_rank"]
    for name, text in _POD_GAUGES.items():
        yield _gauge(f"pod_{name}", text, labels, ((key, pod[name]) for key, pod in pods))
    for name, text in _POD_COUNTERS.items():
        yield _counter(f"pod_{name}", text, labels, ((key, pod[name]) for key, pod in pods))
    yield _gauge(
        "pod_history",
        "1 for the state of its index",
        [*labels, "state"],
        (((*key, state), pod["history"] == state) for key, pod in pods for state in History),
    )
    yield _gauge(
        "pod_blocks",
        "Blocks that it holds, by tier",
        [*labels, "medium"],
        (((*key, m), n) for key, pod in pods for m, n in ({"GPU": 0} | pod["blocks"]).items()),
    )
    yield _gauge(
        "pod_shared_blocks",
        "Blocks that its shared cache tier holds for its model",
        labels,
        ((key, pod["tier"]["blocks"]) for key, pod in pods if pod["tier"]),
    )
    yield _gauge(
        "pod_tier_subscribed",
        "Whether its shared cache tier answers",
        labels,
        ((key, pod["tier"]["subscribed"]) for key, pod in pods if pod["tier"]),
    )
    yield _counter(
        "pod_checks",
        "Predictions, against the engine's cached_tokens",
        [*labels, "verdict"],
        (((*key, v), pod["checks"][v]) for key, pod in pods for v in ("agreed", "over", "under")),
    )


def _of_failures(pods: Iterable[Pod]) -> Iterator[Metric]:
    each = [((p.name, rank), p.engines[rank].outcomes) for p in pods for rank in p.targets]
    labels = ["pod", "dp_rank"]
    ejections = ((key, outcomes.ejections) for key, outcomes in each)
    yield _counter("pod_ejections", "Times that it was ejected as an outlier", labels, ejections)
    failures = (
        ((*key, kind), count)
        for key, outcomes in each
        for kind, count in {"error": 0, "stalled": 0, **outcomes.failures}.items()
    )
    yield _counter("pod_failures", "Attempts that failed there", [*labels, "kind"], failures)


def _counter(name: str, text: str, labels: list[str], samples: _Samples) -> Metric:
    return _filled(CounterMetricFamily(f"kvfold_{name}", text, labels=labels), samples)


def _gauge(name: str, text: str, labels: list[str], samples: _Samples) -> Metric:
    return _filled(GaugeMetricFamily(f"kvfold_{name}", text, labels=labels), samples)


def _filled(family: CounterMetricFamily | GaugeMetricFamily, samples: _Samples) -> Metric:
    for labels, value in samples:
        family.add_metric(list(map(str, labels)), value)
    return family
