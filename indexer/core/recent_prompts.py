"""The prompts that one publisher was sent lately, in which to look for a loose store's tokens.

One thread adds and ends them while another searches, and neither waits for the other.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from ...cext.index.search import Haystack

LINGER_S = 10.0  # after a reply, since its events may come later
MAX_OPEN = 1024
MAX_LINGERING = 256
MAX_PLACES = 8  # tokens that fit more places than this say too little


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
        self._haystacks: dict[int, Haystack] = {}

    def haystack(self, block_size: int) -> Haystack:
        if block_size not in self._haystacks:
            self._haystacks[block_size] = Haystack(self.prompt.tokens, block_size)
        return self._haystacks[block_size]


class SentPrompts:
    def __init__(self) -> None:
        self._open: dict[Sent, None] = {}
        self._lingering: deque[tuple[float, Sent]] = deque(maxlen=MAX_LINGERING)

    def __len__(self) -> int:
        return len(self._open) + len(self._lingering)

    def add(self, sent: Sent) -> None:
        if len(self._open) < MAX_OPEN:
            self._open[sent] = None

    def end(self, sent: Sent, now: float, *, was_served: bool = True) -> None:
        if was_served:
            self._lingering.append((now + LINGER_S, sent))
        self._open.pop(sent, None)

    def expire(self, now: float) -> None:
        while self._lingering and self._lingering[0][0] <= now:
            self._lingering.popleft()

    def locate(self, tokens: bytes, block_size: int) -> list[tuple[Prompt, int]]:
        """For each prefix that these tokens follow: the longest prompt with it, and its length."""
        found: dict[object, tuple[Prompt, int]] = {}
        for sent in [*self._open.copy(), *(sent for _, sent in self._lingering.copy())]:
            prompt, haystack = sent.prompt, sent.haystack(block_size)
            for offset in haystack.starts(tokens):
                key = haystack.before(offset), prompt.lora_name, prompt.cache_salt, tuple(prompt.mm)
                if key not in found or len(prompt.tokens) > len(found[key][0].tokens):
                    found[key] = prompt, offset
                if len(found) > MAX_PLACES:
                    return []
        return list(found.values())
