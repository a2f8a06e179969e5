"""For which requests local rendering is trusted, and when it is next compared with a pod's.

A pod's ids settle it at once. The lengths that replies state are weaker evidence, but they cost
nothing, and they come also from pods that cannot be asked.
"""

from collections import Counter
from typing import Any, NamedTuple

FIRST_SAMPLES = 8  # of a shape; they reach the turns in which a conversation has tool calls
SAMPLE_EVERY_S = 10.0  # after those
EQUAL_TO_TRUST = 16  # comparisons in a row, since only some requests of a shape may differ
DOUBT_AT = 5  # wrong lengths more than right ones, lately; a rare odd request never gets there
MAX_DOUBT = 7  # so three right lengths restore trust
DOUBT_LASTS_S = 60.0  # after the last wrong length, since many streams state none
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


class Shape(NamedTuple):
    """Requests that a pod's flags or release would change alike."""

    model: str | None
    api: str
    tools: bool
    options: frozenset[str] = frozenset()

    def describe(self) -> dict[str, Any]:
        return self._asdict() | {"options": sorted(self.options)}


class Agreement:
    def __init__(self) -> None:
        self.lengths = {"agreed": 0, "disagreed": 0}
        self.ids = {"agreed": 0, "disagreed": 0}
        self._doubts: dict[Shape, tuple[int, float]] = {}  # by lengths: how much, and until when
        self._owed: dict[Shape, int] = {}  # equal comparisons that a shape needs to be trusted
        self._compared: set[Shape] = set()
        self._samples: Counter[Shape] = Counter()
        self._next_sample: dict[Shape, float] = {}

    def note_length(self, shape: Shape, agreed: bool, now: float) -> None:
        self.lengths["agreed" if agreed else "disagreed"] += 1
        doubt, until = self._doubts.get(shape, (0, now))
        if agreed:
            self._doubts[shape] = max(doubt - 1, 0), until
        else:
            self._doubts[shape] = min(doubt + 1, MAX_DOUBT), now + DOUBT_LASTS_S

    def note_ids(self, shape: Shape, agreed: bool) -> None:
        self.ids["agreed" if agreed else "disagreed"] += 1
        self._compared.add(shape)
        if not agreed:
            self._owed[shape] = EQUAL_TO_TRUST
        elif self._owed.get(shape, 0) > 1:
            self._owed[shape] -= 1
        elif self._owed.pop(shape, None):
            self._samples[shape] = 0
            self._next_sample.pop(shape, None)

    def is_due(self, shape: Shape, now: float) -> bool:
        return now >= self._next_sample.get(shape, now)

    def note_sample(self, shape: Shape, now: float) -> None:
        """An attempt counts even if it fails, so a pod that cannot answer is rarely asked."""
        self._samples[shape] += 1
        if self._samples[shape] >= FIRST_SAMPLES:
            self._next_sample[shape] = now + SAMPLE_EVERY_S

    def doubts(self, shape: Shape, now: float) -> bool:
        if self._owed and (shape in self._owed or self._is_suspect(shape)):
            return True
        doubt, until = self._doubts.get(shape, (0, now))
        return doubt >= DOUBT_AT and now < until

    def doubted(self, now: float) -> list[Shape]:
        return [shape for shape in self._doubts | self._owed if self.doubts(shape, now)]

    def _is_suspect(self, shape: Shape) -> bool:
        """A shape that was never compared is not trusted while another of its API differs."""
        alike = ((other.model, other.api) == (shape.model, shape.api) for other in self._owed)
        return shape not in self._compared and any(alike)
