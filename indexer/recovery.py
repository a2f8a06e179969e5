"""One publisher's batches, put in order: a state machine with no I/O and no clock of its own.

The rules:
- Batches reach the cache in sequence, and each only once.
- One that comes early is held while the replay socket is asked for those before it.
- A gap that cannot be filled may hide removals, so all entries go and `history` is partial.
- A sequence number that comes again with other bytes means that the engine has restarted.
- A new connection may be to a new process. The replay must then repeat our newest batch, or
  the entries go.

Its driver passes on what the sockets say and, whenever `request` changes, sends that request.
"""

import logging
from array import array
from dataclasses import dataclass
from enum import StrEnum

from ..decoder import DecodeError
from .index import PodCache

log = logging.getLogger(__name__)

REPLAY_SILENCE_S = 1.5  # an idle engine answers in about 0.1 s
REPLAY_ATTEMPTS = 2  # unanswered requests in a row before giving up
MAX_HELD_BYTES = 256 << 20
REMEMBERED_BATCHES = 4096  # how far the live socket may lag behind a replay
WARNING_INTERVAL_S = 10.0  # between two warnings of one kind about one publisher


class History(StrEnum):
    COMPLETE = "complete"  # no batch is known to be missing
    RECOVERING = "recovering"
    PARTIAL = "partial"


@dataclass(eq=False)
class ReplayRequest:
    start_seq: int
    deadline: float
    progress_from: int  # the sequence number that was due when we asked
    gap_confirmed: bool  # the engine is known to have sent a later batch than the one due
    silent_attempts: int = 0


class Stream:
    def __init__(self, cache: PodCache, *, can_replay: bool = False) -> None:
        self.cache = cache
        self.request: ReplayRequest | None = None
        self.has_connected = False
        self.malformed_batches = 0
        self.gaps = 0  # that could not be filled
        self._can_replay = can_replay
        self._warned_at: dict[str, float] = {}
        self._start_over()

    def _start_over(self) -> None:
        self.last_seq: int | None = None  # the newest batch that scores reflect
        self._due = 0
        self._first_applied = 0  # since then, none has been skipped
        self._fingerprints = array("q", bytes(8 * REMEMBERED_BATCHES))
        self._held: dict[int, bytes] = {}
        self._held_bytes = 0
        self._lost = False
        self._unverified = False

    @property
    def history(self) -> History:
        if self.request or (self._can_replay and not self.has_connected):
            return History.RECOVERING
        return History.PARTIAL if self._lost else History.COMPLETE

    def on_connect(self, now: float) -> None:
        """The live socket has connected. What came before that is only in the replay buffer."""
        if self._can_replay:
            self._held, self._held_bytes = {}, 0
            self._unverified = self.last_seq is not None
            self._ask(now)
        self.has_connected = True

    def on_live(self, seq: int, payload: bytes, now: float) -> None:
        if seq < self._due and not self._is_repeat(seq, payload):
            self._restart(now)
        self._take(seq, payload, now)
        if self._held and not self.request:
            self._close_gap(now)

    def on_replayed(self, seq: int, payload: bytes, now: float) -> None:
        if not self.request:
            return
        self.request.deadline = now + REPLAY_SILENCE_S
        if self._unverified:
            if seq < self.request.start_seq:
                return
            if seq >= self._due or not self._is_repeat(seq, payload):
                self._restart(now)
                self._ask(now)
                return
            self._unverified = False
        self.request.gap_confirmed |= seq > self._due
        self._take(seq, payload, now)

    def on_replay_end(self, now: float) -> None:
        if self.request and self._unverified:  # it has not got as far as we have
            self._restart(now)
            self._ask(now)
        elif self.request:
            self._finish(self.request, now)

    def on_time(self, now: float) -> None:
        request = self.request
        if not request or now < request.deadline:
            return
        if self._due > request.progress_from:  # older engines drop replies, the last included
            self._ask(now)
        elif request.silent_attempts + 1 < REPLAY_ATTEMPTS:
            self._ask(now, request.silent_attempts + 1)
        else:
            self._warn("its replay socket does not answer", now)
            self._unverified = False
            self._drain(now)
            while self._held:
                self._skip_gap(now)
            self.request = None

    def on_malformed(self, problem: str, now: float) -> None:
        self.malformed_batches += 1
        detail = f"{problem} ({self.malformed_batches} so far)"
        self._warn("a malformed batch was left out", now, detail)

    def _take(self, seq: int, payload: bytes, now: float) -> None:
        if seq == self._due and not self._unverified:
            self._apply(payload, now)
        elif seq >= self._due and seq not in self._held:
            self._held[seq] = payload
            self._held_bytes += len(payload)
        if self._held and not self._unverified:
            self._drain(now)
        if self._held_bytes > MAX_HELD_BYTES:
            self._unverified = False
            self._skip_gap(now)

    def _drain(self, now: float) -> None:
        while (payload := self._held.pop(self._due, None)) is not None:
            self._held_bytes -= len(payload)
            self._apply(payload, now)

    def _apply(self, payload: bytes, now: float) -> None:
        try:
            self.cache.apply(payload)
        except DecodeError as error:
            self._lost = True
            self.on_malformed(f"batch {self._due}: {error}", now)
        self._fingerprints[self._due % REMEMBERED_BATCHES] = hash(payload)
        self.last_seq = self._due
        self._due += 1

    def _is_repeat(self, seq: int, payload: bytes) -> bool:
        if seq < max(self._first_applied, self._due - REMEMBERED_BATCHES):
            return False
        return self._fingerprints[seq % REMEMBERED_BATCHES] == hash(payload)

    def _ask(self, now: float, silent_attempts: int = 0) -> None:
        start_seq = self._due - self._unverified
        deadline = now + REPLAY_SILENCE_S
        self.request = ReplayRequest(
            start_seq, deadline, self._due, bool(self._held), silent_attempts
        )

    def _finish(self, request: ReplayRequest, now: float) -> None:
        if self._held and request.gap_confirmed and self._due == request.progress_from:
            self._skip_gap(now)
        if self._held:
            self._ask(now)
        else:
            self.request = None

    def _close_gap(self, now: float) -> None:
        if self._can_replay:
            self._ask(now)
        else:
            self._skip_gap(now)

    def _skip_gap(self, now: float) -> None:
        resume_at = min(self._held)
        missing = f"batches {self._due} to {resume_at - 1}"
        self._warn("events were lost, so hits will be missed for a while", now, missing)
        self.cache.clear()
        self.gaps += 1
        self._lost = True
        self._due = self._first_applied = resume_at
        self._drain(now)

    def _restart(self, now: float) -> None:
        self._warn("it may have restarted, so its entries were dropped", now)
        self.cache.clear()
        self._start_over()
        self.request = None

    def _warn(self, what: str, now: float, detail: str = "") -> None:
        if now - self._warned_at.get(what, -WARNING_INTERVAL_S) >= WARNING_INTERVAL_S:
            self._warned_at[what] = now
            log.warning("pod %s: %s%s", self.cache.name, what, detail and f": {detail}")
