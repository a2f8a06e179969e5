"""The hit ratio of one cache that evicts the least recently used block, for every size at once.

A stretch of `n` tokens at reuse distance `d` gives a cache of size `c` a hit of `c - d`, kept
between 0 and `n`. That is one ramp which starts at `d`, less one which starts at `d + n`. Ramps
that start close together are summed, so the memory is constant.
"""

from collections import Counter

from .findings import CurvePoint

PRECISION_BITS = 10  # sizes with no more significant bits are exact, and others are within 0.1%
STEPS_PER_DOUBLING = 4
SMALLEST = 64


class _Ramps:
    def __init__(self) -> None:
        self._slopes: Counter[int] = Counter()  # these two, by where the ramps start, rounded down
        self._starts: Counter[int] = Counter()

    def add(self, distance: int, tokens: int) -> None:
        for start, slope in ((distance, 1), (distance + tokens, -1)):
            dropped = max(0, start.bit_length() - PRECISION_BITS)
            self._slopes[key := start >> dropped << dropped] += slope
            self._starts[key] += slope * start

    def hit_tokens(self, size: int) -> int:
        dropped = max(0, size.bit_length() - PRECISION_BITS)
        size = -(-size >> dropped) << dropped
        begun = ((key, slope) for key, slope in self._slopes.items() if key < size)
        return sum(slope * size - self._starts[key] for key, slope in begun)


class Curve:
    def __init__(self) -> None:
        self._prompts, self._replies = _Ramps(), _Ramps()
        self._enough = 0  # the size past which nothing is gained

    def add(self, distance: int, tokens: int, *, is_reply: bool = False) -> None:
        if tokens > 0:
            (self._replies if is_reply else self._prompts).add(distance, tokens)
            self._enough = max(self._enough, distance + tokens)

    def points(self, prompt_tokens: int, today: int) -> list[CurvePoint]:
        """Return the curve until it is flat, with today's size and twice that among its points."""
        sizes, size = {today, 2 * today} - {0}, SMALLEST
        last = max(self._enough, 4 * today, 4 * SMALLEST)
        while size < last:
            sizes.add(size)
            size += (1 << size.bit_length() - 1) // STEPS_PER_DOUBLING
        points = []
        for each in sorted({*sizes, size}):
            prompts, replies = self._prompts.hit_tokens(each), self._replies.hit_tokens(each)
            ratio, without = (round(hit / prompt_tokens, 6) for hit in (prompts + replies, prompts))
            points.append(CurvePoint(each, ratio, without, each == today))
        return points
