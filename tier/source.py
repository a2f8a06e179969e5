"""What the service asks of a place that is slower than the pool. No call may block."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from .announcer import Announcer
from .catalog import Catalog, Chunk, NamespaceCache
from .layout import Namespace
from .protocol import DiskStatus, Fetch, PullStatus, Slot

Cancel = Callable[[], object]
CacheNamed = Callable[[str], NamespaceCache | None]  # given a namespace's digest


class Wanted(NamedTuple):
    chunk: Chunk  # the source's
    part: int
    slot: Slot  # in the pool


class Source(Protocol):
    """A place from which chunks can be fetched into the pool."""

    def find(self, namespace: Namespace, hashes: list[bytes]) -> list[Chunk | None]:
        """Return its chunk for each hash, or None."""

    def can_read(self, size: int, within_s: float, now: float) -> bool:
        """Return whether that many bytes would come in time, after those that are queued."""

    def read(self, parts: Sequence[Wanted], done: Callable[[bool], None], now: float) -> Cancel:
        """Start to fill the slots, and return a function that asks it to give up.

        `done` is called later in any case, once nothing touches the slots, and says whether they
        all have the right bytes.
        """


class Level(Source, Protocol):
    """A source that keeps a copy of what is stored in the pool."""

    descriptor: int  # is readable when `advance` has work

    def cache_of(self, namespace: Namespace) -> NamespaceCache: ...

    def falls_short_of(self, bytes_per_s: float, now: float) -> bool:
        """Return whether it is hung, or is known to be slower than that."""

    def on_stored(self, chunks: list[Chunk], now: float) -> None: ...

    def on_evicted(self, chunk: Chunk) -> None:
        """Note that a chunk has left the pool, before its slots are used again."""

    def reset(self, namespace: Namespace) -> None:
        """Drop the namespace's chunks at once. `cache_of` then returns a new cache."""

    def is_resetting(self, namespace: Namespace) -> bool:
        """Return whether a crash could still undo a reset."""

    def advance(self, now: float) -> None: ...

    def status(self) -> DiskStatus: ...


class Asked(NamedTuple):
    seconds: float  # for which the answer is worth waiting
    cancel: Cancel


class Peers(Protocol):
    """The tiers of other nodes. They pull from this one too."""

    to_poll: tuple[object, ...]  # sockets and descriptors, readable when `advance` has work

    def ask(
        self,
        cache: NamespaceCache,
        lookup: Fetch,
        size: int,
        within_s: float,
        answer: Callable[[Source, float], None],
        now: float,
    ) -> Asked | None:
        """Ask the lookup's peer what it has, unless `size` bytes would not come in time anyway.

        `answer(source, now)` is called later.
        """

    def clear(self, cache: NamespaceCache) -> None:
        """End the leases that peers hold in the namespace."""

    def advance(self, now: float) -> None: ...

    def status(self) -> PullStatus: ...

    def close(self) -> None: ...


OpenPeers = Callable[[memoryview, Catalog, CacheNamed, float], Peers]  # with a lease's seconds
OpenLevel = Callable[[memoryview, Announcer], Level]  # given the pool
