"""Allocates the pool's bytes. A part may lie in several spans, so any free byte serves any part."""

from bisect import bisect_left, insort

from .protocol import Slot, Span

ALIGNMENT = 16 << 10  # bytes; spans start on its multiples
SLACK = 1 / 32  # of the pool may lie free in small spans. With none, spans would only get smaller


class Allocator:
    def __init__(self, size: int) -> None:
        self.size = size // ALIGNMENT * ALIGNMENT
        self.free_bytes = 0
        self._ends: dict[int, int] = {}  # of the free spans, by their starts
        self._starts: dict[int, int] = {}
        self._by_length: list[tuple[int, int]] = []  # with the start
        self._add(0, self.size)

    def is_fragmented(self, length: int) -> bool:
        """Return whether it is worth freeing more, to keep a part of that length in one span."""
        longest = self._by_length[-1][0] if self._by_length else 0
        return longest < length and self.free_bytes < length + SLACK * self.size

    def take(self, length: int) -> Slot:
        """Return the shortest span that fits, or else the longest ones. Enough must be free."""
        spans: list[Span] = []
        while length:
            place = min(bisect_left(self._by_length, (length, 0)), len(self._by_length) - 1)
            start, end = self._remove(self._by_length[place][1])
            spans.append((start, taken := min(length, end - start)))
            self._add(start + rounded(taken), end)
            length -= taken
        return tuple(spans)

    def take_whole(self, length: int, count: int) -> list[Slot]:
        """Return what `count` calls of `take` would, but stop before a slot of several spans."""
        if not length:
            return [()] * count
        slots: list[Slot] = []
        step, spans = rounded(length), self._by_length
        while len(slots) < count and (place := bisect_left(spans, (length, 0))) < len(spans):
            start, end = self._remove(spans[place][1])
            stop = min(end - (end - start) % step, start + (count - len(slots)) * step)
            slots += [((at, length),) for at in range(start, stop, step)]
            self._add(stop, end)
        return slots

    def release(self, slot: Slot) -> None:
        for start, length in slot:
            end = start + rounded(length)
            if end in self._ends:
                _, end = self._remove(end)
            if start in self._starts:
                start, _ = self._remove(self._starts[start])
            self._add(start, end)

    def _add(self, start: int, end: int) -> None:
        if start < end:
            self._ends[start], self._starts[end] = end, start
            insort(self._by_length, (end - start, start))
            self.free_bytes += end - start

    def _remove(self, start: int) -> tuple[int, int]:
        end = self._ends.pop(start)
        del self._starts[end], self._by_length[bisect_left(self._by_length, (end - start, start))]
        self.free_bytes -= end - start
        return start, end


def rounded(length: int) -> int:
    return -(-length // ALIGNMENT) * ALIGNMENT
