"""The token ids of earlier turns, so that a turn costs only its new text."""

import sys
import threading
from array import array
from collections import OrderedDict
from math import inf
from typing import Protocol, TypeAlias

from .errors import not_quick

Ids: TypeAlias = "array[int]"
_Key = tuple["Splitter", str | None, str]

CAPACITY_BYTES = 128 << 20  # some 15 million tokens with their text, as in eight large pods
ENTRY_BYTES = 200  # what the table and the key add to a piece
LARGEST_SHARE = 8  # a piece takes at most this part of the cache, so that it cannot flush the rest


class Splitter(Protocol):
    """What the cache needs of a tokenizer."""

    def split(self, text: str) -> list[str]: ...

    def pack(self, text: str) -> Ids: ...


class TokenCache:
    """Least recently used pieces go first. Thread-safe.

    A piece is found only under the `cache_salt` that stored it: a quick answer would otherwise
    tell one tenant what another has sent, which is what salts are there to hide.
    """

    def __init__(self, capacity_bytes: int = CAPACITY_BYTES) -> None:
        self._capacity = capacity_bytes
        self._pieces: OrderedDict[_Key, Ids] = OrderedDict()
        self._lock = threading.Lock()
        self._bytes = self._reused = self._tokenized = 0

    def describe(self) -> dict[str, int]:
        return {"bytes": self._bytes, "reused_tokens": self._reused, "new_tokens": self._tokenized}

    def encode(
        self, tokenizer: Splitter, text: str, salt: str | None, most_new: float = inf
    ) -> Ids:
        """The ids of `text`, with no special tokens added. `most_new` is in characters."""
        keys = [(tokenizer, salt, piece) for piece in tokenizer.split(text)]
        ids = array("I")
        for key, found in zip(keys, self._get(keys), strict=True):
            if found is None:
                if (most_new := most_new - len(key[2])) < 0:
                    raise not_quick()
                found = tokenizer.pack(key[2])
                self._put(key, found)
            ids += found
        return ids

    def _get(self, keys: list[_Key]) -> "list[Ids | None]":
        with self._lock:
            found = list(map(self._pieces.get, keys))
            for key, ids in zip(keys, found, strict=True):
                if ids is not None:
                    self._pieces.move_to_end(key)
                    self._reused += len(ids)
            return found

    def _put(self, key: _Key, ids: Ids) -> None:
        size = _size(key, ids)
        with self._lock:
            self._tokenized += len(ids)
            if key not in self._pieces and size <= self._capacity // LARGEST_SHARE:
                self._pieces[key] = ids
                self._bytes += size
            while self._bytes > self._capacity:
                self._bytes -= _size(*self._pieces.popitem(last=False))


def _size(key: _Key, ids: Ids) -> int:
    _, salt, piece = key
    return ENTRY_BYTES + sys.getsizeof(salt) + sys.getsizeof(piece) + sys.getsizeof(ids)
