"""`Sequencer` puts one publisher's batches in order. It has no I/O and no clock of its own.

The rules:
- Batches reach the cache in sequence, and each only once.
- A batch that comes early is pending while the replay socket is asked for those before it.
- A gap that cannot be filled may hide removals, so all blocks are dropped and `history` is partial.
  A batch that cannot be read is such a gap.
- No later batch shows that the last one was lost, so an idle publisher's replay socket is asked.
- A sequence number that comes again with other bytes means that the engine has restarted. So that
  this shows even when the new sequence has passed the old, a replay starts at our newest batch.
- A new connection may be to a new process. Unless a replay then repeats our newest batch, the
  blocks are dropped. A snapshot's blocks are loaded only after such a repeat.

The caller passes on what the sockets deliver and, whenever `request` changes, sends that request.
"""

import logging
import zlib
from array import array
from dataclasses import dataclass
from enum import StrEnum
from typing import Generic, Protocol

from typing_extensions import TypeVar

from ...cext.wire.batch import MAX_PAYLOAD_BYTES
from ..core.cache import PodCache
from ..core.shared_tier import TierCache
from ..core.snapshot import SavedPod

log = logging.getLogger(__name__)

REPLAY_SILENCE_S = 1.5  # an idle engine answers in about 0.1 s
REPLAY_ATTEMPTS = 2  # requests in a row that bring nothing new, before the replay is abandoned
MAX_PENDING_BYTES = 256 << 20
REMEMBERED_BATCHES = 4096  # how far the live socket may lag behind a replay
WARNING_INTERVAL_S = 10.0  # between two warnings of one kind about one publisher
CRC_BYTES = 5 << 10  # for more at once zlib releases the GIL, which is slow to get back
REFUSED = b""  # stands for a batch that ZMQ would not take
_MALFORMED = "a batch cannot be read"
Cache = TypeVar("Cache", bound=PodCache | TierCache, default=PodCache)


class History(StrEnum):
    COMPLETE = "complete"  # no batch is known to be missing
    RECOVERING = "recovering"
    PARTIAL = "partial"
    SILENT = "silent"  # it serves long prompts, yet nothing arrives; only a gateway can tell


class StreamObserver(Protocol):
    """An observer is told what a sequencer does to its cache, in the sequencer's thread."""

    def note_batches(self, first_seq: int, payloads: list[bytes]) -> None: ...
    def note_restart(self) -> None: ...
    def note_resumed(self) -> None: ...
    def note_reachability(self) -> None: ...


@dataclass(eq=False)
class ReplayRequest:
    start_seq: int
    deadline: float
    progress_from: int  # the next sequence number when the request was made
    gap_confirmed: bool  # the engine is known to have sent a batch later than the next one
    verifying: bool  # nothing applies until the reply has repeated our newest batch
    attempts: int  # failed requests before this one
    is_optional: bool  # nothing is known to be missing: it is idle, or a reply may have been cut
    first_seq: int | None = None  # the first in its reply
    last_seq: int | None = None  # the last in its reply so far


class Sequencer(Generic[Cache]):
    def __init__(
        self, cache: Cache, *, can_replay: bool = False, saved: SavedPod | None = None
    ) -> None:
        self.cache = cache
        self.observer: StreamObserver | None = None
        self.request: ReplayRequest | None = None
        self.last_seq: int | None = None  # the newest batch that scores reflect
        self.is_connected = False
        self.arrivals = 0  # messages on the live socket
        self.malformed_batches = 0
        self.gaps = 0  # that could not be filled
        self.restarts = 0  # that were seen, or could not be ruled out
        self._can_replay = can_replay
        self._awaits_connection = can_replay
        self._next_seq = 0
        self._first_applied = 0  # since then, none has been skipped
        self._fingerprints = array("Q", bytes(8 * REMEMBERED_BATCHES))
        self._pending: dict[int, bytes] = {}
        self._pending_bytes = 0
        self._is_partial = False
        self._may_have_gap = saved is not None  # until a batch or a reply settles it
        self._newest_live = 0  # on this connection
        self._warned_at: dict[str, float] = {}
        self._saved = saved if can_replay else None
        if self._saved:
            self._first_applied, self._next_seq = self._saved.last_seq, self._saved.last_seq + 1
            self._fingerprints[self._first_applied % REMEMBERED_BATCHES] = self._saved.fingerprint

    @property
    def history(self) -> History:
        request = self.request
        if self._awaits_connection or (request and (self._pending or not request.is_optional)):
            return History.RECOVERING
        return History.PARTIAL if self._is_partial or self._may_have_gap else History.COMPLETE

    def is_current(self) -> bool:
        """Whether the publisher is connected, and is the process whose batches the cache has."""
        return self.is_connected and not self._is_unverified()

    def save(self: "Sequencer[PodCache]") -> SavedPod | None:
        if self.last_seq is None:
            return self._saved
        cache, fingerprint = self.cache, self._fingerprints[self.last_seq % REMEMBERED_BATCHES]
        identity = cache.name, cache.dp_rank, cache.model
        return SavedPod(*identity, self.last_seq, fingerprint, self._is_partial, cache.save())

    def on_connect(self, now: float) -> None:
        """The live socket has connected. What came before that is only in the replay buffer."""
        self._drop_pending()
        self._newest_live = 0
        if self._can_replay:
            self._request(now, verifying=self._next_seq > 0)
        elif self._next_seq > 0:
            self._abandon_replay(now, unverified=True)
        self.is_connected, self._awaits_connection = True, False

    def on_disconnect(self) -> None:
        self._awaits_connection |= self.is_connected
        self.is_connected = False

    def on_live(self, seq: int, payload: bytes, now: float) -> None:
        self.arrivals += 1
        if seq < self._next_seq and not self._is_repeat(seq, payload):
            if seq <= self._newest_live or self._remembers(seq):
                self.on_restart(now)
            elif self._can_replay and not self._is_unverified():  # it may only lag behind a replay
                self._request(now, verifying=True)
        self._newest_live = seq
        self._take(seq, payload, now)
        if self._pending and not self.request:
            if self._can_replay:
                self._request(now)
            else:
                self._abandon_replay(now)

    def on_live_run(self, first_seq: int, payloads: list[bytes], now: float) -> None:
        """Call `on_live` for batches with consecutive numbers, in one step where possible."""
        if first_seq == self._next_seq and not (self._pending or self.request or self._saved):
            self.arrivals += len(payloads)
            self._newest_live = first_seq + len(payloads) - 1
            self._apply(payloads, now)
        else:
            for seq, payload in enumerate(payloads, first_seq):
                self.on_live(seq, payload, now)

    def on_replayed(self, seq: int, payload: bytes, now: float) -> None:
        request = self.request
        if not request or seq < request.start_seq:
            return
        request.deadline = now + REPLAY_SILENCE_S
        if (request.verifying or self._remembers(seq)) and not self._is_repeat(seq, payload):
            self.on_restart(now)
            return
        if self._saved and not self._resume(self._saved, now):
            return
        request.verifying = False
        request.first_seq = seq if request.first_seq is None else request.first_seq
        request.last_seq = seq
        request.gap_confirmed |= seq > self._next_seq
        self._take(seq, payload, now)

    def on_replay_refused(self, now: float) -> None:
        """ZMQ has disconnected at an oversized message, so the replay must go on after it."""
        request = self.request
        if request and request.last_seq is not None and request.last_seq + 1 == self._next_seq:
            self._take(self._next_seq, REFUSED, now)
            self._request(now, overlap=False)

    def on_idle(self, now: float) -> None:
        """Nothing has come on the live socket for a while."""
        if self._can_replay and self.is_connected and not self.request:
            self._request(now, is_optional=True)

    def on_replay_end(self, now: float) -> None:
        request = self.request
        if not request:
            return
        if request.verifying:  # the engine is behind us, so it is a new process
            self.on_restart(now)
            return
        self._may_have_gap, has_advanced = False, self._next_seq > request.progress_from
        if self._pending and request.gap_confirmed and not has_advanced:
            if self._was_repeated(request) and request.attempts + 1 < REPLAY_ATTEMPTS:
                # The engine still has the missing batch.
                self._request(now, attempts=request.attempts + 1, overlap=False)
                return
            self._skip_to(min(self._pending), now)
        if self._pending:
            self._request(now, overlap=request.first_seq is None)
        elif has_advanced and not self._newest_live:
            self._request(now, overlap=False, is_optional=True)
        else:
            self.request = None

    def on_time(self, now: float) -> None:
        request = self.request
        if not request or now < request.deadline:
            return
        lacks_only_an_end = request.attempts > 0 and self._was_repeated(request)
        if self._next_seq > request.progress_from:  # older engines drop replies, the last included
            self._request(now, is_optional=request.is_optional and not self._pending)
        elif not self._pending and (request.is_optional or lacks_only_an_end):
            self.request = None
            self._may_have_gap &= request.is_optional
        elif request.attempts + 1 < REPLAY_ATTEMPTS:
            self._request(now, request.verifying, request.attempts + 1)
        else:
            self._warn("its replay socket does not answer", now)
            self._abandon_replay(now)

    def on_restart(self, now: float) -> None:
        """The engine has restarted, as its batches or an event log show."""
        self._drop_pending()  # they may be the old process's, and can be requested again
        self._reset(now)

    def on_loaded(self, last_seq: int, is_partial: bool) -> None:
        """An event log's snapshot has been loaded into the cache."""
        self.last_seq = self._newest_live = last_seq
        self._next_seq = self._first_applied = last_seq + 1
        self._is_partial = is_partial

    def on_malformed(self, problem: str, now: float) -> None:
        self.malformed_batches += 1
        self._warn(_MALFORMED, now, f"{problem} ({self.malformed_batches} so far)")

    def _take(self, seq: int, payload: bytes, now: float) -> None:
        if seq >= self._next_seq and seq not in self._pending:
            self._pending[seq] = payload
            self._pending_bytes += len(payload)
        if not self._is_unverified():
            self._apply_pending(now)
        if self._pending_bytes > MAX_PENDING_BYTES:
            self._abandon_replay(now)

    def _apply_pending(self, now: float) -> None:
        while (payload := self._pending.pop(self._next_seq, None)) is not None:
            self._pending_bytes -= len(payload)
            self._apply([payload], now)

    def _apply(self, payloads: list[bytes], now: float) -> None:
        self._may_have_gap = False
        if self.observer:  # first, so that no query that saw them is logged before them
            self.observer.note_batches(self._next_seq, payloads)
        while payloads:
            taken, is_well_formed = self.cache.apply_some(payloads)
            if not is_well_formed:
                self._skip_malformed(self._next_seq + taken - 1, payloads[taken - 1], now)
            for payload in payloads[:taken]:
                self._fingerprints[self._next_seq % REMEMBERED_BATCHES] = _fingerprint(payload)
                self._next_seq += 1
            self.last_seq, payloads = self._next_seq - 1, payloads[taken:]

    def _skip_malformed(self, seq: int, payload: bytes, now: float) -> None:
        reason: object = f"it is empty, or over the limit of {MAX_PAYLOAD_BYTES} bytes"
        if payload != REFUSED and self._may_warn(_MALFORMED, now):  # this takes the slow decoder
            reason = self.cache.decode_error(payload)
        self.on_malformed(f"batch {seq}: {reason}; its blocks were dropped", now)
        self._note_gap()

    def _note_gap(self) -> None:
        self._is_partial = True
        self.cache.clear(keep_layout=True)
        self.gaps += 1

    def _drop_pending(self) -> None:
        self._pending, self._pending_bytes = {}, 0

    def _is_unverified(self) -> bool:
        return bool(self._saved or (self.request and self.request.verifying))

    def _remembers(self, seq: int) -> bool:
        return max(self._first_applied, self._next_seq - REMEMBERED_BATCHES) <= seq < self._next_seq

    def _is_repeat(self, seq: int, payload: bytes) -> bool:
        known = self._fingerprints[seq % REMEMBERED_BATCHES]
        return self._remembers(seq) and known == _fingerprint(payload)

    def _was_repeated(self, request: ReplayRequest) -> bool:
        """Whether the request's reply began with our newest batch."""
        return request.first_seq == self._next_seq - 1

    def _request(
        self,
        now: float,
        verifying: bool = False,
        attempts: int = 0,
        *,
        overlap: bool = True,
        is_optional: bool = False,
    ) -> None:
        if overlap and not verifying:  # a reply could not get past a batch that was refused
            overlap = not self._is_repeat(self._next_seq - 1, REFUSED)
        self.request = ReplayRequest(
            start_seq=max(self._next_seq - overlap, 0),
            deadline=now + REPLAY_SILENCE_S,
            progress_from=self._next_seq,
            gap_confirmed=bool(self._pending),
            verifying=verifying,
            attempts=attempts,
            is_optional=is_optional,
        )

    def _resume(self, saved: SavedPod, now: float) -> bool:
        assert isinstance(self.cache, PodCache)
        try:
            self.cache.load(saved.blocks)
        except ValueError as error:
            self._warn("its part of the snapshot is unusable", now, str(error))
            self._reset(now)
            return False
        log.info("pod %s: resumed from the snapshot, at batch %d", saved.name, saved.last_seq)
        self._saved, self.last_seq, self._is_partial = None, saved.last_seq, saved.is_partial
        if self.observer:
            self.observer.note_resumed()
        return True

    def _abandon_replay(self, now: float, *, unverified: bool = False) -> None:
        """Go on with the batches that have come, without the replay socket."""
        self._may_have_gap = True
        if unverified or self._is_unverified():
            self._reset(now)
        self._apply_pending(now)
        for seq in sorted(self._pending):
            if seq in self._pending:
                self._skip_to(seq, now)
        self.request = None

    def _skip_to(self, resume_at: int, now: float) -> None:
        missing = f"batches {self._next_seq} to {resume_at - 1}"
        self._warn("events were lost, so hits will be missed for a while", now, missing)
        self._note_gap()
        self._next_seq = self._first_applied = resume_at
        self._apply_pending(now)

    def _reset(self, now: float) -> None:
        self._warn("it may have restarted, so its blocks were dropped", now)
        self._saved, self.last_seq, self._next_seq, self._first_applied = None, None, 0, 0
        if self._can_replay:
            self._request(now)
        if self.observer:
            self.observer.note_restart()
        self.cache.clear()
        self.restarts += 1
        self._is_partial = False

    def _may_warn(self, what: str, now: float) -> bool:
        return what not in self._warned_at or now >= self._warned_at[what] + WARNING_INTERVAL_S

    def _warn(self, what: str, now: float, detail: str = "") -> None:
        if self._may_warn(what, now):
            self._warned_at[what] = now
            log.warning("pod %s: %s%s", self.cache.name, what, detail and f": {detail}")


def _fingerprint(payload: bytes) -> int:
    """Return length and CRC. Payloads have timestamps, so another process's batch differs."""
    crc = zlib.crc32(payload[:CRC_BYTES])
    for start in range(CRC_BYTES, len(payload), CRC_BYTES):
        crc = zlib.crc32(payload[start : start + CRC_BYTES], crc)
    return (len(payload) << 32 | crc) % 2**64
