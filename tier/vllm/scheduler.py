"""The connector in the scheduler: it plans the copies, and keeps their blocks from being reused."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator

from vllm.config import VllmConfig
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from ..layout import Namespace
from ..planner import BlockIds, Planner, Progress, State, blocks_in
from . import engine
from .messages import Plan

MOST_HELD = 0.5  # of the engine's blocks; past it stores wait, so that a slow tier stalls nothing


class SchedulerSide:
    def __init__(self, config: VllmConfig, namespace: Namespace, pool: BlockPool) -> None:
        self.client = engine.connect(config, namespace)
        self.held: dict[int, list[int]] = {}  # the blocks of each store that is under way
        self._namespace, self._pool = namespace, pool
        self._planner = Planner(self.client)
        self._requests: dict[str, tuple[Request, Progress]] = {}
        self._plan = Plan()
        self._jobs = itertools.count()
        self._reports: Counter[int] = Counter()

    def match(self, request: Request, local: int) -> int:
        if request.request_id not in self._requests:
            chunks = engine.InChunks(request, self._namespace, self._pool.hash_block_size)
            self._requests[request.request_id] = request, Progress(chunks)
        return self._planner.match(self._requests[request.request_id][1], local)

    def load(self, request: Request, block_ids: BlockIds, external: int) -> None:
        _, progress = self._requests[request.request_id]
        self._plan.loads[request.request_id] = self._planner.load(progress, block_ids, external)

    def plan(self, step: SchedulerOutput) -> Plan:
        plan, self._plan = self._plan, Plan()
        if sum(map(len, self.held.values())) > MOST_HELD * self._pool.num_gpu_blocks:
            return plan
        tables, scheduled = step.kv_connector_block_state, step.num_scheduled_tokens
        for name in scheduled | tables.boundary_state_offloads:
            if name not in self._requests:
                continue
            request, progress = self._requests[name]
            computed = request.num_computed_tokens + scheduled.get(name, 0)
            states = list(self._kept_states(progress, tables.boundary_state_offloads.get(name, ())))
            if not (states or self._planner.is_due(progress, computed)):
                continue
            if store := self._planner.store(progress, tables.get_block_ids(name), computed, states):
                job = next(self._jobs)
                plan.stores[job], self.held[job] = store, blocks_in(store.pieces)
                self._pool.touch([self._pool.blocks[block] for block in self.held[job]])
        return plan

    def note(self, failed_loads: Iterable[str], stored: Iterable[int]) -> None:
        for name in self._requests.keys() & failed_loads:
            self._requests[name][1].has_failed = True
        for job in stored:
            self._reports[job] += 1
            if self._reports[job] == self._namespace.world_size:
                del self._reports[job]
                blocks = reversed(self.held.pop(job))  # as the engine frees them: the last first
                self._pool.free_blocks([self._pool.blocks[block] for block in blocks])

    def forget(self, request: Request) -> None:
        self._requests.pop(request.request_id, None)

    def _kept_states(
        self, progress: Progress, offers: Iterable[tuple[int, int, int]]
    ) -> Iterator[State]:
        """Those at a chunk's end whose block the engine has under that chunk's hash."""
        for state in map(State._make, offers):
            chunks, rest = divmod(state.tokens, self._namespace.block_size)
            cached_as = self._pool.blocks[state.block].block_hash
            if cached_as is not None and not rest:
                own = progress.request.hashes(chunks - 1, chunks)
                if own == [kv_cache_utils.get_block_hash(cached_as)]:
                    yield state
