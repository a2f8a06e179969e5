"""The requests that the simulator plays, and how they are collected from any source."""

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...decoder.lines import LogError

BLOCK_TOKENS = 512  # Mooncake's, and the most that smaller blocks are merged to
MERGE_BEYOND = 8_000_000  # blocks; a policy takes some seconds for each million
MIN_MERGED_BLOCKS = 64  # in the mean prompt; a hit loses half a block, so under 1% of that
MAX_BLOCKS = 100_000_000  # at 8 bytes each
MAX_REQUESTS = 1_000_000  # at about 1 KB each


class Served(NamedTuple):
    """What became of a request in a recording."""

    pod: int
    hit_tokens: int
    is_reported: bool  # by the engine; else the hit is the index's prediction
    hold_s: float = 0.0
    ttft_s: float | None = None  # these two, from its arrival
    total_s: float | None = None
    output_tokens: int | None = None
    stream_events: int = 0


class Request(NamedTuple):
    arrival: float  # seconds
    prompt_tokens: int
    output_tokens: int  # until it is collected, 0 if it is unknown
    blocks: Sequence[int]  # the whole ones; equal numbers mean equal prefixes
    place: str  # for messages
    block_size: int = BLOCK_TOKENS
    reply_tokens: int = 0  # of its prompt: cached, though no earlier prompt had them
    served: Served | None = None
    reply_id: int | None = None
    follows: int | None = None  # it waits for the last request before it with this `reply_id`
    reply: Sequence[int] | None = None  # blocks that later prompts repeat; None if none is cached
    warm_blocks: int = 0  # leading ones, which were cached before the trace began


@dataclass
class Trace:
    requests: list[Request] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what was assumed, in whole sentences


class Collector:
    """Takes requests of one block size. Where that is too fine for their number, it merges."""

    def __init__(self) -> None:
        self._requests: list[Request] = []
        self._blocks = 0
        self._merged = 1  # blocks in each

    def add(self, request: Request) -> None:
        requests = self._requests
        requests.append(request := _merge(request, self._merged))
        self._blocks += len(request.blocks)
        enough = max(MERGE_BEYOND, 2 * MIN_MERGED_BLOCKS * len(requests))
        if self._blocks > enough and 2 * request.block_size <= BLOCK_TOKENS:
            requests[:] = [_merge(each, 2) for each in requests]
            self._merged, self._blocks = 2 * self._merged, sum(len(r.blocks) for r in requests)
        if self._blocks > MAX_BLOCKS or len(requests) > MAX_REQUESTS:
            most = f"{MAX_REQUESTS:,} requests or {MAX_BLOCKS:,} blocks"
            raise LogError(f"{request.place}: at most {most} can be simulated; give fewer")

    def trace(self) -> Trace:
        if self._merged == 1:
            return Trace(self._requests)
        size = self._requests[0].block_size
        note = f"To save time, blocks of {size // self._merged} tokens are merged to {size}."
        return Trace(self._requests, [f"{note} That lowers the hit ratio by under a point."])


def in_order(requests: list[Request], seed: int) -> list[Request]:
    """Return them by arrival, from time 0, each with at least one token of output."""
    ordered = sorted(requests, key=lambda request: request.arrival)
    return [
        request._replace(arrival=arrival, output_tokens=max(request.output_tokens, 1))
        for request, arrival in zip(ordered, _spread(ordered, random.Random(seed)), strict=True)
    ]


def _merge(request: Request, count: int) -> Request:
    if count == 1:
        return request
    blocks = request.blocks[count - 1 :: count]
    return request._replace(blocks=blocks, block_size=count * request.block_size)


def _spread(requests: list[Request], rng: random.Random) -> Iterator[float]:
    """Those that share a timestamp come at random up to the next: its clock is coarse."""
    groups = [list(group) for _, group in itertools.groupby(r.arrival for r in requests)]
    gap = 0.0
    for group, following in itertools.zip_longest(groups, groups[1:]):
        gap = following[0] - group[0] if following else gap
        delays = sorted(rng.uniform(0, gap) for _ in group) if len(group) > 1 else [0.0]
        yield from (group[0] - requests[0].arrival + delay for delay in delays)
