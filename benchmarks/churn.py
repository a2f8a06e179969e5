"""The index's workload: pods that each hold some prompts, evict the oldest and store a new one.

Payloads are cut from bytes that were encoded once, or making them would take most of a run.
"""

import itertools
import random
import time
from array import array
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from msgspec import Raw
from msgspec.msgpack import encode

PODS = 64
POD_PROMPTS = 64
BLOCK_SIZE = 16
PROMPT_BLOCKS = 512
PROMPT_TOKENS = PROMPT_BLOCKS * BLOCK_SIZE
EVENT_BLOCKS = 64
VOCABULARY = 128_000
POOL_TOKENS = 1 << 22
STRIDE = 1_000_003  # odd, so that no two prompts start at one place in the pool
UINT64, HASH_BYTES = 0xCF, 9  # msgpack's tag, and the size with it

Group = dict[str, object]
FULL: Group = {"kv_cache_spec_kind": "full_attention"}
WINDOW: Group = {"kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": 1024}
MAMBA: Group = {"kv_cache_spec_kind": "mamba"}
Batches = list[tuple[int, bytes]]  # each with its pod's number


@cache
def _pool() -> tuple[Sequence[int], bytes, Sequence[int]]:
    """Token ids, the same in msgpack, and where each begins there."""
    ids = random.Random(0).choices(range(VOCABULARY), k=POOL_TOKENS + POOL_TOKENS // 16)
    encoded = list(map(list(map(encode, range(VOCABULARY))).__getitem__, ids))
    offsets = array("I", itertools.accumulate(map(len, encoded), initial=0))
    return array("I", ids), b"".join(encoded), offsets


class Stored(NamedTuple):
    """A prompt. Its hashes follow from `seed`."""

    start: int
    seed: int
    blocks: int = PROMPT_BLOCKS

    @property
    def tokens(self) -> Sequence[int]:
        return _pool()[0][self.start : self.start + self.blocks * BLOCK_SIZE]

    def stores(self, groups: Sequence[Group] = (FULL,)) -> Iterator[bytes]:
        for event in self._store_events():
            yield _batch(event | {"group_idx": i} | group for i, group in enumerate(groups))

    def prefill(self) -> bytes:
        """All its stores in one batch, as from an engine that takes it in one step."""
        return _batch(event | {"group_idx": 0} | FULL for event in self._store_events())

    def _store_events(self) -> Iterator[dict[str, object]]:
        _, encoded, offsets = _pool()
        hashes, tokens = self._hashes(), EVENT_BLOCKS * BLOCK_SIZE
        for block in range(0, self.blocks, EVENT_BLOCKS):
            at, first = block * HASH_BYTES, self.start + block * BLOCK_SIZE
            yield {
                "type": "BlockStored",
                "block_hashes": _array(EVENT_BLOCKS, hashes[at : at + EVENT_BLOCKS * HASH_BYTES]),
                "parent_block_hash": Raw(hashes[at - HASH_BYTES : at]) if at else None,
                "token_ids": _array(tokens, encoded[offsets[first] : offsets[first + tokens]]),
                "block_size": BLOCK_SIZE,
                "lora_id": None,
                "medium": "GPU",
                "lora_name": None,
                "extra_keys": [None] * EVENT_BLOCKS,
            }

    def removals(self, groups: int = 1, per_event: int = EVENT_BLOCKS) -> Iterator[bytes]:
        """Tail first."""
        forward = self._hashes()
        hashes = bytearray(forward)
        for byte in range(HASH_BYTES):
            hashes[byte::HASH_BYTES] = forward[byte::HASH_BYTES][::-1]
        size, batch_size = per_event * HASH_BYTES, EVENT_BLOCKS * HASH_BYTES
        for first in range(0, len(hashes), batch_size):
            yield _batch(
                {
                    "type": "BlockRemoved",
                    "block_hashes": _array(per_event, hashes[at : at + size]),
                    "medium": "GPU",
                    "group_idx": group,
                }
                for group in range(groups)
                for at in range(first, first + batch_size, size)
            )

    def _hashes(self) -> bytearray:
        hashes = bytearray(random.Random(self.seed).randbytes(self.blocks * HASH_BYTES))
        hashes[::HASH_BYTES] = bytes([UINT64]) * self.blocks
        return hashes


def _array(count: int, items: bytes | bytearray) -> Raw:
    return Raw((bytes([0x90 | count]) if count < 16 else b"\xdc" + count.to_bytes(2)) + items)


def _batch(events: Iterable[object]) -> bytes:
    return encode([time.time(), list(events), 0])


class Churn:
    """What the pods hold: prompts of their own, and one that they share and never evict."""

    def __init__(self, pods: int = PODS, groups: Sequence[Group] = (FULL,)) -> None:
        self.groups = groups
        self.held = [deque[Stored]() for _ in range(pods)]
        self.evicted: list[Stored] = []  # by the last turn
        self._numbers = itertools.count()
        self.shared = self.new_prompt()

    def new_prompt(self, blocks: int = PROMPT_BLOCKS) -> Stored:
        number = next(self._numbers)
        return Stored(number * STRIDE % POOL_TOKENS, number, blocks)

    def fill(self, prompts: int = POD_PROMPTS) -> Iterator[Batches]:
        """A prompt for every pod at a time."""
        yield self._stores([self.shared] * len(self.held))
        for _ in range(prompts - 1):
            yield self.grow()

    def grow(self) -> Batches:
        for prompts in self.held:
            prompts.append(self.new_prompt())
        return self._stores(prompts[-1] for prompts in self.held)

    def turn(self, per_removal: int = EVENT_BLOCKS) -> Batches:
        """Every pod replaces its oldest prompt."""
        self.evicted = [prompts.popleft() for prompts in self.held]
        removals = (prompt.removals(len(self.groups), per_removal) for prompt in self.evicted)
        return _in_turns(removals) + self.grow()

    def _stores(self, prompts: Iterable[Stored]) -> Batches:
        return _in_turns(prompt.stores(self.groups) for prompt in prompts)


def _in_turns(by_pod: Iterable[Iterator[bytes]]) -> Batches:
    """Pods run side by side, so none sends two batches in a row."""
    return [batch for step in zip(*by_pod, strict=True) for batch in enumerate(step)]
