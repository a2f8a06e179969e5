"""Passes each of vLLM's hooks to the scheduler's or the worker's side, if the tier is in use."""

import contextlib
import logging
import weakref
from collections.abc import Iterator

import torch
from prometheus_client import Gauge
from vllm.config import KVTransferConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from ..planner import BlockIds
from ..pod_gauges import PodGauges
from ..weights import FilesChanged
from . import engine, release
from .faults import suppress_and_log
from .identity import Unshareable
from .messages import Handshake, Plan, Stored
from .scheduler import SchedulerSide
from .worker import WorkerSide

log = logging.getLogger(__name__)


@contextlib.contextmanager
def _or_without_the_tier() -> Iterator[None]:
    """Log an error and go on. Only a setting that a tested release cannot serve stops the start."""
    try:
        yield
    except Exception as error:
        if isinstance(error, engine.Unsupported) and not release.is_newer():
            raise
        is_foreseen = isinstance(error, engine.Unsupported | Unshareable | FilesChanged)
        log.warning("running without the tier: %s", error, exc_info=not is_foreseen)


class _Metrics(KVConnectorPromMetrics):
    def observe(self, transfer_stats_data: dict[str, object], engine_idx: int = 0) -> None:
        """The engines send no figures."""


class KvfoldConnector(KVConnectorBase_V1, SupportsHMA):
    _cache_hit_source = CacheHitSource.HOST

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        logging.getLogger("kvfold").parent = logging.getLogger("vllm")  # for its level and format
        self._scheduler: SchedulerSide | None = None
        self._worker: WorkerSide | None = None
        self._stored: list[int] = []
        self._is_on = False
        with _or_without_the_tier():
            engine.key_of(vllm_config)
            if not vllm_config.cache_config.enable_prefix_caching:
                raise Unshareable("prefix caching is off")
            engine.refuse_unsupported(vllm_config)
            engine.groups_of(kv_cache_config)
            self._is_on = True

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @classmethod
    def supports_lookahead_block_hashes(cls, kv_transfer_config: KVTransferConfig) -> bool:
        return True

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: KVTransferConfig) -> bool:
        return True

    def shutdown(self) -> None:
        with suppress_and_log("leaving the tier"):
            if self._worker:
                self._worker.copier.close()
            if self._scheduler:
                self._scheduler.client.close()
        self._worker = self._scheduler = None

    # In the API server

    @classmethod
    def build_prom_metrics(
        cls,
        vllm_config: VllmConfig,
        metric_types: dict[type, type],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> KVConnectorPromMetrics | None:
        """Name the tier in /metrics, unless it is on tcp:// and so may be on another host."""
        with suppress_and_log("naming the tier in /metrics"):
            if (address := engine.address_of(vllm_config)).startswith("ipc://"):
                given = vllm_config, metric_types, labelnames, per_engine_labelvalues
                metrics, instance = _Metrics(*given), vllm_config.kv_transfer_config.engine_id
                engines = len(per_engine_labelvalues)
                gauge = PodGauges(metric_types[Gauge], address, instance, engines)
                weakref.finalize(metrics, gauge.close)
                return metrics
        return None

    # In the scheduler

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: dict[tuple[int, int], Handshake]
    ) -> None:
        """Start the scheduler's side. vLLM repeats this at each wake-up, even during stores."""
        with _or_without_the_tier():
            namespaces = [each.namespace for each in metadata.values()]
            if not namespaces:
                return
            first = self._scheduler.namespace if self._scheduler else namespaces[0]
            if [each.digest for each in namespaces] != [first.digest] * first.world_size:
                if self._scheduler:
                    self._scheduler.client.close()
                raise Unshareable("its workers differ in their weights or their pages")
            if not self._scheduler:
                pool = self._kv_cache_manager.block_pool
                self._scheduler = SchedulerSide(self._vllm_config, first, pool)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        """Return the tier's extra hit. It loads asynchronously, or a hybrid could not recover."""
        extra = self._scheduler.match(request, num_computed_tokens) if self._scheduler else 0
        return extra, bool(extra)  # None, while the tier reads its disk, is to be asked again

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        if self._scheduler and num_external_tokens:
            self._scheduler.load(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Plan:
        return self._scheduler.plan(scheduler_output) if self._scheduler else Plan()

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        if self._scheduler:
            self._scheduler.note(connector_output)

    def request_finished_all_groups(
        self, request: Request, block_ids: BlockIds
    ) -> tuple[bool, None]:
        if self._scheduler:
            self._scheduler.forget(request)
        return False, None

    def has_pending_push_work(self) -> bool:
        """Return whether stores are under way. An idle engine must step until they are done."""
        return bool(self._scheduler and self._scheduler.pinned)

    def has_pending_block_frees(self) -> bool:
        return self.has_pending_push_work()

    def reset_cache(self) -> bool:
        """Empty the tier. It never fails, or an engine could not sleep while the server is away."""
        if self._scheduler:
            with suppress_and_log("emptying the tier"):
                self._scheduler.client.clear()
        return True

    # In a worker

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        if self._is_on:
            self.shutdown()
            with _or_without_the_tier():
                self._worker = WorkerSide(self._vllm_config, self._kv_cache_config, kv_caches)

    def get_handshake_metadata(self) -> Handshake | None:
        return Handshake(self._worker.namespace) if self._worker else None

    def start_load_kv(self, forward_context: object, **kwargs: object) -> None:
        if self._worker:
            plan = self._get_connector_metadata()
            self._worker.start(Plan(loads=plan.loads, adapters=plan.adapters))

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(
        self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: object, **kwargs: object
    ) -> None:
        pass

    def wait_for_save(self) -> None:
        if self._worker:
            plan = self._get_connector_metadata()
            self._worker.start(Plan(stores=plan.stores, adapters=plan.adapters))

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        if not self._worker:
            return KVConnectorTransferResults()
        loaded, failed, stored = self._worker.copier.take_outcomes()
        self._stored += stored
        return KVConnectorTransferResults(finished_recving=loaded, failed_recving=failed)

    def build_connector_worker_meta(self) -> Stored | None:
        stored, self._stored = self._stored, []
        has_left = bool(self._worker and self._worker.leave_if_changed())
        return Stored(stored, has_left) if stored or has_left else None
