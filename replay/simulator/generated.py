"""The traffic that is simulated when no file is given."""

import itertools
import random
from collections.abc import Iterator

from .trace import BLOCK_TOKENS, Request, Trace, in_order

CHATS = 1200  # they load 8 pods moderately
CHATS_PER_S = 2.0
SYSTEM_PROMPTS = 20  # of falling popularity
THINKING_S = 20.0  # between turns, on average


def generate_trace(seed: int = 0) -> Trace:
    """Chats of a few turns, each after one of some shared system prompts."""
    note = "The traffic is generated. For your own, give a recording or a trace."
    return Trace(in_order(list(_chats(random.Random(seed))), seed), [note])


def _chats(rng: random.Random) -> Iterator[Request]:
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
            yield Request(now, length, rng.randint(20, 600), blocks, "the generated trace")
            now += rng.expovariate(1 / THINKING_S)
