"""The engine that both sides of the `tier` part stand in for. It must run in LMCache's environment
too, so it imports nothing of kvfold.
"""

import ctypes
import itertools
import mmap
import os
import random
import statistics
import time
from array import array
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from .measure import WrongAnswer

Key = TypeVar("Key")

WORKING_SET = 512 << 20  # bytes; far more than a processor's caches hold
CHUNK, BLOCK = 256, 16  # tokens
HEAD_SIZE = 128
LOOKUPS = 200  # in each round
_prompts = itertools.count(1)


class Shape(NamedTuple):
    """A model with 16-bit KV, and the chunks in each of its requests."""

    layers: int
    heads: int
    chunks: int

    @property
    def page_bytes(self) -> int:
        """Of one block in one layer, keys and values."""
        return BLOCK * self.heads * 2 * HEAD_SIZE * 2

    @property
    def blocks(self) -> int:
        return WORKING_SET // (self.layers * self.page_bytes)

    def __str__(self) -> str:
        return f"{self.chunks} x {CHUNK // BLOCK * self.layers * self.page_bytes >> 20} MiB"


class Memory:
    """A KV cache, layer after layer, and the bytes that it must keep."""

    def __init__(self) -> None:
        self.expected = bytearray(os.urandom(WORKING_SET))
        self.kv = mmap.mmap(-1, WORKING_SET, flags=mmap.MAP_PRIVATE)
        self.kv[:] = self.expected

    def wipe(self) -> None:
        ctypes.memset((ctypes.c_char * WORKING_SET).from_buffer(self.kv), 0, WORKING_SET)

    def memcpy(self, size: int) -> float:
        """GB a second, in calls of that many bytes."""
        source, target = memoryview(self.expected), memoryview(self.kv)
        started = time.perf_counter()
        for at in range(0, WORKING_SET, size):
            target[at : at + size] = source[at : at + size]
        return WORKING_SET / (time.perf_counter() - started) / 1e9


class Engine(Generic[Key]):
    """The measures. A side adds the calls to its tier, of which only three are ever timed."""

    def __init__(self, memory: Memory, shape: Shape) -> None:
        self.memory, self.shape = memory, shape
        self._tokens = shape.chunks * CHUNK

    def key(self, tokens: bytes) -> Key:
        raise NotImplementedError

    def store(self, key: Key, blocks: list[int]) -> bool:
        """Timed."""
        raise NotImplementedError

    def retrieve(self, key: Key, blocks: list[int]) -> bool:
        """Timed."""
        raise NotImplementedError

    def look_up(self, key: Key) -> int:
        """Timed. Gives the tokens found."""
        raise NotImplementedError

    def finish(self, key: Key, *, was_retrieved: bool) -> None:
        """Let go of what a lookup left in the server."""

    def clear(self) -> None:
        raise NotImplementedError

    def copies(self) -> tuple[float, float]:
        """GB a second, of stores and of retrieves.

        The pages are shuffled anew, so that what an earlier round left in a pool cannot pass.
        """
        blocks, step = self.shape.blocks, self._tokens // BLOCK
        order = random.sample(range(blocks), blocks)
        requests = [(self.key(self._prompt()), order[i : i + step]) for i in range(0, blocks, step)]
        stores = self._rate(self.store, requests)
        self.memory.wipe()
        for key, _ in requests:
            self._check(self.look_up(key))
        retrieves = self._rate(self.retrieve, requests)
        if self.memory.expected != self.memory.kv:
            raise WrongAnswer(f"{self} retrieved other bytes than it stored")
        for key, _ in requests:
            self.finish(key, was_retrieved=True)
        self.clear()
        return stores, retrieves

    def lookups(self) -> tuple[float, float]:
        """The median microseconds of a whole hit: from a ready key, and from the tokens."""
        tokens, asking, whole = self._prompt(), [], []
        self._rate(self.store, [(self.key(tokens), list(range(self._tokens // BLOCK)))])
        for _ in range(LOOKUPS):
            started = time.perf_counter()
            key = self.key(tokens)
            keyed = time.perf_counter()
            found = self.look_up(key)
            ended = time.perf_counter()
            asking.append(ended - keyed)
            whole.append(ended - started)
            self._check(found)
            self.finish(key, was_retrieved=False)
        self.clear()
        return statistics.median(asking) * 1e6, statistics.median(whole) * 1e6

    def _prompt(self) -> bytes:
        return array("I", [next(_prompts), *range(1, self._tokens)]).tobytes()

    def _rate(
        self, copy: Callable[[Key, list[int]], bool], requests: list[tuple[Key, list[int]]]
    ) -> float:
        started = time.perf_counter()
        if not all(itertools.starmap(copy, requests)):
            raise WrongAnswer(f"{self} failed to {copy.__name__}")
        return WORKING_SET / (time.perf_counter() - started) / 1e9

    def _check(self, found: int) -> None:
        if found != self._tokens:
            raise WrongAnswer(f"{self} found {found} of the {self._tokens} tokens that it stored")

    def __str__(self) -> str:
        return f"{type(self).__name__}, at {self.shape},"
