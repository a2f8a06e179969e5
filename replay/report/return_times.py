"""How long prefixes take to come back."""

from bisect import bisect_left

from .findings import ReturnTime

BOUNDS_S = (1, 3, 10, 30, 60, 180, 600, 1800, 3600, 3 * 3600, 8 * 3600, 24 * 3600)


class ReturnTimes:
    def __init__(self) -> None:
        self._counts = [ReturnTime(bound, 0, 0) for bound in (*BOUNDS_S, None)]

    def add(self, seconds: float, tokens: int, missed_tokens: int) -> None:
        count = self._counts[bisect_left(BOUNDS_S, seconds)]
        count.tokens += tokens
        count.missed_tokens += missed_tokens

    def found(self) -> list[ReturnTime]:
        """Return the counts up to the last that has any."""
        last = max((i for i, count in enumerate(self._counts) if count.tokens), default=-1)
        return self._counts[: last + 1]
