"""The pool's free bytes. A part may lie in several spans, so any free byte serves any part."""

from .protocol import Slot, Span

GRAIN = 16 << 10  # bytes. Spans start on its multiples, so none is too short to copy at full speed


class Space:
    def __init__(self, size: int) -> None:
        self.size = self.free = size // GRAIN * GRAIN
        self._ends = {0: self.size} if self.size else {}  # of the free spans, by their starts
        self._starts = {end: start for start, end in self._ends.items()}

    def take(self, length: int) -> Slot:
        """There must be that many bytes free."""
        spans: list[Span] = []
        while length:
            start, end = self._ends.popitem()
            taken = min(length, end - start)
            rest = start + rounded(taken)
            if rest < end:
                self._ends[rest], self._starts[end] = end, rest
            else:
                del self._starts[end]
            self.free -= rest - start
            spans.append((start, taken))
            length -= taken
        return tuple(spans)

    def give_back(self, slot: Slot) -> None:
        for start, length in slot:
            end = start + rounded(length)
            self.free += end - start
            if end in self._ends:
                end = self._ends.pop(end)
            start = self._starts.pop(start, start)
            self._ends[start], self._starts[end] = end, start


def rounded(length: int) -> int:
    return -(-length // GRAIN) * GRAIN
