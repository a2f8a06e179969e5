"""Whether local rendering gives prompts of the length that replies state."""

from typing import NamedTuple

DOUBT_AT = 5  # disagreements more than agreements, lately; a rare odd request never gets there
MOST_DOUBT = 7  # so three agreements restore trust
DOUBT_LASTS_S = 60.0  # after the last disagreement, since many streams state no length


class Shape(NamedTuple):
    """Requests that a pod's flags or release would change alike."""

    model: str | None
    api: str
    tools: bool


class Agreement:
    def __init__(self) -> None:
        self.counts = {"agreed": 0, "disagreed": 0}
        self._doubts: dict[Shape, tuple[int, float]] = {}  # how much, and until when

    def note(self, shape: Shape, agreed: bool, now: float) -> None:
        self.counts["agreed" if agreed else "disagreed"] += 1
        doubt, until = self._doubts.get(shape, (0, now))
        if agreed:
            self._doubts[shape] = max(doubt - 1, 0), until
        else:
            self._doubts[shape] = min(doubt + 1, MOST_DOUBT), now + DOUBT_LASTS_S

    def doubts(self, shape: Shape, now: float) -> bool:
        doubt, until = self._doubts.get(shape, (0, now))
        return doubt >= DOUBT_AT and now < until

    def doubted(self, now: float) -> list[Shape]:
        return [shape for shape in self._doubts if self.doubts(shape, now)]
