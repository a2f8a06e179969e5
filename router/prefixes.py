"""What prompts share with each other, which the index cannot say until a pod has cached them."""

import hashlib
import zlib
from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence

from ..indexer import Prompt
from .target import Target

LEAST_STEP = 64  # tokens between the lengths at which prompts are compared
STEP_DIVISOR = 32  # or 3% of the length, so that a long prompt needs few keys


def _lengths() -> list[int]:
    lengths = [0]
    while lengths[-1] < 2**32:
        lengths.append(lengths[-1] + max(LEAST_STEP, lengths[-1] // STEP_DIVISOR))
    return lengths


_LENGTHS = _lengths()


class Prefixes:
    """A key for each of a prompt's prefixes. A collision can only misprice a request."""

    def __init__(self, prompt: Prompt) -> None:
        tokens = prompt.tokens
        view = memoryview(tokens if isinstance(tokens, array) else array("I", tokens))
        key = zlib.crc32(ascii(prompt[1:]).encode())
        self.keys = [
            key := zlib.crc32(view[_LENGTHS[i - 1] : _LENGTHS[i]], key)
            for i in range(1, bisect_left(_LENGTHS, len(view)))
        ]

    def shared(self, counts: Counter[int], least: int = 1) -> int:
        """The length of the longest prefix that is counted at least so many times."""
        if not self.keys or counts.get(self.keys[0], 0) < least:
            return 0
        return _LENGTHS[bisect_left(self.keys, True, key=lambda key: counts.get(key, 0) < least)]

    def add_to(self, counts: Counter[int]) -> None:
        counts.update(self.keys)

    def remove_from(self, counts: Counter[int]) -> None:
        for key in self.keys:
            if (count := counts.pop(key)) > 1:
                counts[key] = count - 1


def first_prefixes(prompts: Sequence[Prompt]) -> Prefixes:
    return Prefixes(prompts[0] if prompts else Prompt(()))


def home_of(conversation: bytes, targets: Iterable[Target]) -> Target:
    """Rendezvous hashing: every process agrees, and a lost pod moves only its own chats."""

    def draw(target: Target) -> bytes:
        return hashlib.blake2b(conversation + f"{target.dp_rank} {target.name}".encode()).digest()

    return max(targets, key=draw)
