"""The prompts that one publisher was sent lately, in which to look for a loose store's tokens.

One thread adds and ends them while another searches, and neither waits for the other.
"""

from array import array
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

LINGER_S = 10.0  # after a reply, since its events may come later
MOST_OPEN = 1024
MOST_LINGERING = 256
MOST_PLACES = 8  # tokens that fit more places than this say too little
LEAST_MATCH = 16  # tokens; or, within a block of the prompt's end:
LEAST_MATCH_AT_END = 4
_TOKEN_BYTES = 4
_HEAD_BYTES = LEAST_MATCH_AT_END * _TOKEN_BYTES


class Prompt(NamedTuple):
    """Token ids, and all else that decides which blocks they can reuse."""

    tokens: Sequence[int]
    lora_name: str | None = None
    cache_salt: str | None = None
    mm: Sequence[tuple[str, int]] = ()  # each image's identifier, and its first token's offset


class Sent:
    """One prompt on its way through a pod. `clock` is the ledger's, when it was sent."""

    def __init__(self, prompt: Prompt, clock: int) -> None:
        self.prompt = prompt
        self.clock = clock
        self._bytes = b""
        self._starts: dict[int, dict[bytes, list[int]]] = {}  # by block size, then first tokens

    def places(self, tokens: bytes, block_size: int) -> Iterator[bytes]:
        """What comes before each block boundary from which the prompt has these tokens."""
        for start in self._starts_of(block_size).get(tokens[:_HEAD_BYTES], ()):
            length = min(len(tokens), len(self._bytes) - start)
            is_at_end = len(self._bytes) - start - length <= block_size * _TOKEN_BYTES
            is_enough = is_at_end or length >= LEAST_MATCH * _TOKEN_BYTES
            if is_enough and self._bytes.startswith(memoryview(tokens)[:length], start):
                yield self._bytes[:start]

    def _starts_of(self, block_size: int) -> dict[bytes, list[int]]:
        if block_size not in self._starts:
            self._bytes = self._bytes or array("I", self.prompt.tokens).tobytes()
            starts = self._starts[block_size] = defaultdict(list)
            for start in range(0, len(self._bytes), block_size * _TOKEN_BYTES):
                starts[self._bytes[start : start + _HEAD_BYTES]].append(start)
        return self._starts[block_size]


class SentPrompts:
    def __init__(self) -> None:
        self._open: dict[Sent, None] = {}
        self._lingering: deque[tuple[float, Sent]] = deque(maxlen=MOST_LINGERING)

    def __len__(self) -> int:
        return len(self._open) + len(self._lingering)

    def add(self, sent: Sent) -> None:
        if len(self._open) < MOST_OPEN:
            self._open[sent] = None

    def end(self, sent: Sent, now: float) -> None:
        self._lingering.append((now + LINGER_S, sent))
        self._open.pop(sent, None)

    def expire(self, now: float) -> None:
        while self._lingering and self._lingering[0][0] <= now:
            self._lingering.popleft()

    def locate(self, tokens: bytes, block_size: int) -> list[tuple[Prompt, int]]:
        """For each prefix that these tokens follow: the longest prompt with it, and its length."""
        found: dict[object, tuple[Prompt, int]] = {}
        for sent in [*self._open.copy(), *(sent for _, sent in self._lingering.copy())]:
            _, lora_name, cache_salt, mm = prompt = sent.prompt
            for before in sent.places(tokens, block_size):
                key = before, lora_name, cache_salt, tuple(mm)
                if key not in found or len(prompt.tokens) > len(found[key][0].tokens):
                    found[key] = prompt, len(before) // _TOKEN_BYTES
                if len(found) > MOST_PLACES:
                    return []
        return list(found.values())
