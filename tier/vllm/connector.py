"""vLLM's hooks, each passed to the side that it belongs to. With prefix caching off, to neither."""

import logging

import torch
from vllm.config import KVTransferConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from ..planner import BlockIds
from . import engine
from .messages import Handshake, Plan, Stored
from .scheduler import SchedulerSide
from .worker import WorkerSide

log = logging.getLogger(__name__)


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
        self._is_on = vllm_config.cache_config.enable_prefix_caching
        engine.key_of(vllm_config)
        if self._is_on:
            engine.refuse_unsupported(vllm_config)
            engine.groups_of(kv_cache_config)
        else:
            log.warning("prefix caching is off, so nothing goes to the tier or comes from it")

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
        if self._worker:
            self._worker.mover.close()
        if self._scheduler:
            self._scheduler.client.close()
        self._worker = self._scheduler = None

    # In the scheduler

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: dict[tuple[int, int], Handshake]
    ) -> None:
        namespaces = {each.namespace.digest: each.namespace for each in metadata.values()}
        if len(namespaces) > 1:
            raise engine.Unsupported("workers that differ in their weights or their pages")
        for namespace in namespaces.values():
            pool = self._kv_cache_manager.block_pool
            self._scheduler = SchedulerSide(self._vllm_config, namespace, pool)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int, bool]:
        """Loads are asynchronous, as vLLM can recover only those on a hybrid model."""
        extra = self._scheduler.match(request, num_computed_tokens) if self._scheduler else 0
        return extra, extra > 0

    def update_state_after_alloc(
        self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int
    ) -> None:
        if self._scheduler and num_external_tokens:
            self._scheduler.load(request, blocks.get_block_ids(), num_external_tokens)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> Plan:
        return self._scheduler.plan(scheduler_output) if self._scheduler else Plan()

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        if self._scheduler:
            stored = connector_output.kv_connector_worker_meta
            self._scheduler.note(
                connector_output.failed_recving or (), stored.jobs if stored else ()
            )

    def request_finished_all_groups(
        self, request: Request, block_ids: BlockIds
    ) -> tuple[bool, None]:
        if self._scheduler:
            self._scheduler.forget(request)
        return False, None

    def has_pending_push_work(self) -> bool:
        """An idle engine must step on until it has heard that its stores are done."""
        return bool(self._scheduler and self._scheduler.held)

    def has_pending_block_frees(self) -> bool:
        return self.has_pending_push_work()

    def reset_cache(self) -> bool:
        """Never a failure, or an engine could not sleep or pause while the server is away."""
        if self._scheduler:
            self._scheduler.client.clear()
        return True

    # In a worker

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        if self._is_on:
            self.shutdown()
            self._worker = WorkerSide(self._vllm_config, self._kv_cache_config, kv_caches)

    def get_handshake_metadata(self) -> Handshake | None:
        return Handshake(self._worker.namespace) if self._worker else None

    def start_load_kv(self, forward_context: object, **kwargs: object) -> None:
        if self._worker:
            self._worker.start(Plan(loads=self._get_connector_metadata().loads))

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(self, layer_name: str, *args: object, **kwargs: object) -> None:
        pass

    def wait_for_save(self) -> None:
        if self._worker:
            self._worker.start(Plan(stores=self._get_connector_metadata().stores))

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        if not self._worker:
            return KVConnectorTransferResults()
        loaded, failed, stored = self._worker.mover.take_outcomes()
        self._stored += stored
        return KVConnectorTransferResults(finished_recving=loaded, failed_recving=failed)

    def build_connector_worker_meta(self) -> Stored | None:
        stored, self._stored = self._stored, []
        return Stored(stored) if stored else None
