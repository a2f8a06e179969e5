"""The worker's side of a connector: one thread that carries out loads and stores."""

import itertools
import logging
import queue
import threading
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from .client import Client, Piece
from .planner import Store

log = logging.getLogger(__name__)

LOAD, STORE, END = range(3)  # in order of urgency: a request waits for its load


class Outcomes(NamedTuple):
    loaded: set[str]  # requests, the failed ones too
    failed: set[str]
    stored: list[int]  # jobs whose blocks may be reused, whether or not the tier took them


class Mover:
    """A job's `ready` returns once the engine's own work on the job's blocks is done."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._jobs: queue.PriorityQueue[tuple[int, int, Callable[[], None] | None]]
        self._jobs = queue.PriorityQueue()
        self._numbers = itertools.count()  # stores keep their order, as a chunk needs its parent
        self._outcomes = Outcomes(set(), set(), [])
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._run, name="kvfold-mover", daemon=True)
        self._thread.start()

    def load(self, request: str, pieces: list[Piece] | None, ready: Callable[[], None]) -> None:
        self._jobs.put((LOAD, next(self._numbers), partial(self._load, request, pieces, ready)))

    def store(self, job: int, store: Store, ready: Callable[[], None]) -> None:
        self._jobs.put((STORE, next(self._numbers), partial(self._store, job, store, ready)))

    def wait(self) -> None:
        self._jobs.join()

    def take_outcomes(self) -> Outcomes:
        with self._lock:
            outcomes, self._outcomes = self._outcomes, Outcomes(set(), set(), [])
        return outcomes

    def close(self) -> None:
        self._jobs.put((END, next(self._numbers), None))
        self._thread.join()
        self._client.close()

    def _run(self) -> None:
        while work := self._jobs.get()[-1]:
            work()
            self._jobs.task_done()

    def _load(self, request: str, pieces: list[Piece] | None, ready: Callable[[], None]) -> None:
        is_good = pieces is not None and _attempt(ready, partial(self._client.retrieve, pieces))
        with self._lock:
            self._outcomes.loaded.add(request)
            if not is_good:
                self._outcomes.failed.add(request)

    def _store(self, job: int, store: Store, ready: Callable[[], None]) -> None:
        _attempt(ready, partial(self._client.store, *store))
        with self._lock:
            self._outcomes.stored.append(job)


def _attempt(ready: Callable[[], None], copy: Callable[[], bool]) -> bool:
    """The engine waits for every job's outcome, so no error may end the thread."""
    try:
        ready()
        return copy()
    except Exception:
        log.exception("a copy to or from the tier failed")
        return False
