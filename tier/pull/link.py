"""The calls to one peer. They block, so threads make them, and any fault raises TierError."""

import contextlib
import time
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from ...config import addresses
from .. import protocol as p
from ..catalog import Chunk, NamespaceCache
from ..connection import Connection
from ..protocol import TierError
from .settings import Host, PullSettings
from .slots import checksum, copies
from .transfer_engine import Copy, TransferEngine

PROBE_SIZES = 256 << 10, 1 << 20, 4 << 20, 16 << 20
LONG_PROBE_S = 0.02  # after which no larger one follows
WARM_UP_BYTES = 4096


class Corrupt(TierError):
    pass


class Local(NamedTuple):
    """This tier's end of every link."""

    settings: PullSettings
    engine: TransferEngine
    pool: memoryview
    pool_address: int
    scratch_address: int  # of as many bytes as the largest probe


class Link:
    def __init__(self, local: Local, host: Host) -> None:
        self._local, self._host = local, host
        self._idle: deque[Connection] = deque()
        self._engine_name = ""  # of the peer's Transfer Engine, once it has answered

    def look_up(self, cache: NamespaceCache, hashes: list[bytes]) -> list[Chunk | None]:
        """Return the peer's chunk for each hash, or None. They have no slots."""
        with self._connection() as connection:
            found = connection.ask(p.PeerLookup(cache.namespace.digest, hashes), p.PeerFound)
        chunks: list[Chunk | None] = []
        for hash, (ready, content) in zip(hashes, found.chunks, strict=False):
            if len(ready) != cache.parts or len(content.tokens) != cache.token_bytes:
                raise TierError("its chunks have another layout than ours")
            chunks.append(chunk := Chunk(cache, hash, None, content))
            chunk.ready[:] = map(bool, ready)
        return chunks + [None] * (len(hashes) - len(chunks))

    def read(self, request: p.PeerRetrieve, slots: list[p.Slot]) -> bool:
        """Lease, copy and commit. Return False if the peer no longer has the parts."""
        local = self._local
        if not slots:
            return True
        with self._connection() as connection:
            leased, _ = connection.exchange(request)
            if not isinstance(leased, p.Leased):
                return False
            try:
                plan = copies(slots, local.pool_address, leased.slots, leased.pool)
                local.engine.read(self._engine_of(leased), plan)
            except TierError:
                connection.exchange(p.PeerRetrieve("", []))  # ends the lease
                raise
            committed, _ = connection.exchange(p.Commit())
        if not isinstance(committed, p.Checksum):
            return False
        if checksum(local.pool, slots) != committed.digest:
            raise Corrupt("the bytes that came have the wrong checksum")
        return True

    def probe(self) -> tuple[int, float]:
        """Read bytes that nobody needs, and return how many the last read had, and its seconds."""
        with self._connection() as connection:
            leased = connection.ask(p.PeerRetrieve("", []), p.Leased)
        self._time(leased, WARM_UP_BYTES)
        for most in PROBE_SIZES:
            size = min(most, leased.pool_bytes)
            if (seconds := self._time(leased, size)) > LONG_PROBE_S or size < most:
                break
        return size, seconds

    def close(self) -> None:
        """Close the connections. No call may be under way."""
        while self._idle:
            self._idle.pop().close()

    def _time(self, leased: p.Leased, size: int) -> float:
        name, began = self._engine_of(leased), time.monotonic()
        self._local.engine.read(name, [Copy(self._local.scratch_address, leased.pool, size)])
        return time.monotonic() - began

    def _engine_of(self, leased: p.Leased) -> str:
        if (name := addresses.join(str(self._host), leased.port)) != self._engine_name:
            self._local.engine.ping(name)
            self._engine_name = name
        return name

    @contextlib.contextmanager
    def _connection(self) -> Iterator[Connection]:
        settings = self._local.settings
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = Connection(settings.endpoint_of(self._host), key=settings.key)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(connection.close)
            yield connection
            on_failure.pop_all()
        self._idle.append(connection)
