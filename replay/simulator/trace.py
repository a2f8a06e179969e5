"""Request traces in Mooncake's format, read from a file or generated."""

import itertools
import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from ...decoder.lines import LogError, read_lines

BLOCK_TOKENS = 512  # for each of a request's `hash_ids`

CHATS = 1200  # in the generated trace, which loads 8 pods moderately
CHATS_PER_S = 2.0
SYSTEM_PROMPTS = 20  # of falling popularity
THINKING_S = 20.0  # between turns, on average


class _Line(msgspec.Struct):
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e15)]  # ms
    input_length: Annotated[int, msgspec.Meta(gt=0)]
    output_length: Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
    hash_ids: list[int]


class Request(NamedTuple):
    arrival: float  # seconds
    prompt_tokens: int
    output_tokens: int
    blocks: list[int]  # the whole ones; equal numbers mean equal prefixes
    place: str  # for messages


def read_trace(path: Path, seed: int = 0) -> list[Request]:
    requests = _requests(_parsed(path), seed)
    if not requests:
        raise LogError(f"{path}: it has no requests")
    return requests


def generate_trace(seed: int = 0) -> list[Request]:
    """Chats of a few turns, each after one of some shared system prompts."""
    return _requests((("the generated trace", line) for line in _chats(random.Random(seed))), seed)


def _parsed(path: Path) -> Iterator[tuple[str, _Line]]:
    for place, text in read_lines(path):
        try:
            line = msgspec.json.decode(text, type=_Line)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise LogError(f"{place}: {error}") from None
        ids, length = len(line.hash_ids), line.input_length
        if abs(ids * BLOCK_TOKENS - length) >= BLOCK_TOKENS:
            raise LogError(f"{place}: {ids} hash_ids for {length} tokens, not 1 per {BLOCK_TOKENS}")
        yield place, line


def _chats(rng: random.Random) -> Iterator[_Line]:
    ids = itertools.count()
    systems = [[next(ids) for _ in range(rng.randint(1, 12))] for _ in range(SYSTEM_PROMPTS)]
    start = 0.0
    for _ in range(CHATS):
        now = start = start + rng.expovariate(CHATS_PER_S)
        (blocks,) = rng.choices(systems, [1 / (rank + 1) for rank in range(SYSTEM_PROMPTS)])
        for _ in range(rng.randint(1, 8)):
            added = min(int(rng.lognormvariate(1.3, 1.0)) + 1, 24)
            blocks = [*blocks, *itertools.islice(ids, added)]
            length = len(blocks) * BLOCK_TOKENS + rng.randrange(BLOCK_TOKENS)
            yield _Line(1000 * now, length, rng.randint(20, 600), blocks)
            now += rng.expovariate(1 / THINKING_S)


def _requests(lines: Iterable[tuple[str, _Line]], seed: int) -> list[Request]:
    """Blocks are numbered anew, so that one id after different prefixes is different blocks."""
    numbers: dict[tuple[int, int], int] = {}
    requests = []
    for place, line in lines:
        block = -1
        whole = line.hash_ids[: line.input_length // BLOCK_TOKENS]
        blocks = [block := numbers.setdefault((block, id), len(numbers)) for id in whole]
        output = max(line.output_length, 1)
        requests.append(Request(line.timestamp / 1000, line.input_length, output, blocks, place))
    return list(_spread(sorted(requests, key=lambda r: r.arrival), random.Random(seed)))


def _spread(requests: list[Request], rng: random.Random) -> Iterator[Request]:
    """Those that share a timestamp come at random up to the next: its clock is coarse."""
    groups = [list(group) for _, group in itertools.groupby(requests, lambda r: r.arrival)]
    gap = 0.0
    for group, following in itertools.zip_longest(groups, groups[1:]):
        start = group[0].arrival
        gap = following[0].arrival - start if following else gap
        delays = sorted(rng.uniform(0, gap) for _ in group) if len(group) > 1 else [0.0]
        for request, delay in zip(group, delays, strict=True):
            yield request._replace(arrival=start - requests[0].arrival + delay)
