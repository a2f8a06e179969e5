"""The prompts of the newest requests, so that the dashboard can look their blocks up."""

from collections import OrderedDict

from ...indexer import Prompt
from .decisions import KEPT_DECISIONS

MAX_PROMPTS = 2 * KEPT_DECISIONS  # of finished requests, and as many open ones
MAX_SIZE = 1 << 20  # tokens and characters; they take 4 MB as arrays, and 38 MB as lists


class KeptPrompts:
    def __init__(self) -> None:
        self._kept: OrderedDict[int, tuple[Prompt, int]] = OrderedDict()  # each with its size
        self._size = 0

    def add(self, number: int, prompt: Prompt) -> None:
        """Keep the prompt of the request with that number, and forget the oldest to make room."""
        size = len(prompt.tokens) + len(prompt.cache_salt or "")
        for name, _ in prompt.mm:
            size += 1 + len(name)
        if size > MAX_SIZE:
            return
        self._kept[number] = prompt, size
        self._size += size
        while self._size > MAX_SIZE or len(self._kept) > MAX_PROMPTS:
            self._size -= self._kept.popitem(last=False)[1][1]

    def get(self, number: int) -> Prompt | None:
        return self._kept[number][0] if number in self._kept else None
