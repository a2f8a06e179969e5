"""The topic of a cache tier's batches, which gives their namespace and its rules for a hit."""

import re
from typing import NamedTuple, Self

_NUMBER = "[0-9]{1,9}"
_FORM = re.compile(
    f"kvfold-tier@([0-9a-f]+)@({_NUMBER})@({_NUMBER})@({_NUMBER}(?:,{_NUMBER})*)@(.+)", re.DOTALL
)


class TierTopic(NamedTuple):
    namespace: str
    chunk_tokens: int
    lookahead: int  # tokens past a chunk that its hash covers
    windows: tuple[int, ...]  # for each group, the last chunks that it needs; 0 for all
    model: str  # as served

    def __bytes__(self) -> bytes:
        numbers = f"{self.chunk_tokens}@{self.lookahead}@{','.join(map(str, self.windows))}"
        return f"kvfold-tier@{self.namespace}@{numbers}@{self.model}".encode()

    @classmethod
    def parse(cls, topic: bytes) -> Self | None:
        """Return the parsed topic, or None if no tier would send it."""
        match = _FORM.fullmatch(topic.decode(errors="replace"))
        if not match or not int(match[2]):
            return None
        windows = tuple(map(int, match[4].split(",")))
        return cls(match[1], int(match[2]), int(match[3]), windows, match[5])
