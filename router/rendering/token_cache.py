"""Caches the token ids of text segments, so that a chat's next turn tokenizes only new text."""

import sys
import threading
from array import array
from collections import OrderedDict
from math import inf
from typing import Protocol, TypeAlias

from .errors import too_slow_for_loop

Ids: TypeAlias = "array[int]"
_Key = tuple["Splitter", str | None, str]

CAPACITY_BYTES = 128 << 20  # some 15 million tokens with their text, as in eight large pods
ENTRY_BYTES = 200  # what the table and the key add to a segment
LARGEST_SHARE = 8  # a segment takes at most 1/8 of the cache, so it cannot flush the rest


class Splitter(Protocol):
    """The part of a tokenizer that the cache needs."""

    def split(self, text: str) -> list[str]: ...

    def token_ids(self, text: str) -> Ids: ...


class TokenCache:
    """A thread-safe LRU cache from segments of text to their token ids.

    A segment is found only under the `cache_salt` that stored it: a quick answer would otherwise
    tell one tenant what another has sent, which is what salts are there to hide.
    """

    def __init__(self, capacity_bytes: int = CAPACITY_BYTES) -> None:
        self._capacity = capacity_bytes
        self._segments: OrderedDict[_Key, Ids] = OrderedDict()
        self._lock = threading.Lock()
        self._bytes = self._reused = self._tokenized = 0

    def describe(self) -> dict[str, int]:
        return {"bytes": self._bytes, "reused_tokens": self._reused, "new_tokens": self._tokenized}

    def encode(self, tokenizer: Splitter, text: str, salt: str | None, max_new: float = inf) -> Ids:
        """Return the ids of `text`, with no special tokens. `max_new` limits new characters."""
        keys = [(tokenizer, salt, segment) for segment in tokenizer.split(text)]
        ids = array("I")
        for key, found in zip(keys, self._get(keys), strict=True):
            if found is None:
                if (max_new := max_new - len(key[2])) < 0:
                    raise too_slow_for_loop()
                found = tokenizer.token_ids(key[2])
                self._put(key, found)
            ids += found
        return ids

    def _get(self, keys: list[_Key]) -> "list[Ids | None]":
        with self._lock:
            found = list(map(self._segments.get, keys))
            for key, ids in zip(keys, found, strict=True):
                if ids is not None:
                    self._segments.move_to_end(key)
                    self._reused += len(ids)
            return found

    def _put(self, key: _Key, ids: Ids) -> None:
        size = _size(key, ids)
        with self._lock:
            self._tokenized += len(ids)
            if key not in self._segments and size <= self._capacity // LARGEST_SHARE:
                self._segments[key] = ids
                self._bytes += size
            while self._bytes > self._capacity:
                self._bytes -= _size(*self._segments.popitem(last=False))


def _size(key: _Key, ids: Ids) -> int:
    _, salt, segment = key
    return ENTRY_BYTES + sys.getsizeof(salt) + sys.getsizeof(segment) + sys.getsizeof(ids)
