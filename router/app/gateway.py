"""What a running kvfold holds."""

import logging
import time
from collections.abc import Callable
from typing import Any

from starlette.responses import Response
from starlette.types import Scope

from ...config import ConfigError, Settings
from ...indexer import PrefixIndex
from ...indexer.storage.recorder import Recorder
from ...indexer.storage.snapshot_store import SnapshotStore
from ..auth.client_keys import ClientKeys
from ..auth.cors import Cors
from ..fleet.fleet import Fleet
from ..fleet.response_owners import ResponseOwners
from ..net.buffers import Buffers
from ..net.errors import ApiError
from ..net.upstream import Pool
from ..rendering.renderer import Renderer
from ..routing.dispatcher import Dispatcher
from ..scheduling.scheduler import Scheduler
from ..telemetry.telemetry import Telemetry

log = logging.getLogger(__name__)

RELOADED = ("pods", "pod_api_key", "medium_weights")


class Gateway:
    def __init__(
        self,
        settings: Settings,
        pool: Pool,
        admin_key: str,
        keeper: SnapshotStore | None = None,
        recorder: Recorder | None = None,
        index: PrefixIndex | None = None,
    ) -> None:
        self.settings = settings
        self.pool = pool
        self.admin_key = admin_key
        self._keeper = keeper
        most_bytes = max(settings.max_buffered_bytes, settings.max_body_bytes)
        self.buffers = Buffers(most_bytes, settings.client_timeout_s)
        self.index = index or PrefixIndex(
            settings.medium_weights,
            max_blocks_per_pod=settings.max_blocks_per_pod,
            seed=keeper.seed if keeper else None,
        )
        self.policy = Scheduler(
            self.index, max_hold_s=settings.max_hold_s, max_held=settings.max_held_requests
        )
        self.dispatcher = Dispatcher(self.policy)
        self.renderer = Renderer(settings, pool)
        self.monitor = Telemetry(recorder, logs_requests=settings.log_requests)
        self.fleet = Fleet(
            self.index, self.policy, pool, self.renderer.prepare_for, keeper, recorder
        )
        self.fleet.api_key = settings.pod_api_key
        self.homes = ResponseOwners(self.fleet.pods, pool)
        self.client_keys = ClientKeys(self.fleet, pool)
        self.cors = Cors(self.fleet, pool)
        self.parts: dict[str, Callable[[], Any]] = {}  # the status of those in cluster/ that run

    def describe(self) -> dict[str, Any]:
        """The reply to GET /kv/v1/status."""
        recorder = self.monitor.recorder
        return {
            "held": len(self.policy.held),
            "rendering": self.renderer.describe(),
            "recording": recorder.describe() if recorder else None,
            "snapshot": self._keeper.describe() if self._keeper else None,
            **{name: describe() for name, describe in self.parts.items()},
        }

    async def refusal(self, error: ApiError, scope: Scope) -> Response:
        """kvfold's own error on a route of the pods', in that API's shape."""
        response = error.response(scope["path"])
        response.raw_headers += await self.cors.headers_for(scope)
        return response

    def not_started(self) -> str | None:
        """What it is still waiting for, short of a healthy pod."""
        if "kubernetes" in self.parts and not (status := self.parts["kubernetes"]())["lists"]:
            return str(status["problem"])
        return self.renderer.not_ready()

    def history(self) -> dict[str, Any]:
        return self.monitor.activity.history(time.time())

    def check_is_live(self) -> None:
        """Raises `ApiError` if its pods are not to be added, removed or sent requests."""

    async def reload(self, settings: Settings) -> None:
        """Take over what is in `RELOADED`. Pods that were posted stay."""
        old = self.settings
        if old.pods and "pods" not in settings.model_fields_set:  # as when it is half written
            raise ConfigError("the settings have no `pods`; to remove them all, write `pods: []`")
        self.settings = old.model_copy(update={key: getattr(settings, key) for key in RELOADED})
        self.index.set_weights(settings.medium_weights)
        self.fleet.api_key = settings.pod_api_key
        await self.fleet.replace([pod.name for pod in old.pods], settings.pods)
        for key, value in settings:
            if value != getattr(self.settings, key):
                log.warning("a new `%s` takes effect only after a restart", key)
