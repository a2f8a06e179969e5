"""Loads one tokenizer in the background, and runs it on threads or on the event loop."""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from .errors import RenderError
from .threads import T, ThreadPool
from .tokenizer import Tokenizer, TokenizerError

log = logging.getLogger(__name__)

RELOAD_AFTER_S = 60.0
LONG_BYTES = 1 << 16  # larger bodies have threads of their own, so they cannot starve the rest
BUDGET_S = 0.5  # for the shortest body
BUDGET_S_PER_BYTE = 4e-6  # five times what tokenizers 0.23 takes: 128K tokens get 2.6 s in all
MAX_BUDGET_S = 4.0  # work that is under way still fills the cache for the next turn
QUICK_S = 0.02  # generous, since a thread may wait for the GIL
QUICK_STREAK = 16  # so many quick runs in a row show that the event loop can try the next itself


class Loader:
    """One tokenizer and its thread pools. A load that fails is tried again from time to time."""

    def __init__(self, source: str, chat_template: Path | None) -> None:
        self.source = source
        self.error: str | None = None
        self._chat_template = chat_template
        self.tokenizer: Tokenizer | None = None
        self._next_try = 0.0
        self._streak = 0
        self._pools: dict[bool, ThreadPool] = {}  # by whether bodies are long
        self.get()

    def get(self) -> Tokenizer | None:
        if self.tokenizer is None and time.monotonic() >= self._next_try:
            self._next_try = float("inf")
            # A daemon, so that a stalled download cannot hold up the exit.
            threading.Thread(target=self._load, name="kvfold-tokenizer", daemon=True).start()
        return self.tokenizer

    def is_slow(self) -> bool:
        return any(pool.is_slow for pool in self._pools.values())

    def run_on_loop(self, work: Callable[[bool], T], body_bytes: int) -> T | None:
        """Return `work(True)`, which must raise rather than take long, or None to use a thread.

        A thread costs more than a usual request. But nothing can end a stuck call on the event
        loop, so only a tokenizer that keeps proving quick runs there.
        """
        if body_bytes > LONG_BYTES or self._streak < QUICK_STREAK:
            return None
        for pool in self._pools.values():
            if pool.is_slow:
                return None
        try:
            return self._timed(work, True)
        except RenderError as error:
            if error.reason not in ("slow", "template_failed"):
                raise
        return None

    async def run(self, work: Callable[[bool], T], body_bytes: int) -> T:
        """Return `work(False)`, from a thread."""
        if (is_long := body_bytes > LONG_BYTES) not in self._pools:
            self._pools[is_long] = ThreadPool()
        budget_s = min(BUDGET_S + BUDGET_S_PER_BYTE * body_bytes, MAX_BUDGET_S)
        task = partial(work, False) if is_long else partial(self._timed, work, False)
        return await self._pools[is_long].run(task, budget_s)

    def _timed(self, work: Callable[[bool], T], on_loop: bool) -> T:
        started = time.monotonic()
        try:
            return work(on_loop)
        finally:
            self._streak = self._streak + 1 if time.monotonic() - started < QUICK_S else 0

    def _load(self) -> None:
        try:
            self.tokenizer = Tokenizer.load(self.source, self._chat_template)
            log.info("loaded the tokenizer %r", self.source)
        except TokenizerError as error:
            if self.error is None:
                log.warning("%s; until then, pods are asked to tokenize", error)
            self.error = str(error)
            self._next_try = time.monotonic() + RELOAD_AFTER_S
