"""A pod for trace simulation: vLLM's scheduling and eviction, with a formula for each step's time.

A block is pinned by running requests, or else idle and evicted least recently used first. A
prompt's tail goes before its head, so every cache holds whole prefixes.
"""

import heapq
import itertools
from bisect import bisect_left
from collections import OrderedDict, deque
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...config import MediumWeights
from ...router.engines.load import Load
from .trace import Request

# Assumed, for an 8B model on an H100.
STEP_TOKENS = 8192
STEP_S = 6e-3
TOKEN_S = 25e-6  # prefilled or decoded
PREFILL_PAIR_S = 1e-9  # for each query and key
DECODE_CONTEXT_S = 45e-9  # for each token that a decoding request attends to
TIER_LOAD_S = 5e-6  # for each token: 128 KiB at about 25 GB/s
SEND_S = 3e-3  # from the gateway to the pod's queue
CPU_WEIGHT = MediumWeights().CPU

_UNSHARED = itertools.count(-1, -1)  # numbers for the blocks of replies that no prompt repeats


class Speeds(NamedTuple):
    """How pods differ from the assumed ones."""

    prefill: float = 1.0  # these two multiply the times
    decode: float = 1.0
    send_s: float = SEND_S


def prefill_s(start: int, end: int) -> float:
    return (end - start) * (TOKEN_S + PREFILL_PAIR_S * (start + end) / 2)


def step_s(batch: int, context_tokens: float) -> float:
    return STEP_S + TOKEN_S * batch + DECODE_CONTEXT_S * context_tokens


def blocks_needed(request: Request) -> int:
    return -(-(request.prompt_tokens + request.output_tokens) // request.block_size)


def tokens_needed(request: Request) -> int:
    return blocks_needed(request) * request.block_size


def reply_blocks(request: Request) -> int:
    """Return how many blocks its output completes. The last token is never fed to the model."""
    computed = request.prompt_tokens + request.output_tokens - 1
    return computed // request.block_size - len(request.blocks)


def hit_tokens(request: Request, cache: Container[int]) -> int:
    """The last token is always computed."""
    size = request.block_size
    most = (request.prompt_tokens - 1) // size
    return size * bisect_left(request.blocks, True, 0, most, key=lambda b: b not in cache)


class AnnouncedHit(NamedTuple):
    """What an exact index would say, going by the events that have reached it."""

    pod: object
    hit_tokens: int
    by_medium: dict[str, int]
    score: float


@dataclass(eq=False)
class Job:
    """A request on its way."""

    request: Request
    cached: int = 0
    computed: int = 0  # prompt tokens, cached ones included, as of the last step's end
    first_token_at: float = 0.0
    finished_at: float = 0.0


@dataclass(eq=False)
class Cache:
    """Idle blocks, oldest first, and what the gateway has heard of all blocks."""

    capacity: int
    idle: OrderedDict[int, None] = field(default_factory=OrderedDict)
    announced: set[int] = field(default_factory=set)

    def touch(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):
            self.idle[block] = None
            self.idle.move_to_end(block)

    def warm(self, blocks: Sequence[int]) -> None:
        self.touch(blocks)
        self.announced.update(blocks)
        self.announced.difference_update(self.evict())

    def evict(self, in_use: int = 0) -> list[int]:
        excess = len(self.idle) + in_use - self.capacity
        return [self.idle.popitem(last=False)[0] for _ in range(excess)]


@dataclass
class Step:
    """One engine step, or a run of steps that only decode."""

    start: float
    count: int = 1
    prefill_s: float = 0.0
    chunks: list[tuple[Job, int]] = field(default_factory=list)  # each with where it ends
    events: list[tuple[Cache, list[int], Sequence[int]]] = field(default_factory=list)  # out, in
    first_tokens: list[Job] = field(default_factory=list)
    finished: list[Job] = field(default_factory=list)

    def announce(self) -> None:
        for cache, removed, stored in self.events:
            cache.announced.difference_update(removed)
            cache.announced.update(stored)


class TimedPod:
    """Of a model with full attention alone."""

    def __init__(self, tokens: int, block_size: int, tier: Cache | None, speeds: Speeds) -> None:
        self.gpu = Cache(tokens // block_size)
        self.tier = tier
        self._block_size, self._speeds = block_size, speeds
        self.waiting: deque[Job] = deque()
        self.step: Step | None = None
        self._pins: dict[int, int] = {}
        self._private_blocks = 0  # reserved for outputs and partial blocks
        self._prefilling: Job | None = None  # that the last step left unfinished
        self._decoding: list[tuple[int, int, Job]] = []  # a heap, by last step
        self._context_tokens = 0
        self._steps = 0

    def __contains__(self, block: object) -> bool:
        return block in self._pins or block in self.gpu.idle

    @property
    def used_blocks(self) -> int:
        return len(self._pins) + self._private_blocks

    @property
    def requests(self) -> int:
        chunks = len(self.step.chunks) if self.step else 0
        return len(self.waiting) + chunks + len(self._decoding)

    def load(self) -> Load:
        used, tokens = self.used_blocks / self.gpu.capacity, self.gpu.capacity * self._block_size
        return Load(self.requests, len(self.waiting), used, tokens)

    def announced_hit(self, request: Request, key: object = None) -> AnnouncedHit:
        gpu = self._announced_on_gpu(request)
        cpu = max(0, hit_tokens(request, self.tier.announced) - gpu) if self.tier else 0
        return AnnouncedHit(key, gpu + cpu, {"GPU": gpu, "CPU": cpu}, gpu + CPU_WEIGHT * cpu)

    def warm(self, blocks: Sequence[int]) -> None:
        """Cache the blocks before the first request."""
        self._warm_gpu(blocks)
        if self.tier:
            self.tier.warm(blocks)

    def ends_at(self, step: Step, count: int) -> float:
        batch = len(self._decoding)
        context = self._context_tokens + batch * (count - 1) / 2
        return step.start + step.prefill_s + count * (self._speeds.decode * step_s(batch, context))

    def interrupt(self, step: Step, now: float) -> None:
        """Cut a run of steps short after the one in progress."""
        step.count = bisect_left(range(step.count), now, 1, key=lambda n: self.ends_at(step, n))

    def begin(self, now: float) -> Step | None:
        """Decodes take their token each, and prompts the rest, first come first served."""
        step = Step(now)
        budget = STEP_TOKENS - len(self._decoding)
        while budget > 0 and (job := self._prefilling or self._admit(step)):
            end = min(job.computed + budget, job.request.prompt_tokens)
            self._prefilling = job if end < job.request.prompt_tokens else None
            budget -= end - job.computed
            step.prefill_s += self._speeds.prefill * prefill_s(job.computed, end)
            step.chunks.append((job, end))
            self._compute(job, end, step)
        if not step.chunks and self._decoding:
            step.count = self._decoding[0][0] - self._steps
        self.step = step if step.chunks or self._decoding else None
        return self.step

    def end(self, step: Step, now: float) -> None:
        self._steps += step.count
        self._context_tokens += step.count * len(self._decoding)
        for job, end in step.chunks:
            job.computed = end
            if end == job.request.prompt_tokens:
                job.first_token_at = now
                self._start_decoding(job, step)
        while self._decoding and self._decoding[0][0] <= self._steps:
            job = heapq.heappop(self._decoding)[-1]
            job.finished_at = now
            self._release(job, step)
            step.finished.append(job)
        self.step = None

    def _admit(self, step: Step) -> Job | None:
        if not self.waiting or (on_gpu := self._reserve(self.waiting[0], step)) is None:
            return None
        job = self.waiting.popleft()
        loaded = max(0, hit_tokens(job.request, self.tier.idle) - on_gpu) if self.tier else 0
        job.cached = job.computed = on_gpu + loaded
        step.prefill_s += TIER_LOAD_S * loaded
        return job

    def _start_decoding(self, job: Job, step: Step) -> None:
        request = job.request
        order = self._steps * STEP_TOKENS + len(step.first_tokens)
        heapq.heappush(self._decoding, (self._steps + request.output_tokens - 1, order, job))
        self._context_tokens += request.prompt_tokens + 1
        step.first_tokens.append(job)
        self._write_through(request.blocks, step)

    def _write_through(self, blocks: Sequence[int], step: Step) -> None:
        if self.tier:
            self.tier.touch(blocks)
            step.events.append((self.tier, self.tier.evict(), blocks[: self.tier.capacity]))

    def _release(self, job: Job, step: Step) -> None:
        """A reply's whole blocks stay cached, whether or not a prompt will repeat them."""
        request, reply = job.request, []
        if (repeated := request.reply) is not None:
            reply = [*repeated, *itertools.islice(_UNSHARED, reply_blocks(request) - len(repeated))]
        self._free(job, reply, step)
        if reply and self.tier:
            self._write_through([*request.blocks, *reply], step)
        self._context_tokens -= request.prompt_tokens + request.output_tokens

    # The GPU's cache, which a hybrid model's pod keeps in its own way

    def _announced_on_gpu(self, request: Request) -> int:
        return hit_tokens(request, self.gpu.announced)

    def _warm_gpu(self, blocks: Sequence[int]) -> None:
        self.gpu.warm(blocks)

    def _reserve(self, job: Job, step: Step) -> int | None:
        """Return its hit, or None if it must wait. It gets all now, so it is never preempted."""
        request = job.request
        pinned = bisect_left(request.blocks, True, key=lambda block: block not in self._pins)
        if self.used_blocks + blocks_needed(request) - pinned > self.gpu.capacity:
            return None
        hit = hit_tokens(request, self)
        for block in request.blocks:
            self.gpu.idle.pop(block, None)
            self._pins[block] = self._pins.get(block, 0) + 1
        self._private_blocks += blocks_needed(request) - len(request.blocks)
        step.events.append((self.gpu, self.gpu.evict(self.used_blocks), []))
        return hit

    def _compute(self, job: Job, end: int, step: Step) -> None:
        step.events.append((self.gpu, [], job.request.blocks[: end // self._block_size]))

    def _free(self, job: Job, reply: Sequence[int], step: Step) -> None:
        request = job.request
        if reply:
            self.gpu.touch([block for block in reply if block not in self._pins])
            step.events.append((self.gpu, [], request.reply or ()))
        self._private_blocks -= blocks_needed(request) - len(request.blocks)
        for block in reversed(request.blocks):
            if (pins := self._pins.pop(block)) > 1:
                self._pins[block] = pins - 1
            else:
                self.gpu.idle[block] = None
