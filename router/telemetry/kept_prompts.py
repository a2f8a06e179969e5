"""The prompts of the newest requests, so that the dashboard can look their blocks up."""

from collections import deque

from ...indexer import Prompt
from .decisions import KEPT_DECISIONS

MAX_PROMPTS = 2 * KEPT_DECISIONS  # of finished requests, and as many open ones
MAX_SIZE = 1 << 20  # tokens and characters; they take 4 MB as arrays, and 38 MB as lists


class KeptPrompts:
    def __init__(self) -> None:
        self._kept: deque[tuple[int, Prompt, int]] = deque()  # with its number and its size
        self._size = 0

    def add(self, number: int, prompt: Prompt) -> None:
        """Keep the prompt of the request with that number, and forget the oldest to make room."""
        size, kept = len(prompt.tokens), self._kept
        if prompt.cache_salt or prompt.mm:
            size += len(prompt.cache_salt or "") + sum(1 + len(name) for name, _ in prompt.mm)
        if size > MAX_SIZE:
            return
        kept.append((number, prompt, size))
        self._size += size
        while self._size > MAX_SIZE or len(kept) > MAX_PROMPTS:
            self._size -= kept.popleft()[2]

    def get(self, number: int) -> Prompt | None:
        return next((prompt for each, prompt, _ in self._kept if each == number), None)
