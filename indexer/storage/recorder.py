"""`Recorder` queues records for a writer thread, so that routing never waits for a disk.

A log is complete from each checkpoint (a `start`, then every publisher's state) up to a `lost`. So
after one record is lost all are, until the disk has room and a new checkpoint has been made.
"""

import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

import msgspec

from ...decoder.log_file import LogFile
from ...decoder.records import LostRecord, Record

log = logging.getLogger(__name__)

FLUSH_S = 0.25  # so that a killed process loses well under a second
MAX_WAITING_BYTES = 64 << 20
RECORD_BYTES = 256  # of memory, besides its payload or tokens
SLOW_S = 2.0  # behind, before the disk is called slow
FIRST_RETRY_S, MAX_RETRY_S = 1.0, 60.0  # a checkpoint reads the whole index, so retries back off
CLOSE_S = 5.0  # for the last writes


class RecordingStatus(msgspec.Struct):
    file: str
    problem: str | None  # why records are being lost
    behind_s: float
    written_bytes: int
    losses: int


class _Pending(NamedTuple):
    records: Iterable[Record]
    size: int
    since: float
    is_checkpoint: bool = False


class Recorder:
    """Writes an event log. Any thread may add records."""

    def __init__(self, file: LogFile, max_bytes: int, max_wait_s: float = 0.0) -> None:
        """A file is rotated once `max_bytes` have followed its checkpoint.

        With no room in memory, `add` waits up to `max_wait_s` before it drops records.
        """
        self.is_pipe_broken = False  # its reader has gone
        self._max_wait_s = max_wait_s
        self._file = file
        self._max_bytes = max_bytes
        self._lock = threading.Condition()
        self._waiting: deque[_Pending] = deque()
        self._waiting_bytes = 0
        self._oldest: float | None = None  # when the oldest record that is not on disk came
        self._loss: LostRecord | None = None  # while records are being dropped
        self._is_loss_marked = False  # the file ends with a `lost`
        self._is_slow = False
        self._awaits_checkpoint = False
        self._checkpoint_bytes = 0
        self._retry_at, self._retry_s = 0.0, FIRST_RETRY_S
        self._written_bytes = self._losses = 0
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="kvfold-recorder", daemon=True)

    def start(self, request_checkpoint: Callable[[], None]) -> None:
        self._request_checkpoint = request_checkpoint
        self._thread.start()

    def add(self, records: Iterable[Record], size: int = 0) -> None:
        """Queue `records`, which another thread reads later. `size` is the memory they keep."""
        size, now = size + RECORD_BYTES, time.monotonic()
        with self._lock:
            if not (self._loss or self._lock.wait_for(self._has_room, self._max_wait_s)):
                self._note_loss("the disk is too slow")
            if self._loss:
                return
            self._waiting.append(_Pending(records, size, now))
            self._waiting_bytes += size
            self._oldest = self._oldest or now
            if now - self._oldest > SLOW_S and not self._is_slow:
                self._is_slow = True
                log.warning("the recording is behind: writing to %s is slow", self._file.path)

    def add_checkpoint(self, records: Iterable[Record]) -> None:
        with self._lock:
            if self._loss and not self._is_loss_marked:  # it was asked for before the loss
                self._waiting.append(_Pending([self._loss], 0, time.monotonic()))
            self._waiting.append(_Pending(records, 0, time.monotonic(), is_checkpoint=True))
            self._loss = None

    def status(self) -> RecordingStatus:
        oldest, loss = self._oldest, self._loss
        behind_s = round(time.monotonic() - oldest, 3) if oldest else 0.0
        figures = behind_s, self._written_bytes, self._losses
        return RecordingStatus(str(self._file.path), loss.cause if loss else None, *figures)

    def close(self) -> None:
        self._closing.set()
        self._thread.join(CLOSE_S)
        if self._thread.is_alive():
            self._losses += not self._loss
            log.warning("the end of the recording is lost: %s takes no more", self._file.path)

    def _has_room(self) -> bool:
        return self._waiting_bytes <= MAX_WAITING_BYTES

    def _note_loss(self, cause: str) -> None:
        if not self._loss:
            self._loss = LostRecord(cause, time.time())
            self._losses += 1
            log.error("records are being lost: cannot write %s: %s", self._file.path, cause)
        self._retry_at = time.monotonic() + self._retry_s
        self._retry_s = min(2 * self._retry_s, MAX_RETRY_S)

    def _run(self) -> None:
        while not self._closing.wait(FLUSH_S):
            self._flush()
            if self._needs_checkpoint() and not (self._awaits_checkpoint or self._closing.is_set()):
                self._awaits_checkpoint = True
                self._request_checkpoint()
        self._flush()
        self._file.close()

    def _needs_checkpoint(self) -> bool:
        if self._loss:
            return self._is_loss_marked and time.monotonic() >= self._retry_at
        if time.monotonic() > self._retry_at + MAX_RETRY_S:
            self._retry_s = FIRST_RETRY_S
        return self._is_full()

    def _is_full(self) -> bool:
        return self._file.can_rotate and self._file.size - self._checkpoint_bytes >= self._max_bytes

    def _flush(self) -> None:
        with self._lock:
            items, self._waiting, loss = self._waiting, deque(), self._loss
        size = sum(item.size for item in items)
        self._awaits_checkpoint &= not any(item.is_checkpoint for item in items)
        try:
            for is_checkpoint, alike in itertools.groupby(items, lambda item: item.is_checkpoint):
                self._write((record for item in alike for record in item.records), is_checkpoint)
            if loss and not self._is_loss_marked:
                self._write([loss])
                self._is_loss_marked = True
        except Exception as error:  # a full disk, most often
            self.is_pipe_broken = isinstance(error, BrokenPipeError)
            with self._lock:
                if items or not self._loss:  # or it is only the mark that does not fit yet
                    self._note_loss(getattr(error, "strerror", None) or repr(error))
                # What came meanwhile would follow a hole.
                self._awaits_checkpoint &= not any(item.is_checkpoint for item in self._waiting)
                self._waiting.clear()
                self._waiting_bytes = size
        with self._lock:
            self._waiting_bytes -= size
            self._lock.notify_all()
            self._oldest = self._waiting[0].since if self._waiting else None
            self._is_slow &= time.monotonic() - (self._oldest or time.monotonic()) > FLUSH_S

    def _write(self, records: Iterable[Record], is_checkpoint: bool = False) -> None:
        if is_checkpoint and self._is_full():
            self._file.rotate()
            self._checkpoint_bytes = 0
        before = self._file.size
        try:
            self._file.append(records)
        finally:
            self._written_bytes += max(0, self._file.size - before)
            was_marked = self._is_loss_marked
            self._is_loss_marked &= self._file.size == before
        if is_checkpoint and not before:
            self._checkpoint_bytes = self._file.size
        if is_checkpoint and was_marked:
            log.info("recording to %s again", self._file.path)
