"""GET /metrics: the counts of requests, and the state of the parts as it is at a scrape."""

import asyncio
from collections.abc import Iterable, Iterator, Sequence
from importlib.metadata import version
from types import SimpleNamespace
from typing import Annotated, Any, get_args

from fastapi import APIRouter, Response
from msgspec import UNSET
from prometheus_client import (
    CollectorRegistry,
    GCCollector,
    Metric,
    PlatformCollector,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from ...indexer.events.sequencer import History
from ..fleet.eligibility import engines_of
from ..fleet.pod import Engine, PodStatus
from ..net.buffers import Buffers
from ..rendering.errors import FallbackReason
from ..routing.router import Router
from ..telemetry.metrics import RequestMetrics
from ..telemetry.token_classes import TokenClasses
from .rest import TheFleet, part
from .status import Status, TheReporter

_TOKENS = {
    "prompt": "Prompt tokens of served requests",
    "available": "Of those, cached on the pod that had the most",
    "predicted": "Of those, predicted as cached on the chosen pod",
    "delivered": "Of those, reported as cached by the engine",
}
_POD_GAUGES = {
    "healthy": "Whether it gets traffic, or would without its cordon",
    "cordoned": "Whether it is cordoned, and so gets no new requests",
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
_BACKLOG = "How long one pod would take over the work that waits here and in the pods"
_POD = ["pod", "dp_rank"]
_Samples = Iterable[tuple[Sequence[object], float]]
_VERSION = version("kvfold")
_PROCESS = CollectorRegistry()
for _collector in (ProcessCollector, PlatformCollector, GCCollector):
    _collector(registry=_PROCESS)

routes = APIRouter()


@routes.get("/metrics")
async def metrics(
    fleet: TheFleet,
    reporter: TheReporter,
    router: Annotated[Router, part("router")],
    buffers: Annotated[Buffers, part("buffers")],
    requests: Annotated[RequestMetrics, part("metrics")],
) -> Response:
    """For Prometheus."""
    pods = fleet.status()
    for model in {pod.model for pod in pods if pod.model}:
        requests.add_model(model)
    backlogs = (([model], seconds) for model, seconds in router.backlog_seconds().items())
    status = reporter.status()
    buffered = buffers.used + (0 if status.workers is UNSET else status.workers.buffered_bytes)
    families = [
        _gauge("build_info", "1, with the release", [([_VERSION], 1)], ["version"]),
        *_of_requests(requests),
        _gauge("buffered_bytes", "Memory that the bodies of requests take", buffered),
        _gauge("backlog_seconds", _BACKLOG, backlogs, ["model"]),
        *_of_status(status),
        *_of_pods(pods),
        *_of_failures(engines_of(fleet.pods.values())),
    ]
    collector: Any = SimpleNamespace(collect=lambda: [*families, *_PROCESS.collect()])
    page = await asyncio.to_thread(generate_latest, collector)  # a large fleet's takes a while
    return Response(page, media_type="text/plain; version=0.0.4")


def _of_requests(counts: RequestMetrics) -> Iterator[Metric]:
    text = "Requests on forwarded routes; 499 is a client that left before any reply"
    yield _counter("requests", text, counts.requests.items(), ["model", "status", "reason"])
    retries = (([kind], count) for kind, count in counts.retries.items())
    yield _counter("retries", "Attempts that followed a failed one", retries, ["kind"])
    prefills = (([outcome], count) for outcome, count in counts.prefills.items())
    yield _counter("remote_prefills", "Requests sent to a prefill pod", prefills, ["outcome"])
    for place, (name, text) in enumerate(_TOKENS.items()):
        tokens = (((m, str(r).lower()), sums[place]) for (m, r), sums in counts.tokens.items())
        yield _counter(f"{name}_tokens", text, tokens, ["model", "reported"])
    named = (
        (m, zip(TokenClasses._fields, sums, strict=True)) for m, sums in counts.classes.items()
    )
    classes = (((model, name), count) for model, sums in named for name, count in sums)
    text = "Prompt tokens of served requests, by whether they hit or why they missed"
    yield _counter("classified_tokens", text, classes, ["model", "class"])
    yield from counts.collect()


def _of_status(status: Status) -> Iterator[Metric]:
    yield _gauge("held_requests", "Requests that wait for a pod", status.held)
    for name, text, counts in (
        ("fallbacks", "Requests that could not be tokenized here", status.rendering.fallbacks),
        ("unrendered", "Of those, the ones that no pod tokenized", status.rendering.unrendered),
    ):
        samples = (([reason], counts.get(reason, 0)) for reason in get_args(FallbackReason))
        yield _counter(name, text, samples, ["reason"])
    parts = {"kubernetes": status.kubernetes, "replicas": status.replicas}
    working = (([name], not each.problem) for name, each in parts.items() if each is not UNSET)
    yield _gauge("connected", "Whether the API server, or Valkey, answers", working, ["part"])
    if (workers := status.workers) is not UNSET:
        yield _gauge("workers", "Worker processes that serve", len(workers.pids))
        yield _counter("worker_restarts", "Workers that ended, and were replaced", workers.replaced)
        yield _counter("worker_cpu_seconds", "CPU time of all workers", workers.cpu_s)
    if (reload := status.reload) is not UNSET:
        text = "Whether the last reload of the settings succeeded, or there has been none"
        yield _gauge("last_reload_successful", text, not reload.problem)
        yield _counter("reload_failures", "Reloads that changed nothing", reload.failures)
    if snapshot := status.snapshot:
        yield _gauge("snapshot_up", "Whether the last snapshot was written", not snapshot.problem)
        yield _counter("snapshot_failures", "Snapshots that were not written", snapshot.failures)
    if recording := status.recording:
        yield _gauge("recording_up", "Whether records are being kept", not recording.problem)
        text = "The age of the oldest record not on disk"
        yield _gauge("recording_behind_seconds", text, recording.behind_s)
        yield _counter("recording_written_bytes", "Bytes written", recording.written_bytes)
        yield _counter("recording_losses", "Holes in the log", recording.losses)


def _of_pods(entries: list[PodStatus]) -> Iterator[Metric]:
    pods = [((pod.name, pod.dp_rank), pod) for pod in entries]
    for family, fields in ((_gauge, _POD_GAUGES), (_counter, _POD_COUNTERS)):
        for name, text in fields.items():
            samples = ((key, getattr(pod, name)) for key, pod in pods)
            yield family(f"pod_{name}", text, samples, _POD)
    states = (((*key, state), pod.history == state) for key, pod in pods for state in History)
    yield _gauge("pod_history", "1 for the state of its index", states, [*_POD, "state"])
    blocks = (((*key, m), n) for key, pod in pods for m, n in ({"GPU": 0} | pod.blocks).items())
    yield _gauge("pod_blocks", "Blocks that it has, by medium", blocks, [*_POD, "medium"])
    tiers = [(key, pod.tier) for key, pod in pods if pod.tier]
    text = "Blocks that its shared cache tier has for its model"
    yield _gauge("pod_shared_blocks", text, ((key, tier.blocks) for key, tier in tiers), _POD)
    text = "Whether its shared cache tier answers"
    yield _gauge("pod_tier_subscribed", text, ((key, tier.subscribed) for key, tier in tiers), _POD)
    verdicts, text = ("agreed", "over", "under"), "Predictions, against the engine's cached_tokens"
    checks = (((*key, v), getattr(pod.checks, v)) for key, pod in pods for v in verdicts)
    yield _counter("pod_checks", text, checks, [*_POD, "verdict"])


def _of_failures(engines: list[Engine]) -> Iterator[Metric]:
    ejections = (((each.name, each.dp_rank), each.failure_stats.ejections) for each in engines)
    yield _counter("pod_ejections", "Times that it was ejected as an outlier", ejections, _POD)
    failures = (
        ((each.name, each.dp_rank, kind), count)
        for each in engines
        for kind, count in {"error": 0, "stalled": 0, **each.failure_stats.failures}.items()
    )
    yield _counter("pod_failures", "Attempts that failed there", failures, [*_POD, "kind"])


def _counter(name: str, text: str, samples: _Samples | float, labels: Sequence[str] = ()) -> Metric:
    return _filled(CounterMetricFamily(f"kvfold_{name}", text, labels=labels), samples)


def _gauge(name: str, text: str, samples: _Samples | float, labels: Sequence[str] = ()) -> Metric:
    return _filled(GaugeMetricFamily(f"kvfold_{name}", text, labels=labels), samples)


def _filled(family: CounterMetricFamily | GaugeMetricFamily, samples: _Samples | float) -> Metric:
    for labels, value in samples if isinstance(samples, Iterable) else [((), samples)]:
        family.add_metric(list(map(str, labels)), value)
    return family
