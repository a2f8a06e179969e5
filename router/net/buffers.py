"""The bound on the sum of the request bodies in memory.

A body reserves its room before it is read. While some wait for room, it is taken from uploads that
have all but stopped, and lent by much larger ones that have yet to fill theirs. If that is not
enough, it is taken from requests that a pod already has, which need their bodies only for a retry.
"""

import asyncio
import time
from collections.abc import Callable
from operator import attrgetter

FREE_BYTES = 64 << 10  # a body this small is not counted: its connection's buffers are as large
LAGGING_S = 1.0  # an upload that takes longer than this for FREE_BYTES may lose its room
LONG_WAIT_S = 2 * LAGGING_S  # for room, after which other requests give up their retries
CHECK_S = 0.05
ROOM = "kvfold_room"  # in a request's scope


class Room:
    """One request's share, for the length of a `with` block."""

    __slots__ = ("_buffers", "give_up", "grew_at", "received", "size")

    def __init__(self, buffers: "Buffers") -> None:
        self._buffers = buffers
        self.size = self.received = 0
        self.grew_at: float | None = None  # None once the body is whole
        self.give_up: Callable[[], bool] | None = None  # drops the body, and says if it did

    def __enter__(self) -> "Room":
        return self

    def __exit__(self, *_: object) -> None:
        self.give_up = None
        if self.size:
            self._buffers.resize(self, 0)

    async def reserve(self, size: int) -> None:
        """Raises `TimeoutError` if there is no room for as long as a client may be kept waiting."""
        await self._buffers.reserve(self, size)
        self.grew_at = time.monotonic()

    async def grow(self, size: int, most: int) -> None:
        """For a body of unknown length. Where room is short it takes all that it could need.

        Or such bodies could fill the room between them, and each wait for the others to finish.
        """
        is_ample = self._buffers.used + 2 * size + most <= self._buffers.limit
        await self.reserve(min(2 * size, most) if is_ample else most)

    def complete(self, size: int) -> None:
        self.grew_at = self.give_up = None
        self._buffers.resize(self, min(size, self.size))


class Buffers:
    def __init__(self, limit: int, patience_s: float) -> None:
        self.used = 0
        self.limit, self._patience_s = limit, patience_s
        self._rooms: set[Room] = set()
        self._waiting: dict[Room, tuple[int, float, asyncio.Event]] = {}
        self._check: asyncio.TimerHandle | None = None

    def resize(self, room: Room, size: int) -> None:
        self.used += size - room.size
        room.size = size
        (self._rooms.add if size else self._rooms.discard)(room)

    async def reserve(self, room: Room, size: int) -> None:
        if not self._waiting and self.used + size - room.size <= self.limit:
            return self.resize(room, size)
        *_, turn = self._waiting[room] = size, time.monotonic(), asyncio.Event()
        self._check_soon()
        try:
            async with asyncio.timeout(self._patience_s):
                await turn.wait()
        finally:
            self._waiting.pop(room, None)

    def _check_soon(self) -> None:
        if self._waiting and self._check is None:
            self._check = asyncio.get_running_loop().call_later(CHECK_S, self._admit)

    def _admit(self) -> None:
        """The smallest go first, so that a crowd which announces huge bodies delays only itself."""
        self._check, now = None, time.monotonic()
        rooms = sorted(self._rooms - self._waiting.keys(), key=attrgetter("size"))
        lagging = [room for room in rooms if room.grew_at and room.grew_at < now - LAGGING_S]
        sent = [room for room in rooms if room.grew_at is None]
        for room, (size, since, turn) in sorted(self._waiting.items(), key=lambda each: each[1][0]):
            most_used = self.limit - size + room.size
            self._free(lagging, most_used)
            self._borrow(rooms, size, most_used)
            if now > since + min(LONG_WAIT_S, self._patience_s / 2):
                self._free(sent, most_used)
            if self.used > most_used:
                break
            self.resize(room, size)
            del self._waiting[room]
            turn.set()
        self._check_soon()

    def _borrow(self, rooms: list[Room], size: int, most_used: int) -> None:
        """Uploads of over twice that size keep only what they have filled."""
        for room in rooms:
            if self.used <= most_used:
                return
            if room.grew_at and room.size > 2 * size:
                self.resize(room, min(room.size, room.received))

    def _free(self, rooms: list[Room], most_used: int) -> None:
        """Takes from the end of `rooms`."""
        while rooms and self.used > most_used:
            room = rooms.pop()
            if room.give_up and room.give_up():
                self.resize(room, 0)
