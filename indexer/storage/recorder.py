"""Records wait in memory for a thread that writes them, so that routing never waits for a disk.

A log is faithful from each opening (a `start`, then every publisher's state) up to a `lost`. So
once a record cannot be kept none is, until the disk has room and a new opening has been made.
"""

import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from ...decoder.records import LostRecord, Record

if TYPE_CHECKING:
    from ...decoder.log_file import LogFile

log = logging.getLogger(__name__)

FLUSH_S = 0.25  # so that a killed process loses well under a second
MAX_WAITING_BYTES = 64 << 20
RECORD_BYTES = 256  # of memory, besides its payload or tokens
SLOW_S = 2.0  # behind, before the disk is called slow
FIRST_RETRY_S, MAX_RETRY_S = 1.0, 60.0  # an opening reads the whole index, so they back off
CLOSE_S = 5.0  # for the last writes


class RecordingStatus(msgspec.Struct):
    file: str
    problem: str | None  # why records are being lost
    behind_s: float
    written_bytes: int
    losses: int


class _Entry(NamedTuple):
    records: Iterable[Record]
    size: int
    since: float
    opens: bool = False


class Recorder:
    """Any thread may add records."""

    def __init__(self, file: "LogFile", max_bytes: int, patience_s: float = 0.0) -> None:
        """A file is rotated once `max_bytes` have followed its opening.

        With no room in memory, `add` waits up to `patience_s` before it gives up.
        """
        self.is_pipe_broken = False  # its reader has gone
        self._patience_s = patience_s
        self._file = file
        self._max_bytes = max_bytes
        self._lock = threading.Condition()
        self._waiting: deque[_Entry] = deque()
        self._waiting_bytes = 0
        self._oldest: float | None = None  # when the oldest record that is not on disk came
        self._loss: LostRecord | None = None  # while records are being dropped
        self._is_marked = False  # the file ends with a `lost`
        self._is_slow = False
        self._awaits_opening = False
        self._opening_bytes = 0
        self._retry_at, self._retry_s = 0.0, FIRST_RETRY_S
        self._written_bytes = self._losses = 0
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="kvfold-recorder", daemon=True)

    def start(self, ask_for_opening: Callable[[], None]) -> None:
        self._ask_for_opening = ask_for_opening
        self._thread.start()

    def add(self, records: Iterable[Record], size: int = 0) -> None:
        """`records` is read later, by another thread. `size` is the memory that it keeps."""
        size, now = size + RECORD_BYTES, time.monotonic()
        with self._lock:
            if not (self._loss or self._has_room() or self._wait_for_room()):
                self._lose("the disk is too slow")
            if self._loss:
                return
            self._waiting.append(_Entry(records, size, now))
            self._waiting_bytes += size
            self._oldest = self._oldest or now
            if now - self._oldest > SLOW_S and not self._is_slow:
                self._is_slow = True
                log.warning("the recording is behind: writing to %s is slow", self._file.path)

    def open_with(self, records: Iterable[Record]) -> None:
        with self._lock:
            if self._loss and not self._is_marked:  # it was asked for before the loss
                self._waiting.append(_Entry([self._loss], 0, time.monotonic()))
            self._waiting.append(_Entry(records, 0, time.monotonic(), opens=True))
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

    def _wait_for_room(self) -> bool:
        return self._patience_s > 0 and self._lock.wait_for(self._has_room, self._patience_s)

    def _lose(self, cause: str) -> None:
        if not self._loss:
            self._loss = LostRecord(cause, time.time())
            self._losses += 1
            log.error("records are being lost: cannot write %s: %s", self._file.path, cause)
        self._retry_at = time.monotonic() + self._retry_s
        self._retry_s = min(2 * self._retry_s, MAX_RETRY_S)

    def _run(self) -> None:
        while not self._closing.wait(FLUSH_S):
            self._flush()
            if self._needs_opening() and not (self._awaits_opening or self._closing.is_set()):
                self._awaits_opening = True
                self._ask_for_opening()
        self._flush()
        self._file.close()

    def _needs_opening(self) -> bool:
        if self._loss:
            return self._is_marked and time.monotonic() >= self._retry_at
        if time.monotonic() > self._retry_at + MAX_RETRY_S:
            self._retry_s = FIRST_RETRY_S
        return self._is_full()

    def _is_full(self) -> bool:
        return self._file.can_rotate and self._file.size - self._opening_bytes >= self._max_bytes

    def _flush(self) -> None:
        with self._lock:
            entries, self._waiting, loss = self._waiting, deque(), self._loss
        size = sum(entry.size for entry in entries)
        self._awaits_opening &= not any(entry.opens for entry in entries)
        try:
            for opens, alike in itertools.groupby(entries, lambda entry: entry.opens):
                self._write((record for entry in alike for record in entry.records), opens)
            if loss and not self._is_marked:
                self._write([loss])
                self._is_marked = True
        except Exception as error:  # a full disk, most often
            self.is_pipe_broken = isinstance(error, BrokenPipeError)
            with self._lock:
                if entries or not self._loss:  # or it is only the mark that does not fit yet
                    self._lose(getattr(error, "strerror", None) or repr(error))
                # What came meanwhile would follow a hole.
                self._awaits_opening &= not any(entry.opens for entry in self._waiting)
                self._waiting.clear()
                self._waiting_bytes = size
        with self._lock:
            self._waiting_bytes -= size
            self._lock.notify_all()
            self._oldest = self._waiting[0].since if self._waiting else None
            self._is_slow &= time.monotonic() - (self._oldest or time.monotonic()) > FLUSH_S

    def _write(self, records: Iterable[Record], opens: bool = False) -> None:
        if opens and self._is_full():
            self._file.rotate()
            self._opening_bytes = 0
        before = self._file.size
        try:
            self._file.append(records)
        finally:
            self._written_bytes += max(0, self._file.size - before)
            was_marked = self._is_marked
            self._is_marked &= self._file.size == before
        if opens and not before:
            self._opening_bytes = self._file.size
        if opens and was_marked:
            log.info("recording to %s again", self._file.path)
