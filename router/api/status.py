"""The state of the whole gateway, and the routes for health checks."""

import time
from collections.abc import Callable
from typing import Annotated, Any, Protocol

import msgspec
from fastapi import APIRouter
from msgspec import UNSET, UnsetType

from ...indexer.service.indexer import Indexer
from ...indexer.storage.recorder import RecordingStatus
from ...indexer.storage.snapshot_store import SnapshotStatus
from ..discovery.kubernetes_pods import KubernetesStatus
from ..fleet.eligibility import eligible
from ..net.errors import ApiError
from ..rendering.renderer import RenderingStatus
from ..routing.messages import ReplicasStatus
from ..routing.router import Router
from ..workers.reports import WorkersStatus
from .rest import TheFleet, part

routes = APIRouter()


class ReplayStatus(msgspec.Struct):
    """The moment that a replay shows, among those that it can show."""

    t: float
    start: float
    end: float
    seeking: float | None = None  # the moment that the log is being played up to
    reached: float | None = None  # on the way there
    problem: str | None = None  # why the last moment that was asked for is not shown


class ReloadStatus(msgspec.Struct):
    problem: str | None = None  # with the last reload
    failures: int = 0


class Status(msgspec.Struct):
    """The reply to GET /kv/v1/status. A part that does not run is left out."""

    held: int
    rendering: RenderingStatus
    recording: RecordingStatus | None
    snapshot: SnapshotStatus | None
    workers: WorkersStatus | UnsetType = UNSET
    reload: ReloadStatus | UnsetType = UNSET
    kubernetes: KubernetesStatus | UnsetType = UNSET
    replicas: ReplicasStatus | UnsetType = UNSET
    events_listen: list[str] | UnsetType = UNSET
    picker_port: int | UnsetType = UNSET
    replay: ReplayStatus | UnsetType = UNSET


class Renderers(Protocol):
    """A `Renderer`, or those of all workers."""

    def status(self) -> RenderingStatus: ...

    def not_ready(self) -> str | None: ...


class StatusReporter:
    def __init__(self, router: Router, renderer: Renderers, indexer: Indexer) -> None:
        self.optional: dict[str, Callable[[], Any]] = {}  # by the field of `Status`
        self._router, self.renderer, self._indexer = router, renderer, indexer

    def status(self) -> Status:
        usual = (
            self._router.queue_length(),
            self.renderer.status(),
            *self._indexer.storage_status(),
        )
        return Status(*usual, **{name: get() for name, get in self.optional.items()})

    def not_started(self) -> str | None:
        """What the gateway is still waiting for, other than a healthy pod."""
        kubernetes = self.status().kubernetes
        if kubernetes is not UNSET and not kubernetes.lists:
            return kubernetes.problem
        return self.renderer.not_ready()


TheReporter = Annotated[StatusReporter, part("reporter")]


@routes.get("/health")
async def health() -> dict[str, str]:
    """The process answers."""
    return {"status": "ok"}


@routes.get("/ready")
async def ready(fleet: TheFleet, reporter: TheReporter, needs_pod: bool = True) -> dict[str, str]:
    """A pod is usable, and any tokenizer that the settings name is loaded. Else 503."""
    pods = (pod for pod in fleet.pods.values() if not pod.only_prefills)
    if needs_pod and not eligible(pods, time.monotonic()):
        raise ApiError(503, "no pod is healthy and uncordoned; see GET /kv/v1/pods", "not_ready")
    if reason := reporter.not_started():
        raise ApiError(503, reason, "not_ready")
    return {"status": "ready"}
