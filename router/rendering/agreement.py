"""Tracks for which requests local rendering is trusted, and when it is next checked on a pod.

A pod's ids settle it at once. The lengths that replies state are weaker evidence, but they cost
nothing, and they come also from pods that cannot be asked.
"""

from collections import Counter
from typing import Any

import msgspec

FIRST_SAMPLES = 8  # of a shape; they reach the turns in which a conversation has tool calls
SAMPLE_EVERY_S = 10.0  # after those
EQUAL_TO_TRUST = 16  # comparisons in a row, since only some requests of a shape may differ
DISTRUST_AT = 5  # wrong lengths more than right ones, lately; a rare odd request never gets there
MAX_MISMATCHES = 7  # so three right lengths restore trust
DISTRUST_TTL_S = 60.0  # after the last wrong length, since many streams state none
OPTIONS = frozenset(  # the fields of a request that can change how its messages are rendered
    {
        "chat_template_kwargs",
        "continue_final_message",
        "documents",
        "output_config",
        "reasoning",
        "reasoning_effort",
        "response_format",
        "thinking",
        "tool_choice",
    }
)


class RequestShape(msgspec.Struct, frozen=True, cache_hash=True, gc=False):
    """A class of requests whose rendering a pod's flags or release would change alike."""

    model: str | None
    api: str
    tools: bool
    options: frozenset[str] = frozenset()

    def describe(self) -> dict[str, Any]:
        return msgspec.structs.asdict(self) | {"options": sorted(self.options)}


class Agreement:
    def __init__(self) -> None:
        self.lengths = {"agreed": 0, "disagreed": 0}
        self.ids = {"agreed": 0, "disagreed": 0}
        self._mismatches: dict[RequestShape, tuple[int, float]] = {}  # count, expiry
        self._matches_needed: dict[RequestShape, int] = {}  # equal comparisons until it is trusted
        self._compared: set[RequestShape] = set()
        self._samples: Counter[RequestShape] = Counter()
        self._next_sample: dict[RequestShape, float] = {}

    def note_length(self, shape: RequestShape, agreed: bool, now: float) -> None:
        self.lengths["agreed" if agreed else "disagreed"] += 1
        mismatches, until = self._mismatches.get(shape, (0, now))
        if agreed:
            self._mismatches[shape] = max(mismatches - 1, 0), until
        else:
            self._mismatches[shape] = min(mismatches + 1, MAX_MISMATCHES), now + DISTRUST_TTL_S

    def note_ids(self, shape: RequestShape, agreed: bool) -> None:
        self.ids["agreed" if agreed else "disagreed"] += 1
        self._compared.add(shape)
        if not agreed:
            self._matches_needed[shape] = EQUAL_TO_TRUST
        elif self._matches_needed.get(shape, 0) > 1:
            self._matches_needed[shape] -= 1
        elif self._matches_needed.pop(shape, None):
            self._samples[shape] = 0
            self._next_sample.pop(shape, None)

    def is_due(self, shape: RequestShape, now: float) -> bool:
        return now >= self._next_sample.get(shape, now)

    def note_sample(self, shape: RequestShape, now: float) -> None:
        """Count a comparison, even if it fails, so a pod that cannot answer is rarely asked."""
        self._samples[shape] += 1
        if self._samples[shape] >= FIRST_SAMPLES:
            self._next_sample[shape] = now + SAMPLE_EVERY_S

    def distrusts(self, shape: RequestShape, now: float) -> bool:
        if self._matches_needed and (shape in self._matches_needed or self._is_suspect(shape)):
            return True
        mismatches, until = self._mismatches.get(shape, (0, now))
        return mismatches >= DISTRUST_AT and now < until

    def distrusted(self, now: float) -> list[RequestShape]:
        return [
            shape for shape in self._mismatches | self._matches_needed if self.distrusts(shape, now)
        ]

    def _is_suspect(self, shape: RequestShape) -> bool:
        """Return whether the shape was never compared, while another of its API differs."""
        alike = (
            (other.model, other.api) == (shape.model, shape.api) for other in self._matches_needed
        )
        return shape not in self._compared and any(alike)
