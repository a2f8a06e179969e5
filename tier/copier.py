"""The worker's side of a connector: one thread that carries out loads and stores."""

import itertools
import logging
import queue
import threading
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from .client import ChunkBlocks, Client
from .planner import Store

log = logging.getLogger(__name__)

LOAD, STORE, END = range(3)  # in order of urgency: a request waits for its load


class Outcomes(NamedTuple):
    loaded: set[str]  # requests, the failed ones too
    failed: set[str]
    stored: list[int]  # stores whose blocks may be reused, whether or not the tier took them


class Copier:
    """Copies KV to and from the tier. `ready` returns once the engine is done with the blocks."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._queue: queue.PriorityQueue[tuple[int, int, Callable[[], None] | None]]
        self._queue = queue.PriorityQueue()
        self._numbers = itertools.count()  # stores keep their order, as a chunk needs its parent
        self._outcomes = Outcomes(set(), set(), [])
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._run, name="kvfold-copier", daemon=True)
        self._thread.start()

    def load(
        self, request: str, chunks: list[ChunkBlocks] | None, ready: Callable[[], None]
    ) -> None:
        self._queue.put((LOAD, next(self._numbers), partial(self._load, request, chunks, ready)))

    def store(self, store_id: int, store: Store, ready: Callable[[], None]) -> None:
        self._queue.put((STORE, next(self._numbers), partial(self._store, store_id, store, ready)))

    def wait(self) -> None:
        self._queue.join()

    def take_outcomes(self) -> Outcomes:
        with self._lock:
            outcomes, self._outcomes = self._outcomes, Outcomes(set(), set(), [])
        return outcomes

    def close(self) -> None:
        self._queue.put((END, next(self._numbers), None))
        self._thread.join()
        self._client.close()

    def _run(self) -> None:
        while work := self._queue.get()[-1]:
            work()
            self._queue.task_done()

    def _load(
        self, request: str, chunks: list[ChunkBlocks] | None, ready: Callable[[], None]
    ) -> None:
        is_good = chunks is not None and _attempt(ready, partial(self._client.retrieve, chunks))
        with self._lock:
            self._outcomes.loaded.add(request)
            if not is_good:
                self._outcomes.failed.add(request)

    def _store(self, store_id: int, store: Store, ready: Callable[[], None]) -> None:
        _attempt(ready, partial(self._client.store, *store))
        with self._lock:
            self._outcomes.stored.append(store_id)


def _attempt(ready: Callable[[], None], copy: Callable[[], bool]) -> bool:
    """Return whether the copy worked. No error may end the thread, as the engine waits for it."""
    try:
        ready()
        return copy()
    except Exception:
        log.exception("a copy to or from the tier failed")
        return False
