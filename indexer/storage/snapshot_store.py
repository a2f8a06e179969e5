"""`SnapshotStore` reads the state folder's snapshot at the start, and writes it periodically."""

import contextlib
import fcntl
import logging
import os
import secrets
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from itertools import chain
from pathlib import Path

import msgspec

from ...config import ConfigError
from ..core import snapshot
from ..core.cache import PodCache
from ..core.snapshot import SavedPod, Snapshot, SnapshotError
from ..events.subscriber import Subscriber, Subscription

log = logging.getLogger(__name__)

FILE_NAME = "index.snapshot"
UNFINISHED = ".unfinished"
UNCLAIMED_TTL_S = 600.0  # a saved pod stays in new snapshots this long, in case it returns
REST_FACTOR = 10  # a large index is saved less often, so that saving takes a tenth of the time


class SnapshotStatus(msgspec.Struct):
    file: str
    problem: str | None  # with the last write
    failures: int


class SnapshotStore:
    def __init__(self, folder: Path | None, interval_s: float) -> None:
        """Raises `ConfigError` if the folder cannot be used. With none, nothing is written."""
        self._path = folder / FILE_NAME if folder else None
        self._interval_s = interval_s
        self.seed = secrets.randbits(64)
        self._unclaimed: dict[tuple[str, int, str], SavedPod] = {}
        self._unlock: Callable[[], object] = lambda: None
        try:
            if self._path:
                self._unlock = weakref.finalize(self, os.close, _lock(self._path.parent))
                _prepare(self._path.parent)
                self.start_from(_read(self._path))
        except (OSError, ValueError) as error:
            self._unlock()
            raise ConfigError(f"state_dir: cannot use {folder}: {_cause(error)}") from None
        self._written: object = None
        self._problem: str | None = None  # with the last write
        self._failures = 0
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None

    def start_from(self, found: Snapshot | None) -> None:
        """Adopt a snapshot, before the index is made. An empty one replaces no earlier one."""
        if found and (found.pods or not self._unclaimed):
            self.seed = found.seed
            self._unclaimed = {(pod.name, pod.dp_rank, pod.model): pod for pod in found.pods}

    def claim(self, cache: PodCache) -> SavedPod | None:
        """Return what was saved of that publisher. Only the first call gets it."""
        return self._unclaimed.pop((cache.name, cache.dp_rank, cache.model), None)

    def unclaim(self, saved: SavedPod) -> None:
        """Undo a claim for an endpoint that turned out not to be the publisher's."""
        self._unclaimed[saved.name, saved.dp_rank, saved.model] = saved

    def status(self) -> SnapshotStatus | None:
        path = self._path
        return SnapshotStatus(str(path), self._problem, self._failures) if path else None

    def start(self, subscriber: Subscriber) -> None:
        self._thread = threading.Thread(
            target=self._run, args=[subscriber], name="kvfold-snapshots", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        """Write a last snapshot. The subscriber must still be running."""
        self._closing.set()
        if self._thread:
            self._thread.join()
        self._unlock()

    def _run(self, subscriber: Subscriber) -> None:
        claim_deadline, took = time.monotonic() + UNCLAIMED_TTL_S, 0.0
        while not self._closing.wait(max(self._interval_s, REST_FACTOR * took)):
            began = time.monotonic()
            if began > claim_deadline:
                self._unclaimed.clear()
            self._save(subscriber)
            took = time.monotonic() - began
        self._written = None
        self._save(subscriber)

    def _save(self, subscriber: Subscriber) -> None:
        if self._path is None:
            return
        try:
            unclaimed = self._unclaimed.copy()  # first, so that one claimed meanwhile is not lost
            subscriptions = subscriber.subscriptions().result()
            state = [list(unclaimed), *map(_progress, subscriptions)]
            if state != self._written:
                # Of a publisher that comes twice, the later is read.
                pods = chain(unclaimed.values(), subscriber.saved_pods())
                _write(self._path, snapshot.encode(self.seed, pods))
            self._written, self._problem = state, None
        except Exception as error:  # a full disk, say; the last snapshot stays, and serving goes on
            if not self._problem:
                log.warning("cannot write %s, and will keep trying: %s", self._path, error)
            self._written = None
            self._failures += 1
            self._problem = _cause(error)


def _progress(subscription: Subscription) -> object:
    sequencer = subscription.sequencer
    return subscription, sequencer.restarts, sequencer.last_seq, sequencer.cache.blocks


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error) or repr(error)


def _lock(folder: Path) -> int:
    """Lock the folder, and return the descriptor. Closing it, or exiting, unlocks the folder."""
    if folder.is_file():
        raise ValueError("it is not a folder")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise ValueError("another gateway is using it; give each its own") from None
    except OSError as error:  # some network file systems have no locks
        log.warning("cannot lock %s, so let no other gateway use it: %s", folder, _cause(error))
    return descriptor


def _prepare(folder: Path) -> None:
    tempfile.TemporaryFile(dir=folder).close()
    for leftover in folder.glob(f"{FILE_NAME}.*{UNFINISHED}"):
        leftover.unlink(missing_ok=True)


def _read(path: Path) -> Snapshot | None:
    try:
        return snapshot.decode(path.read_bytes())
    except FileNotFoundError:
        return None
    except (SnapshotError, OSError) as error:
        aside = path.rename(f"{path}.set-aside-{time.time_ns()}")
        log.warning("the snapshot cannot be used, and is set aside as %s: %s", aside, error)
        return None


def _write(path: Path, pieces: Iterable[snapshot.Piece]) -> None:
    """Replace the file atomically: after any crash it is the old snapshot or the new."""
    descriptor, name = tempfile.mkstemp(UNFINISHED, f"{path.name}.", path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        Path(name).replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            Path(name).unlink()
        raise
