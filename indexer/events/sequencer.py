"""One publisher's batches, put in order: a state machine with no I/O and no clock of its own.

The rules:
- Batches reach the cache in sequence, and each only once.
- One that comes early is held while the replay socket is asked for those before it.
- A gap that cannot be filled may hide removals, so all entries go and `history` is partial. A batch
  that cannot be read is such a gap.
- No later batch shows that the last one was lost, so an idle publisher's replay socket is asked.
- A sequence number that comes again with other bytes means that the engine has restarted. So that
  this shows even when the new sequence has passed the old, recovery starts at our newest batch.
- A new connection may be to a new process. Unless a replay then repeats our newest batch, the
  entries go. Those from a snapshot are loaded only once it has.

Its driver passes on what the sockets say and, whenever `request` changes, sends that request.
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
REPLAY_ATTEMPTS = 2  # requests in a row that bring nothing new, before giving up
MAX_HELD_BYTES = 256 << 20
REMEMBERED_BATCHES = 4096  # how far the live socket may lag behind a replay
WARNING_INTERVAL_S = 10.0  # between two warnings of one kind about one publisher
CRC_BYTES = 5 << 10  # for more at once zlib lets go of the GIL, which is slow to come back
REFUSED = b""  # stands for a batch that ZMQ would not take
_MALFORMED = "a batch cannot be read"
Cache = TypeVar("Cache", bound=PodCache | TierCache, default=PodCache)


class History(StrEnum):
    COMPLETE = "complete"  # no batch is known to be missing
    RECOVERING = "recovering"
    PARTIAL = "partial"
    SILENT = "silent"  # it serves long prompts, yet nothing arrives; only a gateway can tell


class StreamObserver(Protocol):
    """Is told what a sequencer does to its cache, in the sequencer's thread."""

    def note_batches(self, first_seq: int, payloads: list[bytes]) -> None: ...
    def note_restart(self) -> None: ...
    def note_resumed(self) -> None: ...
    def note_reach(self) -> None: ...


@dataclass(eq=False)
class ReplayRequest:
    start_seq: int
    deadline: float
    progress_from: int  # the sequence number that was due when we asked
    gap_confirmed: bool  # the engine is known to have sent a later batch than the one due
    verifying: bool  # nothing applies until the reply has repeated our newest batch
    attempts: int  # before this one, to no avail
    is_optional: bool  # nothing is known to be missing: it is idle, or a reply may have been cut
    first_seq: int | None = None  # of its reply
    last_seq: int | None = None  # likewise, so far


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
        self._due = 0
        self._first_applied = 0  # since then, none has been skipped
        self._fingerprints = array("Q", bytes(8 * REMEMBERED_BATCHES))
        self._held: dict[int, bytes] = {}
        self._held_bytes = 0
        self._lost = False
        self._is_unsure = saved is not None  # whether there is a gap, until a batch or reply shows
        self._newest_live = 0  # on this connection
        self._warned_at: dict[str, float] = {}
        self._saved = saved if can_replay else None
        if self._saved:
            self._first_applied, self._due = self._saved.last_seq, self._saved.last_seq + 1
            self._fingerprints[self._first_applied % REMEMBERED_BATCHES] = self._saved.fingerprint

    @property
    def history(self) -> History:
        request = self.request
        if self._awaits_connection or (request and (self._held or not request.is_optional)):
            return History.RECOVERING
        return History.PARTIAL if self._lost or self._is_unsure else History.COMPLETE

    def is_current(self) -> bool:
        """Whether the publisher is there, and is the one whose batches the cache has."""
        return self.is_connected and not self._is_in_doubt()

    def save(self: "Sequencer[PodCache]") -> SavedPod | None:
        if self.last_seq is None:
            return self._saved
        cache, fingerprint = self.cache, self._fingerprints[self.last_seq % REMEMBERED_BATCHES]
        identity = cache.name, cache.dp_rank, cache.model
        return SavedPod(*identity, self.last_seq, fingerprint, self._lost, cache.save())

    def on_connect(self, now: float) -> None:
        """The live socket has connected. What came before that is only in the replay buffer."""
        self._drop_held()
        self._newest_live = 0
        if self._can_replay:
            self._ask(now, verifying=self._due > 0)
        elif self._due > 0:
            self._give_up(now, in_doubt=True)
        self.is_connected, self._awaits_connection = True, False

    def on_disconnect(self) -> None:
        self._awaits_connection |= self.is_connected
        self.is_connected = False

    def on_live(self, seq: int, payload: bytes, now: float) -> None:
        self.arrivals += 1
        if seq < self._due and not self._is_repeat(seq, payload):
            if seq <= self._newest_live or self._remembers(seq):
                self._drop_held()
                self._start_over(now)
            elif self._can_replay and not self._is_in_doubt():  # it may only lag behind a replay
                self._ask(now, verifying=True)
        self._newest_live = seq
        self._take(seq, payload, now)
        if self._held and not self.request:
            if self._can_replay:
                self._ask(now)
            else:
                self._give_up(now)

    def on_live_run(self, first_seq: int, payloads: list[bytes], now: float) -> None:
        """`on_live` for batches whose numbers follow one another."""
        if first_seq == self._due and not (self._held or self.request or self._saved):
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
            self._drop_held()  # they may be the old process's, and can be asked for again
            self._start_over(now)
            return
        if self._saved and not self._resume(self._saved, now):
            return
        request.verifying = False
        request.first_seq = seq if request.first_seq is None else request.first_seq
        request.last_seq = seq
        request.gap_confirmed |= seq > self._due
        self._take(seq, payload, now)

    def on_replay_refused(self, now: float) -> None:
        """ZMQ has hung up at a message that is too large. The reply can only go on behind it."""
        request = self.request
        if request and request.last_seq is not None and request.last_seq + 1 == self._due:
            self._take(self._due, REFUSED, now)
            self._ask(now, overlap=False)

    def on_idle(self, now: float) -> None:
        """Nothing has come on the live socket for a while."""
        if self._can_replay and self.is_connected and not self.request:
            self._ask(now, is_optional=True)

    def on_replay_end(self, now: float) -> None:
        request = self.request
        if not request:
            return
        if request.verifying:  # it has not got as far as we have
            self._drop_held()
            self._start_over(now)
            return
        self._is_unsure, has_advanced = False, self._due > request.progress_from
        if self._held and request.gap_confirmed and not has_advanced:
            if self._was_repeated(request) and request.attempts + 1 < REPLAY_ATTEMPTS:
                self._ask(now, attempts=request.attempts + 1, overlap=False)  # it has what we lack
                return
            self._skip_to(min(self._held), now)
        if self._held:
            self._ask(now, overlap=request.first_seq is None)
        elif has_advanced and not self._newest_live:
            self._ask(now, overlap=False, is_optional=True)
        else:
            self.request = None

    def on_time(self, now: float) -> None:
        request = self.request
        if not request or now < request.deadline:
            return
        lacks_only_an_end = request.attempts > 0 and self._was_repeated(request)
        if self._due > request.progress_from:  # older engines drop replies, the last included
            self._ask(now, is_optional=request.is_optional and not self._held)
        elif not self._held and (request.is_optional or lacks_only_an_end):
            self.request = None
            self._is_unsure &= request.is_optional
        elif request.attempts + 1 < REPLAY_ATTEMPTS:
            self._ask(now, request.verifying, request.attempts + 1)
        else:
            self._warn("its replay socket does not answer", now)
            self._give_up(now)

    def on_restart(self, now: float) -> None:
        """A log says so."""
        self._drop_held()
        self._start_over(now)

    def on_loaded(self, last_seq: int, is_partial: bool) -> None:
        """A log's snapshot has been put in the cache."""
        self.last_seq = self._newest_live = last_seq
        self._due = self._first_applied = last_seq + 1
        self._lost = is_partial

    def on_malformed(self, problem: str, now: float) -> None:
        self.malformed_batches += 1
        self._warn(_MALFORMED, now, f"{problem} ({self.malformed_batches} so far)")

    def _take(self, seq: int, payload: bytes, now: float) -> None:
        if seq >= self._due and seq not in self._held:
            self._held[seq] = payload
            self._held_bytes += len(payload)
        if not self._is_in_doubt():
            self._drain(now)
        if self._held_bytes > MAX_HELD_BYTES:
            self._give_up(now)

    def _drain(self, now: float) -> None:
        while (payload := self._held.pop(self._due, None)) is not None:
            self._held_bytes -= len(payload)
            self._apply([payload], now)

    def _apply(self, payloads: list[bytes], now: float) -> None:
        self._is_unsure = False
        if self.observer:  # first, so that no query that saw them is logged before them
            self.observer.note_batches(self._due, payloads)
        while payloads:
            taken, is_well_formed = self.cache.apply_some(payloads)
            if not is_well_formed:
                self._leave_out(self._due + taken - 1, payloads[taken - 1], now)
            for payload in payloads[:taken]:
                self._fingerprints[self._due % REMEMBERED_BATCHES] = _fingerprint(payload)
                self._due += 1
            self.last_seq, payloads = self._due - 1, payloads[taken:]

    def _leave_out(self, seq: int, payload: bytes, now: float) -> None:
        fault: object = f"it is empty, or over the limit of {MAX_PAYLOAD_BYTES} bytes"
        if payload != REFUSED and self._may_warn(_MALFORMED, now):  # this takes the slow decoder
            fault = self.cache.fault_in(payload)
        self.on_malformed(f"batch {seq}: {fault}; its entries were dropped", now)
        self._note_gap()

    def _note_gap(self) -> None:
        self._lost = True
        self.cache.clear(keep_layout=True)
        self.gaps += 1

    def _drop_held(self) -> None:
        self._held, self._held_bytes = {}, 0

    def _is_in_doubt(self) -> bool:
        return bool(self._saved or (self.request and self.request.verifying))

    def _remembers(self, seq: int) -> bool:
        return max(self._first_applied, self._due - REMEMBERED_BATCHES) <= seq < self._due

    def _is_repeat(self, seq: int, payload: bytes) -> bool:
        known = self._fingerprints[seq % REMEMBERED_BATCHES]
        return self._remembers(seq) and known == _fingerprint(payload)

    def _was_repeated(self, request: ReplayRequest) -> bool:
        """Whether its reply began with our newest batch."""
        return request.first_seq == self._due - 1

    def _ask(
        self,
        now: float,
        verifying: bool = False,
        attempts: int = 0,
        *,
        overlap: bool = True,
        is_optional: bool = False,
    ) -> None:
        if overlap and not verifying:  # a reply could not get past a batch that was refused
            overlap = not self._is_repeat(self._due - 1, REFUSED)
        self.request = ReplayRequest(
            start_seq=max(self._due - overlap, 0),
            deadline=now + REPLAY_SILENCE_S,
            progress_from=self._due,
            gap_confirmed=bool(self._held),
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
            self._start_over(now)
            return False
        log.info("pod %s: resumed from the snapshot, at batch %d", saved.name, saved.last_seq)
        self._saved, self.last_seq, self._lost = None, saved.last_seq, saved.is_partial
        if self.observer:
            self.observer.note_resumed()
        return True

    def _give_up(self, now: float, *, in_doubt: bool = False) -> None:
        """Go on with what has come, without the replay socket."""
        self._is_unsure = True
        if in_doubt or self._is_in_doubt():
            self._start_over(now)
        self._drain(now)
        for seq in sorted(self._held):
            if seq in self._held:
                self._skip_to(seq, now)
        self.request = None

    def _skip_to(self, resume_at: int, now: float) -> None:
        missing = f"batches {self._due} to {resume_at - 1}"
        self._warn("events were lost, so hits will be missed for a while", now, missing)
        self._note_gap()
        self._due = self._first_applied = resume_at
        self._drain(now)

    def _start_over(self, now: float) -> None:
        self._warn("it may have restarted, so its entries were dropped", now)
        self._saved, self.last_seq, self._due, self._first_applied = None, None, 0, 0
        if self._can_replay:
            self._ask(now)
        if self.observer:
            self.observer.note_restart()
        self.cache.clear()
        self.restarts += 1
        self._lost = False

    def _may_warn(self, what: str, now: float) -> bool:
        return what not in self._warned_at or now >= self._warned_at[what] + WARNING_INTERVAL_S

    def _warn(self, what: str, now: float, detail: str = "") -> None:
        if self._may_warn(what, now):
            self._warned_at[what] = now
            log.warning("pod %s: %s%s", self.cache.name, what, detail and f": {detail}")


def _fingerprint(payload: bytes) -> int:
    """Every payload has a timestamp, so another process's batch of the same number differs."""
    crc = zlib.crc32(payload[:CRC_BYTES])
    for start in range(CRC_BYTES, len(payload), CRC_BYTES):
        crc = zlib.crc32(payload[start : start + CRC_BYTES], crc)
    return (len(payload) << 32 | crc) % 2**64
