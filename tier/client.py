"""The tier's client in an engine process. While the server is away, everything is a quick miss."""

import contextlib
import logging
import threading
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple, TypeVar

import msgspec

from . import protocol as p
from .access import SharedKey
from .connection import TIMEOUT_S, Connection, Unreachable
from .event_sockets import own_network
from .layout import Namespace
from .pages import Blocks, Pages, Transfer
from .pool import pool_socket_path
from .protocol import TierError
from .transport import Inline, SharedMemory, Transport

log = logging.getLogger(__name__)

PING_INTERVAL_S = 0.5
CLEAR_WAIT_S, CLEAR_POLL_S = 0.5, 0.005  # for the disk to have a clear
BATCH_BYTES = 128 << 20  # under one lease, unless a single chunk is larger
_T = TypeVar("_T")


class ChunkBlocks(msgspec.Struct, frozen=True, gc=False):
    """One chunk, and for some of its groups the engine's blocks: `Namespace.pages` of them."""

    hash: bytes
    blocks: dict[int, Blocks]


class _Link(NamedTuple):
    connection: Connection
    transport: Transport | None


class Client:
    """A thread-safe client of the tier. Without `pages` it can only look up.

    No fault of the server raises. If it is away, lost or refuses, a thread keeps trying it.
    """

    def __init__(
        self,
        address: str,
        instance: str,
        namespace: Namespace,
        pages: Pages | None = None,
        rank: int = 0,
        timeout_s: float = TIMEOUT_S,
        key: SharedKey | None = None,
        events_host: str | None = None,
    ) -> None:
        self.namespace = namespace
        self.transport: p.Transport | None = None  # None while there is no server
        self._address, self._pages, self._timeout_s = address, pages, timeout_s
        self._key = key
        self._sizes = namespace.part_bytes(rank)
        self._registration = p.Register(
            instance,
            namespace.model,
            namespace.world_size,
            msgspec.msgpack.encode(namespace.layout),
            namespace.block_size,
            namespace.mla,
            rank if pages else None,
            events_host=p.EventsHost(events_host, own_network()) if events_host else None,
        )
        self._link: _Link | None = None
        self._lock = threading.Lock()
        self._problem = ""
        self._is_clear_pending = False
        self._is_clear_unsafe = False  # the server has it, and its disk does not yet
        self._closing = threading.Event()
        self._try_to_connect()
        self._thread = threading.Thread(
            target=self._keep_connected, name="kvfold-tier", daemon=True
        )
        self._thread.start()

    def look_up(self, hashes: list[bytes]) -> p.Found:
        """Return the hit. Nothing is pinned, so it may be gone by the time that it is retrieved."""
        request = p.Lookup(hashes[: p.MAX_CHUNKS])
        return self._use(lambda link: link.connection.ask(request, p.Found)) or p.Found(0, 0)

    def fetch(
        self,
        hashes: list[bytes],
        own_tokens: int,
        tokens_per_s: float,
        pull_from: str | None = None,
    ) -> p.Found | p.Wait:
        """Like `look_up`, but for what is sooner than computing, from the pool or beyond it."""

        def ask(link: _Link) -> p.Found | p.Wait:
            reply, _ = link.connection.exchange(request)
            if not isinstance(reply, p.Found | p.Wait):
                raise TierError(f"{type(reply).__name__} is no answer to Fetch")
            return reply

        request = p.Fetch(hashes[: p.MAX_CHUNKS], own_tokens, tokens_per_s, pull_from)
        return self._use(ask) or p.Found(0, 0)

    def is_fetching(self, number: int) -> bool:
        return bool(self._use(lambda link: not link.connection.ask(p.Poll(number), p.Done).ok))

    def store(
        self, parent: bytes | None, chunks: Sequence[ChunkBlocks], contents: Sequence[p.Content]
    ) -> bool:
        """Store the chunks after `parent` that the tier lacks and can fit. False on a failure."""
        keys = _keys(chunks)
        for part in self._batches(keys):
            before, batch = keys[part.start - 1].hash if part.start else parent, chunks[part]
            request = p.PrepareStore(before, keys[part], list(contents[part]))
            if not self._use(lambda link: self._store(link, request, batch)):  # noqa: B023
                return False
        return True

    def retrieve(self, chunks: Sequence[ChunkBlocks]) -> bool:
        """Load the chunks, and return whether it worked. If not, the blocks may hold anything."""
        keys = _keys(chunks)
        return all(
            self._use(partial(self._retrieve, keys=keys[part], chunks=chunks[part]))
            for part in self._batches(keys)
        )

    def clear(self) -> bool:
        """Empty the namespace, for all who share it: now, or else before its next use from here."""
        self._is_clear_pending = True
        deadline = time.monotonic() + CLEAR_WAIT_S
        is_done = self._use(lambda _: True) is not None
        while is_done and self._is_clear_unsafe and time.monotonic() < deadline:
            time.sleep(CLEAR_POLL_S)
            is_done = self._use(self._ping) is not None
        return is_done

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        with self._lock:
            self._disconnect()

    def _store(self, link: _Link, request: p.PrepareStore, chunks: Sequence[ChunkBlocks]) -> bool:
        assert link.transport
        data = link.transport.put(_transfers(chunks, link.connection.ask(request, p.Prepared)))
        return link.connection.exchange(p.Commit(), data, sum(map(len, data)))[0] == p.Done()

    def _retrieve(self, link: _Link, keys: list[p.Key], chunks: Sequence[ChunkBlocks]) -> bool:
        assert link.transport
        size = 0 if link.transport.mapping_id else sum(self._sizes_of(keys))
        reply, data = link.connection.exchange(p.PrepareRetrieve(keys), (), size)
        if not isinstance(reply, p.Prepared) or None in reply.slots:
            return False
        link.transport.get(_transfers(chunks, reply), data)
        return link.connection.ask(p.Commit(), p.Done).ok  # only now are the bytes known to be good

    def _ping(self, link: _Link) -> bool:
        self._is_clear_unsafe &= not link.connection.ask(p.Ping(), p.Done).ok
        return True

    def _sizes_of(self, keys: list[p.Key]) -> Iterator[int]:
        groups = [key.groups for key in keys]
        sizes = {each: sum([self._sizes[group] for group in each]) for each in set(groups)}
        return map(sizes.__getitem__, groups)

    def _batches(self, keys: list[p.Key]) -> Iterator[slice]:
        start, totals = 0, list(accumulate(self._sizes_of(keys), initial=0))
        while start < len(keys):
            stop = max(start + 1, bisect_right(totals, totals[start] + BATCH_BYTES) - 1)
            yield slice(start, stop)
            start = stop

    def _use(self, work: Callable[[_Link], _T]) -> _T | None:
        with self._lock:
            if self._link is None:
                return None
            try:
                if self._link.transport and self._link.transport.is_broken():
                    raise Unreachable(f"the tier at {self._address} has stopped")
                if self._is_clear_pending:
                    self._is_clear_unsafe = not self._link.connection.ask(p.Clear(), p.Done).ok
                    self._is_clear_pending = False
                return work(self._link)
            except TierError as error:
                self._report(error)
            self._disconnect()
            return None

    def _keep_connected(self) -> None:
        while not self._closing.wait(PING_INTERVAL_S):
            if self._use(self._ping) is None:
                self._try_to_connect()

    def _try_to_connect(self) -> None:
        try:
            self._connect()
        except Exception as error:  # such as a lack of descriptors, or a pool that cannot be mapped
            self._report(error)

    def _connect(self) -> None:
        with contextlib.ExitStack() as on_failure:
            connection = Connection(self._address, self._timeout_s, self._key)
            on_failure.callback(connection.close)
            # A frozen server must not pass for a far one.
            connection.ask(p.GetStatus(), p.Status)
            transport, remark = self._open_transport()
            if transport:
                on_failure.callback(transport.close)
            mapping_id = transport and transport.mapping_id
            request = msgspec.structs.replace(self._registration, mapping_id=mapping_id)
            reply = connection.ask(request, p.Registered)
            on_failure.pop_all()
        with self._lock:
            self._link, self._problem = _Link(connection, transport), ""
            self.transport = reply.transport
        use = f"transport: {reply.transport}{remark}" if transport else "for lookups"
        log.info("using the tier at %s, namespace %s; %s", self._address, reply.namespace, use)

    def _open_transport(self) -> tuple[Transport | None, str]:
        """Return the transport, and for the log, why it is not shared memory."""
        if self._pages is None:
            return None, ""
        if not (pool_path := pool_socket_path(self._address)):
            return Inline(self._pages), ", as only an ipc:// address can share memory"
        try:
            return SharedMemory(self._pages, pool_path, self._timeout_s), ""
        except (TimeoutError, ConnectionError) as error:
            raise Unreachable(f"the tier does not answer at {pool_path}: {error}") from None
        except OSError as error:
            return Inline(self._pages), f", as the pool cannot be had from {pool_path}: {error}"

    def _disconnect(self) -> None:
        link, self._link, self.transport = self._link, None, None
        self._is_clear_pending |= self._is_clear_unsafe  # the next server may find the old files
        if link:
            link.connection.close()
            if link.transport:
                link.transport.close()

    def _report(self, error: Exception) -> None:
        if str(error) != self._problem:
            log.warning("%s; going on without it, and trying again", error)
        self._problem = str(error)


def _keys(chunks: Sequence[ChunkBlocks]) -> list[p.Key]:
    return [p.Key(chunk.hash, tuple(chunk.blocks)) for chunk in chunks]


def _transfers(chunks: Sequence[ChunkBlocks], prepared: p.Prepared) -> list[Transfer]:
    groups = [group for chunk in chunks for group in chunk.blocks]
    if len(groups) != len(prepared.slots):
        raise TierError(f"{len(prepared.slots)} slots came for {len(groups)} parts")
    blocks = [each for chunk in chunks for each in chunk.blocks.values()]
    parts = zip(groups, blocks, prepared.slots, strict=True)
    return [Transfer(group, ids, slot) for group, ids, slot in parts if slot]
