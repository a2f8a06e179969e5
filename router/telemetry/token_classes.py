"""Why each token of a prompt hit or missed. docs/report.md explains the four classes."""

from collections.abc import Sequence
from typing import NamedTuple

from ...cext.index.seen import SeenPrefixes
from ...indexer import Prompt

BLOCK_SIZE = 16  # vLLM's smallest usual one, and a divisor of the larger ones
REMEMBERED_PREFIXES = 1 << 19  # at least; they take up to about 30 MB


class TokenClasses(NamedTuple):
    hit: int = 0
    first_sight: int = 0
    elsewhere: int = 0
    evicted: int = 0


def usable_tokens(seen: int, prompt_tokens: int, hit_step: int) -> int:
    """Return how much of that prefix a hit can cover: whole blocks, and never the last token."""
    usable = seen if seen < prompt_tokens else max(0, prompt_tokens - 1)
    return usable - usable % hit_step


class SeenPrompts:
    """The prefixes of a gateway's recent prompts, to within 3% of their lengths."""

    def __init__(self) -> None:
        self._prefixes = SeenPrefixes(REMEMBERED_PREFIXES, BLOCK_SIZE)

    def note(self, model: str, prompts: Sequence[Prompt], hit_step: int) -> int:
        """Remember the prompts. Return the tokens that a cache of all earlier ones would hit."""
        total = 0
        for prompt in prompts:
            if seen := self._prefixes.add(model, prompt):
                total += usable_tokens(seen, len(prompt.tokens), hit_step or BLOCK_SIZE)
        return total
