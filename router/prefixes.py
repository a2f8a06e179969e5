"""What prompts share with each other, which the index does not say."""

import zlib
from array import array
from bisect import bisect_left, bisect_right
from collections import Counter, OrderedDict

from ..indexer import Prompt

LEAST_STEP = 64  # tokens between the lengths at which prompts are compared
STEP_DIVISOR = 32  # or 3% of the length, so that a long prompt needs few keys
RECENT_PROMPTS = 1024  # so a prefix with under 1% of new prompts is not copied for them

_LENGTHS = [0]
while _LENGTHS[-1] < 2**32:
    _LENGTHS.append(_LENGTHS[-1] + max(LEAST_STEP, _LENGTHS[-1] // STEP_DIVISOR))


class Prefixes:
    """Keys for a prompt's prefixes. A collision can only misprice a request."""

    def __init__(self, prompt: Prompt) -> None:
        self._tokens = tokens = array("I", prompt.tokens)
        for image, offset in prompt.mm:  # all images have the same placeholder tokens
            if offset < len(tokens):
                tokens[offset] = _key_of(image)
        key = _key_of(prompt.lora_name, prompt.cache_salt)
        self._keys = [key] + [
            key := zlib.crc32(tokens[_LENGTHS[i - 1] : _LENGTHS[i]], key)
            for i in range(1, bisect_left(_LENGTHS, len(tokens)))
        ]

    def key(self, length: int) -> int:
        """For exactly that length; only the keys of `_LENGTHS` are kept, and counted."""
        i = min(bisect_right(_LENGTHS, length), len(self._keys)) - 1
        return zlib.crc32(self._tokens[_LENGTHS[i] : length], self._keys[i])

    def key_after(self, length: int) -> int | None:
        """The first of the counted keys that goes beyond that length."""
        i = bisect_right(_LENGTHS, length)
        return self._keys[i] if i < len(self._keys) else None

    def shared(self, counts: Counter[int], least: int = 1, beyond: float = 0) -> float:
        """The length of the longest prefix that is counted so often, if it is `beyond` that."""
        keys, first = self._keys, bisect_right(_LENGTHS, beyond)
        if first >= len(keys) or counts.get(keys[first], 0) < least:
            return beyond
        return _LENGTHS[bisect_left(keys, True, first, key=lambda k: counts.get(k, 0) < least) - 1]

    def add_to(self, counts: Counter[int], beyond: int = 0) -> None:
        counts.update(self._keys[bisect_right(_LENGTHS, beyond) :])

    def remove_from(self, counts: Counter[int], beyond: int = 0) -> None:
        _discount(counts, self._keys[bisect_right(_LENGTHS, beyond) :])


class Forks:
    """How many different recent prompts left the cache at one place, such as a system prompt's end.

    A chat's later turns each leave it at a new place, and a repeated prompt counts once.
    """

    def __init__(self) -> None:
        self._places: OrderedDict[int, int] = OrderedDict()  # by whole prompt
        self._counts: Counter[int] = Counter()

    def count(self, prefixes: Prefixes, hit: int) -> int:
        return self._counts[prefixes.key(hit)] if hit else 0

    def add(self, prefixes: Prefixes, hit: int, length: int) -> None:
        if (whole := prefixes.key(length)) not in self._places:
            place = self._places[whole] = prefixes.key(hit)
            self._counts[place] += 1
        if len(self._places) > RECENT_PROMPTS:
            _discount(self._counts, [self._places.popitem(last=False)[1]])


def _key_of(*names: str | None) -> int:
    return zlib.crc32(ascii(names).encode())


def _discount(counts: Counter[int], keys: list[int]) -> None:
    for key in keys:
        if (count := counts.pop(key)) > 1:
            counts[key] = count - 1
