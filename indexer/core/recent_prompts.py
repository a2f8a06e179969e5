"""The prompts that one publisher was sent lately, in which orphan stores' tokens are looked for.

One thread adds and ends them while another searches, and neither waits for the other.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from ...cext.index.search import PromptSearch

FINISHED_TTL_S = 10.0  # after a reply, since its events may come later
MAX_IN_FLIGHT = 1024
MAX_FINISHED = 256
MAX_MATCHES = 8  # tokens that fit more positions than this identify no prefix


class Prompt(NamedTuple):
    """Token ids, and all else that decides which blocks they can reuse."""

    tokens: Sequence[int]
    lora_name: str | None = None
    cache_salt: str | None = None
    mm: Sequence[tuple[str, int]] = ()  # each image's identifier, and its first token's offset


class SentPrompt(msgspec.Struct, eq=False, gc=False):
    """One prompt that a pod was sent."""

    prompt: Prompt
    clock: int  # the `IndexWriter`'s, at that time
    searches: dict[int, PromptSearch] | None = None  # by block size; most prompts need none

    def search(self, block_size: int) -> PromptSearch:
        self.searches = self.searches or {}
        if block_size not in self.searches:
            self.searches[block_size] = PromptSearch(self.prompt.tokens, block_size)
        return self.searches[block_size]


class RecentPrompts:
    def __init__(self) -> None:
        self._in_flight: dict[SentPrompt, None] = {}
        self._finished: deque[tuple[float, SentPrompt]] = deque(maxlen=MAX_FINISHED)

    def __len__(self) -> int:
        return len(self._in_flight) + len(self._finished)

    def add(self, sent: SentPrompt) -> None:
        if len(self._in_flight) < MAX_IN_FLIGHT:
            self._in_flight[sent] = None

    def end(self, sent: SentPrompt, now: float, was_served: bool = True) -> None:
        if was_served:
            self._finished.append((now + FINISHED_TTL_S, sent))
        self._in_flight.pop(sent, None)

    def expire(self, now: float) -> None:
        while self._finished and self._finished[0][0] <= now:
            self._finished.popleft()

    def locate(self, tokens: bytes, block_size: int) -> list[tuple[Prompt, int]]:
        """Return, for each prefix that the tokens follow, its longest prompt and its length."""
        found: dict[object, tuple[Prompt, int]] = {}
        for sent in [*self._in_flight.copy(), *(sent for _, sent in self._finished.copy())]:
            prompt, search = sent.prompt, sent.search(block_size)
            for offset in search.starts(tokens):
                key = search.before(offset), prompt.lora_name, prompt.cache_salt, tuple(prompt.mm)
                if key not in found or len(prompt.tokens) > len(found[key][0].tokens):
                    found[key] = prompt, offset
                if len(found) > MAX_MATCHES:
                    return []
        return list(found.values())
