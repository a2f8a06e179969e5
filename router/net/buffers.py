"""Limits the total memory that request bodies take.

A body is allocated its memory before it is read. While some bodies wait for memory, stalled uploads
lose theirs, and much larger uploads keep only what they have filled. If that is not enough,
requests that a pod already has drop their bodies, which they need only for a retry.
"""

import asyncio
import time
from collections.abc import Callable
from operator import attrgetter

UNCOUNTED_BYTES = (
    64 << 10
)  # a body this small is not counted: its connection's buffers are as large
STALLED_S = 1.0  # an upload that takes longer than this for UNCOUNTED_BYTES may be dropped
LONG_WAIT_S = 2 * STALLED_S  # after this wait for memory, others lose their retries
CHECK_S = 0.05
ALLOCATION = "kvfold_allocation"  # the key in a request's scope
WHOLE_BODY = "kvfold_body"  # the same, of an uncounted body that has all come, to spare `receive`


class Allocation:
    """The memory allocated to one request's body, for the length of a `with` block."""

    __slots__ = ("_buffers", "drop_body", "grew_at", "received", "size")

    def __init__(self, buffers: "Buffers") -> None:
        self._buffers = buffers
        self.size = self.received = 0
        self.grew_at: float | None = None  # None once the body is whole
        self.drop_body: Callable[[], bool] | None = None  # returns whether it dropped it

    def __enter__(self) -> "Allocation":
        return self

    def __exit__(self, *_: object) -> None:
        self.drop_body = None
        if self.size:
            self._buffers.resize(self, 0)

    async def reserve(self, size: int) -> None:
        """Wait until `size` bytes are allocated. Raises `TimeoutError` if that takes too long."""
        await self._buffers.reserve(self, size)
        self.grew_at = time.monotonic()

    async def grow(self, size: int, max_size: int) -> None:
        """Allocate more for a body of unknown length: all it could need, if memory is short.

        Otherwise such bodies could use up the memory, and each wait for the others to finish.
        """
        is_ample = self._buffers.used + 2 * size + max_size <= self._buffers.limit
        await self.reserve(min(2 * size, max_size) if is_ample else max_size)

    def complete(self, size: int) -> None:
        self.grew_at = self.drop_body = None
        self._buffers.resize(self, min(size, self.size))


class Buffers:
    def __init__(self, limit: int, timeout_s: float) -> None:
        self.used = 0
        self.limit, self._timeout_s = limit, timeout_s
        self._allocations: set[Allocation] = set()
        self._waiting: dict[Allocation, tuple[int, float, asyncio.Event]] = {}
        self._check: asyncio.TimerHandle | None = None

    def set_limits(self, limit: int, timeout_s: float) -> None:
        self.limit, self._timeout_s = limit, timeout_s

    def resize(self, allocation: Allocation, size: int) -> None:
        self.used += size - allocation.size
        allocation.size = size
        (self._allocations.add if size else self._allocations.discard)(allocation)

    async def reserve(self, allocation: Allocation, size: int) -> None:
        if not self._waiting and self.used + size - allocation.size <= self.limit:
            return self.resize(allocation, size)
        *_, granted = self._waiting[allocation] = size, time.monotonic(), asyncio.Event()
        self._check_soon()
        try:
            async with asyncio.timeout(self._timeout_s):
                await granted.wait()
        finally:
            self._waiting.pop(allocation, None)

    def _check_soon(self) -> None:
        if self._waiting and self._check is None:
            self._check = asyncio.get_running_loop().call_later(CHECK_S, self._admit)

    def _admit(self) -> None:
        """Serve the waiting bodies, smallest first, so that huge ones delay only each other."""
        self._check, now = None, time.monotonic()
        allocations = sorted(self._allocations - self._waiting.keys(), key=attrgetter("size"))
        stalled = [
            allocation
            for allocation in allocations
            if allocation.grew_at and allocation.grew_at < now - STALLED_S
        ]
        sent = [allocation for allocation in allocations if allocation.grew_at is None]
        for allocation, (size, since, granted) in sorted(
            self._waiting.items(), key=lambda each: each[1][0]
        ):
            max_used = self.limit - size + allocation.size
            self._free(stalled, max_used)
            self._shrink(allocations, size, max_used)
            if now > since + min(LONG_WAIT_S, self._timeout_s / 2):
                self._free(sent, max_used)
            if self.used > max_used:
                break
            self.resize(allocation, size)
            del self._waiting[allocation]
            granted.set()
        self._check_soon()

    def _shrink(self, allocations: list[Allocation], size: int, max_used: int) -> None:
        """Shrink the uploads of over twice `size` to what they have received so far."""
        for allocation in allocations:
            if self.used <= max_used:
                return
            if allocation.grew_at and allocation.size > 2 * size:
                self.resize(allocation, min(allocation.size, allocation.received))

    def _free(self, allocations: list[Allocation], max_used: int) -> None:
        """Drop bodies, from the end of `allocations`, until at most `max_used` bytes are used."""
        while allocations and self.used > max_used:
            allocation = allocations.pop()
            if allocation.drop_body and allocation.drop_body():
                self.resize(allocation, 0)
