"""A publisher's counts, which go on from one recording to the next."""

from collections import Counter
from typing import Generic, NamedTuple

from ...cext.index.lifetimes import Lifetimes
from ...decoder.records import BatchRecord, TierBatchRecord
from ...indexer import PodCache
from ...indexer.events.sequencer import Cache, Sequencer


class _RecordingEnd(NamedTuple):
    """A recording's last batch, and the totals after it."""

    payload: bytes
    batches: int
    counts: Counter[str]
    lifetimes: tuple[list[float], list[float]]


class Totals(Generic[Cache]):
    """A recorder that starts again reads the replay buffer again.

    That shows when it comes to an earlier recording's last batch, so the totals then go back to
    what they were after that one.
    """

    def __init__(self) -> None:
        self.lifetimes = Lifetimes()
        self.batches = 0
        self.repeats = 0  # batches that are not among those
        self._sequencer: Sequencer[Cache] | None = None
        self._earlier: Counter[str] = Counter()
        self._newest: BatchRecord | TierBatchRecord | None = None
        self._ends: dict[int, _RecordingEnd] = {}  # by sequence number

    @property
    def is_attached(self) -> bool:
        return self._sequencer is not None

    def attach(self, sequencer: Sequencer[Cache]) -> None:
        self._sequencer = sequencer

    def detach(self) -> None:
        self._earlier, self._sequencer = self.counts(), None
        if last := self._newest:  # it may have been stopped short of an earlier recording's end
            self._ends = {seq: end for seq, end in self._ends.items() if seq > last.seq}
            totals = self.batches, self.counts(), self.lifetimes.sums
            self._ends[last.seq] = _RecordingEnd(last.payload, *totals)

    def counts(self) -> Counter[str]:
        counts = self._earlier.copy()
        if sequencer := self._sequencer:
            counts.update(gaps=sequencer.gaps, restarts=sequencer.restarts)
            counts.update(malformed_batches=sequencer.malformed_batches)
            if isinstance(sequencer.cache, PodCache):
                _, stored, removed = sequencer.cache.event_counts
                counts.update(stored_blocks=stored, removed_blocks=removed)
        return counts

    def note(self, record: BatchRecord | TierBatchRecord) -> None:
        """Count a batch that has just been applied."""
        self.batches += 1
        self._newest = record
        end = self._ends.pop(record.seq, None)
        if end and end.payload == record.payload:
            self._earlier.subtract(self.counts())
            self._earlier.update(end.counts)
            self.repeats += self.batches - end.batches
            self.batches, self.lifetimes.sums = end.batches, end.lifetimes
