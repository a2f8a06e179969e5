"""The connector in the scheduler: it plans the copies, and keeps their blocks from being reused."""

import hashlib
import itertools
import json
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from vllm.config import VllmConfig
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

from ...decoder.tier_rates import PULL_FIELD
from ..layout import Namespace
from ..planner import MambaState, Planner, Progress, blocks_in
from ..rates import Prefill
from . import adapters, engine, identity
from .adapters import Adapter
from .faults import suppress_and_log
from .messages import Plan

MAX_PINNED = 0.5  # of the engine's blocks; past it stores wait, so that a slow tier stalls nothing
_ADDRESS = re.compile(r"[0-9A-Fa-f.:\[\]]{1,47}:[0-9]{1,5}")


class _Tracked(NamedTuple):
    chunks: engine.RequestChunks
    progress: Progress
    adapter: Adapter | None


class SchedulerSide:
    """Plans copies. Whatever fails, a promised load is reported and a pinned block is freed."""

    def __init__(self, config: VllmConfig, namespace: Namespace, pool: BlockPool) -> None:
        self.namespace, self._pool = namespace, pool
        self._adapter_settings = json.dumps(identity.plain(config.lora_config)).encode()
        self.client = engine.connect(config, namespace)
        self.pinned: dict[int, list[int]] = {}  # the blocks of each store that is under way
        self._planner = Planner(self.client)
        self._requests: dict[str, _Tracked] = {}
        self._prefills: dict[str, Prefill] = {}  # of the requests that have no token yet
        self._plan = Plan()
        self._store_ids = itertools.count()
        self._reports: Counter[int] = Counter()

    def match(self, request: Request, local: int) -> int | None:
        with suppress_and_log("a lookup in the tier"):
            if tracked := self._requests.get(request.request_id) or self._track(request):
                return self._planner.match(tracked.progress, local)
        return 0

    def load(self, request: Request, blocks: KVCacheBlocks, external: int) -> None:
        name = request.request_id
        self._plan.loads[name] = None
        with suppress_and_log("planning a load from the tier"):
            _, progress, adapter = self._requests[name]
            if adapter:
                self._plan.adapters[name] = adapter
            self._plan.loads[name] = self._planner.load(progress, blocks.get_block_ids(), external)

    def plan(self, step: SchedulerOutput) -> Plan:
        plan, self._plan = self._plan, Plan()
        with suppress_and_log("timing prefills"):
            self._time_prefills(step)
        with suppress_and_log("planning a step's stores"):
            if sum(map(len, self.pinned.values())) > MAX_PINNED * self._pool.num_gpu_blocks:
                return plan
            offers = step.kv_connector_block_state.boundary_state_offloads
            for name in step.num_scheduled_tokens | offers:
                if name in self._requests:
                    self._add_store(plan, step, name)
        return plan

    def note(self, output: KVConnectorOutput) -> None:
        with suppress_and_log("noting the tier's failed loads"):
            for name in self._requests.keys() & (output.failed_recving or ()):
                self._requests[name].progress.has_failed = True
        with suppress_and_log("noting the tier's stores"):
            if report := output.kv_connector_worker_meta:
                self._release(report.store_ids)
                if report.has_left:
                    self.client.close()

    def forget(self, request: Request) -> None:
        self._requests.pop(request.request_id, None)
        if prefill := self._prefills.pop(request.request_id, None):
            with suppress_and_log("timing prefills"):
                if request.num_output_tokens or request.status == RequestStatus.FINISHED_STOPPED:
                    self._planner.prefill_rate.add(prefill, time.monotonic())

    def _track(self, request: Request) -> _Tracked | None:
        """Start tracking a request, or return None if it cannot use the tier."""
        adapter, salt = None, b""
        if request.lora_request:
            # Files that are still new would be read again for each request.
            adapter = adapters.on_disk(request.lora_request, if_settled=True)
            if adapter.digest is None:
                return None
            salt = hashlib.sha256(adapter.digest + self._adapter_settings).digest()
        chunks = engine.RequestChunks(request, self.namespace, self._pool.hash_block_size, salt)
        progress = Progress(chunks, pull_from=_source_of(request))
        tracked = self._requests[request.request_id] = _Tracked(chunks, progress, adapter)
        self._prefills[request.request_id] = Prefill()
        return tracked

    def _time_prefills(self, step: SchedulerOutput) -> None:
        """Time each prefill from its first step to its first token, to compare the disk with."""
        now = time.monotonic()
        for name, prefill in list(self._prefills.items()):
            request = self._requests[name].chunks.request
            if request.num_output_tokens:
                self._planner.prefill_rate.add(self._prefills.pop(name), now)
            elif request.num_computed_tokens < request.num_prompt_tokens and (
                tokens := step.num_scheduled_tokens.get(name)
            ):
                prefill.add_step(tokens, sum(step.num_scheduled_tokens.values()), now)

    def _add_store(self, plan: Plan, step: SchedulerOutput, name: str) -> None:
        chunks, progress, adapter = self._requests[name]
        tables = step.kv_connector_block_state
        computed = chunks.request.num_computed_tokens + step.num_scheduled_tokens.get(name, 0)
        states = list(self._kept_states(chunks, tables.boundary_state_offloads.get(name, ())))
        if not (states or self._planner.is_due(progress, computed)):
            return
        with suppress_and_log(
            "planning a store to the tier"
        ):  # the step's other requests keep theirs
            if store := self._planner.store(progress, tables.get_block_ids(name), computed, states):
                store_id, blocks = next(self._store_ids), blocks_in(store.chunks)
                self._pool.touch([self._pool.blocks[block] for block in blocks])
                plan.stores[store_id], self.pinned[store_id] = store, blocks
                if adapter:
                    plan.adapters[store_id] = adapter

    def _release(self, stored: Iterable[int]) -> None:
        for store_id in stored:
            self._reports[store_id] += 1
            if self._reports[store_id] == self.namespace.world_size:
                del self._reports[store_id]
                blocks = reversed(
                    self.pinned.pop(store_id)
                )  # as the engine frees them: the last first
                self._pool.free_blocks([self._pool.blocks[block] for block in blocks])

    def _kept_states(
        self, request: engine.RequestChunks, offers: Iterable[tuple[int, int, int]]
    ) -> Iterator[MambaState]:
        """Yield the mamba states at a chunk's end whose block is cached under that chunk's hash."""
        for state in map(MambaState._make, offers):
            chunks, rest = divmod(state.tokens, self.namespace.block_size)
            cached_as = self._pool.blocks[state.block].block_hash
            if cached_as is not None and not rest:
                own = request.block_hashes(chunks - 1, chunks)
                if own == [kv_cache_utils.get_block_hash(cached_as)]:
                    yield state


def _source_of(request: Request) -> str | None:
    """Return the IP:PORT that the request names. Any client can, so the tier checks it too."""
    params = request.kv_transfer_params
    source = params.get(PULL_FIELD) if isinstance(params, dict) else None
    return source if isinstance(source, str) and _ADDRESS.fullmatch(source) else None
