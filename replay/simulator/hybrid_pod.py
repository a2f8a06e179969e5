"""A simulated pod of a hybrid model, whose groups share one pool of blocks.

A hit must end where every group has what it needs. Window and mamba groups cache only some blocks,
and free them as soon as the request has moved on. What follows a hit is computed again in every
group, so the pool may have a block twice. Room is counted in tokens.
"""

import itertools
from bisect import bisect_left
from collections import OrderedDict, deque
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field

from .groups import Group, Keeps, Layout, block_tokens
from .pod_model import STEP_TOKENS, Cache, Job, Speeds, Step, TimedPod, blocks_needed
from .trace import Request


@dataclass(eq=False, slots=True)
class _Block:
    key: int | None  # None if it is not cached
    room: int
    pins: int = 0


@dataclass
class _Running:
    """A request's blocks. Positions count blocks from the start of its prompt."""

    blocks: Sequence[int]
    position: int  # the first that it has no blocks for
    checkpoints: set[int]  # where a later request should be able to resume
    held: list[deque[tuple[int, _Block]]] = field(default_factory=list)  # by group and position
    reserved: int = 0  # room for its output


class HybridPod(TimedPod):
    def __init__(
        self, tokens: int, block_size: int, tier: Cache | None, speeds: Speeds, layout: Layout
    ) -> None:
        super().__init__(tokens, block_size, tier, speeds)
        self._layout, self._room = layout, tokens
        self._rooms = [_room(group, block_size, block_tokens(layout)) for group in layout]
        self._copies: dict[int, list[_Block]] = {}  # by key
        self._idle: OrderedDict[_Block, None] = OrderedDict()  # oldest first
        self._idle_room = self._used_room = 0
        self._running: dict[Job, _Running] = {}

    @property
    def used_blocks(self) -> int:
        return min(self._used_room // self._block_size, self.gpu.capacity)

    def _announced_on_gpu(self, request: Request) -> int:
        return self._block_size * self._hit(_usable(request), self.gpu.announced)[0]

    def _warm_gpu(self, blocks: Sequence[int]) -> None:
        hit, _ = self._hit(blocks, self._copies)
        running, step = self._pin_hit(blocks, hit, {len(blocks)}), Step(0)
        self._advance(running, len(blocks), step)
        self._unpin_all(running)
        step.announce()

    def _reserve(self, job: Job, step: Step) -> int | None:
        request, size = job.request, self._block_size
        usable, whole = _usable(request), len(request.blocks)
        hit, full_hit = self._hit(usable, self._copies)
        needed = sum(block.room for _, _, block in self._of_hit(usable, hit) if not block.pins)
        output = 0
        for group, room in zip(self._layout, self._rooms, strict=True):
            chunk = whole - hit if group.is_full else min(whole - hit, -(-STEP_TOKENS // size))
            needed += room * (1 if group.is_mamba else chunk)
            output += room * (blocks_needed(request) - whole if group.is_full else 1)
        if self._running and self._used_room + needed + output > self._room:
            return None
        running = self._pin_hit(request.blocks, hit, {full_hit, len(usable), whole})
        self._running[job], running.reserved = running, output
        self._used_room += output
        return hit * size

    def _compute(self, job: Job, end: int, step: Step) -> None:
        running, stop = self._running[job], end // self._block_size
        # With a mamba group, the engine ends a step wherever a state is to be saved.
        is_cut = any(group.is_mamba for group in self._layout)
        cuts = (at for at in running.checkpoints if is_cut and running.position < at < stop)
        for at in *sorted(cuts), stop:
            self._advance(running, at, step)

    def _start_decoding(self, job: Job, step: Step) -> None:
        self._unpin_passed(self._running[job], job.request.prompt_tokens)
        super()._start_decoding(job, step)

    def _free(self, job: Job, reply: Sequence[int], step: Step) -> None:
        running = self._running.pop(job)
        self._used_room -= running.reserved
        running.blocks = [*running.blocks, *reply]
        for stop in range(running.position + 1, len(running.blocks) + 1):
            self._advance(running, stop, step, is_last=stop == len(running.blocks))
        self._unpin_all(running)

    def _key(self, block: int, group: int) -> int:
        return block * len(self._layout) + group

    def _needed(self, group: Group, end: int) -> range:
        """Return the positions that the group needs, to resume at `end`."""
        return range(group.first_needed(end * self._block_size) // self._block_size, end)

    def _hit(self, blocks: Sequence[int], cached: Container[int]) -> tuple[int, int]:
        """Return the blocks that all groups can serve, and those that full attention could."""

        def is_missing(group: int, at: int) -> bool:
            return self._key(blocks[at], group) not in cached

        full = [n for n, group in enumerate(self._layout) if group.is_full]
        sparse = [(n, group) for n, group in enumerate(self._layout) if not group.is_full]
        positions = range(len(blocks))
        end = full_hit = bisect_left(
            positions, True, key=lambda at: any(is_missing(n, at) for n in full)
        )
        while True:
            needed = ((n, at) for n, group in sparse for at in self._needed(group, end))
            if (gap := next((at for n, at in needed if is_missing(n, at)), None)) is None:
                return end, full_hit if full else end
            end = gap  # every longer hit needs that block too

    def _of_hit(self, blocks: Sequence[int], hit: int) -> Iterable[tuple[int, int, _Block]]:
        """Yield what a hit uses, each block with its group and position."""
        for n, group in enumerate(self._layout):
            for at in self._needed(group, hit):
                if copies := self._copies.get(self._key(blocks[at], n)):
                    yield n, at, copies[0]

    def _pin_hit(self, blocks: Sequence[int], hit: int, checkpoints: set[int]) -> _Running:
        running = _Running(blocks, hit, checkpoints, [deque() for _ in self._layout])
        for n, at, block in self._of_hit(blocks, hit):
            if not block.pins:
                del self._idle[block]
                self._idle_room -= block.room
                self._used_room += block.room
            block.pins += 1
            running.held[n].append((at, block))
        return running

    def _advance(self, running: _Running, stop: int, step: Step, *, is_last: bool = False) -> None:
        """Take the blocks for one engine step. `is_last` says that they end the reply."""
        self._unpin_passed(running, running.position * self._block_size)
        span, stored = range(running.position, stop), []
        for n, group in enumerate(self._layout):
            kept = self._kept(group, running, span, is_last=is_last)
            for at in span[-1:] if group.is_mamba and group.keeps is not Keeps.ALL else span:
                key = self._key(running.blocks[at], n) if at in kept else None
                running.held[n].append((at, block := _Block(key, self._rooms[n], 1)))
                self._used_room += block.room
                if key is not None:
                    self._copies.setdefault(key, []).append(block)
                    stored.append(key)
        running.position = max(running.position, stop)
        step.events.append((self.gpu, self._evict(), stored))

    def _kept(
        self, group: Group, running: _Running, span: range, *, is_last: bool
    ) -> Container[int]:
        if group.keeps in (Keeps.ALL, Keeps.STEP_ENDS):
            return span
        if is_last and group.keeps is Keeps.CHECKPOINTS_AND_REPLY:
            return span
        ends = (end for end in running.checkpoints if end > span.start)
        return set(itertools.chain.from_iterable(self._needed(group, end) for end in ends))

    def _evict(self) -> list[int]:
        """Make room. Return the keys whose last copy went."""
        gone = []
        while self._idle and self._idle_room + self._used_room > self._room:
            block, _ = self._idle.popitem(last=False)
            self._idle_room -= block.room
            assert block.key is not None
            self._copies[block.key].remove(block)
            if not self._copies[block.key]:
                del self._copies[block.key]
                gone.append(block.key)
        return gone

    def _unpin_passed(self, running: _Running, tokens: int) -> None:
        for group, held in zip(self._layout, running.held, strict=True):
            first, passed = group.first_needed(tokens) // self._block_size, []
            while held and held[0][0] < first:
                passed.append(held.popleft())
            self._unpin(passed)

    def _unpin_all(self, running: _Running) -> None:
        for held in running.held:
            self._unpin(held)

    def _unpin(self, held: Sequence[tuple[int, _Block]]) -> None:
        """The tail goes first. A block that is not cached is free at once."""
        for _, block in reversed(held):
            block.pins -= 1
            if not block.pins:
                self._used_room -= block.room
                if block.key is not None:
                    self._idle[block] = None
                    self._idle_room += block.room


def _usable(request: Request) -> Sequence[int]:
    """The last token is always computed."""
    return request.blocks[: (request.prompt_tokens - 1) // request.block_size]


def _room(group: Group, block_size: int, unit: int) -> int:
    """Return the room for one of the requests' blocks, which may span several of the group's."""
    tokens = block_size
    if group.keeps is not Keeps.ALL:  # only its end is cached
        tokens -= group.first_needed(block_size)
    return group.alike * unit * -(-tokens // group.size)
