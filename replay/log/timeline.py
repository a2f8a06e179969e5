"""Any moment of a log, which is reached by playing the log again from its start."""

import asyncio
import gc
import logging
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path

from ...config import Settings
from ...decoder.log import LogError
from ...decoder.records import Record
from ...router.api.status import ReplayStatus
from .player import Reply
from .rereading import RereadableLog
from .served_player import ServedPlayer
from .times import Moment, up_to

log = logging.getLogger(__name__)


class _Superseded(Exception):
    """Another moment has been asked for, or none is wanted any more."""


class Timeline:
    """`player` stands at the moment that is shown. A thread plays up to the next one."""

    player: ServedPlayer

    def __init__(self, settings: Settings, logs: list[Path]) -> None:
        self._settings, self._logs = settings, [RereadableLog(path) for path in logs]
        self._t = self._start = self._end = self._reached = 0.0
        self._wanted: float | None = None
        self._problem: str | None = None
        self._is_asked = asyncio.Event()

    def play(
        self,
        until: Moment | None,
        on_read: Callable[[int], object],
        on_reply: Callable[[Reply], None],
    ) -> ServedPlayer:
        """Read the logs for the first time. Only the moments up to `until` can be shown."""
        player = self.player = ServedPlayer(self._settings, on_reply)
        each = (one.read(on_read) for one in self._logs)
        player.play_all(up_to(until, each) if until else chain.from_iterable(each))
        self._start = player.log.history(player.now)["points"][0]["t"]
        self._t = self._end = player.latest
        return player

    def status(self) -> ReplayStatus:
        reached = None if self._wanted is None else self._reached
        return ReplayStatus(self._t, self._start, self._end, self._wanted, reached, self._problem)

    def seek(self, t: float) -> None:
        """Ask for the moment nearest to `t`, in place of any that has not been reached."""
        t = min(max(t, self._start), self._end)
        self._wanted, self._problem = None if t == self._t else t, None
        self._is_asked.set()

    async def run(self, on_reached: Callable[[], None]) -> None:
        """Go to each moment that is asked for, until this is cancelled."""
        try:
            while await self._is_asked.wait():
                self._is_asked.clear()
                if self._wanted is not None:
                    await self._go_to(self._wanted, on_reached)
        finally:
            self._wanted = None  # which stops the thread

    async def _go_to(self, t: float, on_reached: Callable[[], None]) -> None:
        gc.collect()  # earlier moments' indexes, which are large and have cycles
        player, self._reached = ServedPlayer(self._settings, lambda _: None), self._start
        try:
            await asyncio.to_thread(player.play_all, self._records_up_to(t))
        except _Superseded:
            return
        except Exception as error:
            is_bug = not isinstance(error, LogError)
            log.error("cannot play the log again: %s", error, exc_info=is_bug)
            self._wanted, self._problem = None, str(error) or type(error).__name__
        if self._wanted == t:
            self.player, self._t, self._wanted = player, t, None
            on_reached()

    def _records_up_to(self, t: float) -> Iterator[tuple[str, Record]]:
        for place, record in up_to(Moment(t), (each.reread() for each in self._logs)):
            if self._wanted != t:
                raise _Superseded
            self._reached = record.t or self._reached
            yield place, record
