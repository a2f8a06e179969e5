"""Records what each sequencer does to its cache, so that `kvfold replay` can do the same.

Only the subscriber's thread calls these classes, so a checkpoint falls between two batches.
"""

import itertools
import time
from collections.abc import Iterable, Iterator
from typing import Any

from ...decoder.records import (
    BatchRecord,
    PodRecord,
    Record,
    RemovedRecord,
    RestartRecord,
    SnapshotRecord,
    StartRecord,
    TierBatchRecord,
    TierRecord,
)
from ..core import snapshot
from ..core.shared_tier import TierCache, split_topic
from ..core.snapshot import SavedPod
from ..events.sequencer import Sequencer
from .recorder import RECORD_BYTES, Recorder

PIECE_BYTES = 48 << 10  # of a snapshot, in one line


class StreamRecorder:
    """Records one publisher. `tier` names the shared tier that a pod uses."""

    def __init__(self, recorder: Recorder, seed: int, sequencer: Sequencer[Any], tier: str | None):
        self._recorder, self._seed, self.sequencer, self._tier = recorder, seed, sequencer, tier
        cache = sequencer.cache
        self.is_tier = isinstance(cache, TierCache)
        self.identity: dict[str, Any] = (
            {"tier": cache.name} if self.is_tier else {"pod": cache.name, "dp_rank": cache.dp_rank}
        )
        self._was_reachable = False

    def note_batches(self, first_seq: int, payloads: list[bytes]) -> None:
        size = sum(map(len, payloads)) + RECORD_BYTES * len(payloads)
        self._recorder.add(self._batches(first_seq, payloads, time.time()), size)

    def note_restart(self) -> None:
        self._recorder.add([RestartRecord(**self.identity, t=time.time())])

    def note_resumed(self) -> None:
        self._recorder.add(self.state())

    def note_tier(self, tier: str | None) -> None:
        self._tier = tier
        self._recorder.add([self.declaration()])

    def note_reachability(self) -> None:
        if self.is_tier and self.sequencer.is_current() != self._was_reachable:
            self._recorder.add([self.declaration()])

    def declaration(self) -> Record:
        cache = self.sequencer.cache
        if self.is_tier:
            self._was_reachable = self.sequencer.is_current()
            return TierRecord(cache.name, self._was_reachable, time.time())
        groups = [group.model_dump(exclude_defaults=True) for group in cache.declared]
        about = cache.model, groups or None, cache.dp_rank, self._tier
        return PodRecord(cache.name, *about, time.time())

    def state(self) -> Iterator[Record]:
        """Return the cache's snapshot as records. It is copied now, and encoded when read."""
        sequencer = self.sequencer
        if sequencer.last_seq is None:
            return iter(())
        saved = sequencer.cache.save(sequencer.last_seq) if self.is_tier else [sequencer.save()]
        return self._pieces(filter(None, saved), sequencer.last_seq, time.time())

    def _batches(self, first_seq: int, payloads: list[bytes], now: float) -> Iterator[Record]:
        cache = self.sequencer.cache
        for seq, payload in enumerate(payloads, first_seq):
            if self.is_tier:
                yield TierBatchRecord(cache.name, seq, *split_topic(payload), now)
            else:
                yield BatchRecord(cache.name, seq, payload, now, cache.dp_rank)

    def _pieces(self, saved: Iterable[SavedPod], seq: int, now: float) -> Iterator[Record]:
        data = b""
        for piece in snapshot.encode(self._seed, saved):
            for start in range(0, len(piece), PIECE_BYTES):
                if len(data) >= PIECE_BYTES:
                    yield SnapshotRecord(seq, data, more=True, **self.identity, t=now)
                    data = b""
                data += piece[start : start + PIECE_BYTES]
        yield SnapshotRecord(seq, data, **self.identity, t=now)


class StreamRecorders:
    """Keeps a `StreamRecorder` for each publisher that is followed."""

    def __init__(self, recorder: Recorder, seed: int) -> None:
        self._recorder, self._seed = recorder, seed
        self._streams: dict[Sequencer[Any], StreamRecorder] = {}
        self.add_checkpoint()

    def follow(self, sequencer: Sequencer[Any], tier: str | None) -> None:
        stream = StreamRecorder(self._recorder, self._seed, sequencer, tier)
        # A reload starts a changed pod before it ends the old one, and a log has only the name.
        for old in [each for each in self._streams.values() if each.identity == stream.identity]:
            self.unfollow(old.sequencer)
        sequencer.observer = self._streams[sequencer] = stream
        self._recorder.add([stream.declaration()])

    def unfollow(self, sequencer: Sequencer[Any]) -> None:
        if stream := self._streams.pop(sequencer, None):
            sequencer.observer = None
            self._recorder.add([RemovedRecord(**stream.identity, t=time.time())])

    def note_tier(self, sequencer: Sequencer[Any], tier: str | None) -> None:
        if stream := self._streams.get(sequencer):
            stream.note_tier(tier)

    def add_checkpoint(self) -> None:
        """Add all that a replay needs in order to begin here."""
        streams = self._streams.values()
        start = StartRecord(f"{self._seed:016x}", time.time())
        declarations = [each.declaration() for each in streams]
        states = [each.state() for each in streams]
        self._recorder.add_checkpoint(itertools.chain([start], declarations, *states))
