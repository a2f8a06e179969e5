"""`kvfold tier`: the sockets and the loop around `Service`."""

import contextlib
import gc
import logging
import os
import socket
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

import zmq
from prometheus_client import CollectorRegistry, start_http_server

from ..config import addresses
from . import frames
from .access import key_for
from .announcer import FLUSH_INTERVAL_S, Announcer
from .event_sockets import EventSockets
from .metrics import TierCollector
from .pool import Pool, pool_socket_path
from .protocol import MAX_INLINE_BYTES, Status, TierError
from .publisher import BUFFER_STEPS, Publisher, bind
from .service import Service
from .source import OpenLevel, OpenPeers

log = logging.getLogger(__name__)

TICK_S = 0.1
FULL_COLLECTION_EVERY = 100_000  # middle ones; over a million chunks, each stalls for seconds
REPLY_QUEUE = 16  # a client has one request under way; one that does not read gets no more


@dataclass(frozen=True)
class ServerSettings:
    size: int
    listen: str
    events: str | None = None
    replay: str | None = None
    metrics: str | None = None  # tcp://HOST:PORT
    key_file: str | None = None
    socket_mode: int = 0o600
    lease_s: float = 30.0


class Server:
    """The server. Entering it binds the addresses and fills the pool, or raises TierError."""

    def __init__(
        self,
        settings: ServerSettings,
        open_disk: OpenLevel | None = None,
        open_peers: OpenPeers | None = None,
    ) -> None:
        self._settings, self._open_disk, self._open_peers = settings, open_disk, open_peers
        self._lock = threading.Lock()  # the metrics have a thread of their own
        self._pool_clients: dict[int, tuple[socket.socket, bytes]] = {}  # by descriptor
        self._poller = zmq.Poller()
        self._pool_socket: socket.socket | None = None
        self._is_stopping = False

    def __enter__(self) -> Self:
        settings = self._settings
        self._key = key_for(settings.listen, settings.key_file, "--key-file")
        with contextlib.ExitStack() as stack:
            pool_path = pool_socket_path(settings.listen)
            given = settings.listen, settings.events, settings.replay
            paths = [each[len("ipc://") :] for each in given if each and each.startswith("ipc://")]
            paths += filter(None, [pool_path])
            if "*" in paths or len({Path(path).resolve() for path in paths}) < len(paths):
                raise TierError(f"each of {', '.join(paths)} must be a file of its own")
            for path in paths:
                _refuse_if_taken(Path(path))
            with _creating(paths, settings.socket_mode, stack):
                self._events = EventSockets(self._bind(pool_path, stack))
            stack.callback(self._events.close)
            # Filling it takes a while, during which `kvfold pod-flags` must find the sockets.
            self._pool = Pool(settings.size)
            stack.callback(self._pool.close)
            self._announcer = Announcer(self._events.publish, BUFFER_STEPS // 2)
            disk = self._open_disk(self._pool.memory, self._announcer) if self._open_disk else None
            if disk:
                self._poller.register(disk.descriptor, zmq.POLLIN)
            gc.set_threshold(*gc.get_threshold()[:2], FULL_COLLECTION_EVERY)
            self._service = Service(
                self._pool.memory,
                self._announcer,
                settings.lease_s,
                self._events.open_for,
                disk,
                self._open_peers,
            )
            if peers := self._service.peers:
                stack.callback(peers.close)
                for each in peers.to_poll:
                    self._poller.register(each, zmq.POLLIN)
            if settings.metrics:
                self._serve_metrics(settings.metrics, stack)
            self._stack = stack.pop_all()
        self._log_start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._stack.close()
        for connection, _ in self._pool_clients.values():
            connection.close()

    def stop(self) -> None:
        """Make `run` return. It may be called from any thread, or from a signal handler."""
        self._is_stopping = True

    def run(self) -> None:
        next_tick = 0.0
        while not self._is_stopping:
            timeout_s = FLUSH_INTERVAL_S if self._announcer.is_behind else TICK_S
            ready = self._poller.poll(int(1000 * timeout_s))
            with self._lock:
                now = time.monotonic()
                self._service.advance(now)
                for source, _ in ready:
                    if source is self._requests:
                        self._answer(now)
                    elif source in self._pool_clients:
                        self._drop_pool_client(source)
                    elif self._pool_socket and source == self._pool_socket.fileno():
                        self._accept_pool_client()
                if now >= next_tick:
                    next_tick = now + TICK_S
                    self._service.on_time(now)
                    if not self._service.announces():
                        self._events.close()
                self._announcer.flush(now, time.time())

    def status(self) -> Status:
        with self._lock:
            return self._service.status()

    def _answer(self, now: float) -> None:
        peer, *request = frames.receive(self._requests)
        frames.send(self._requests, [peer, *self._service.answer(bytes(peer), request, now)])

    def _accept_pool_client(self) -> None:
        if self._pool_socket and (admitted := self._pool.admit(self._pool_socket)):
            connection, mapping_id = self._pool_clients[admitted[0].fileno()] = admitted
            self._service.mapping_ids.add(mapping_id)
            self._poller.register(connection.fileno(), zmq.POLLIN)

    def _drop_pool_client(self, descriptor: int) -> None:
        """Forget a client of the pool socket. They send nothing, so a readable one has left."""
        connection, mapping_id = self._pool_clients.pop(descriptor)
        self._poller.unregister(descriptor)
        connection.close()
        self._service.on_unmapped(mapping_id)

    def _bind(self, pool_path: str | None, stack: contextlib.ExitStack) -> Publisher | None:
        settings = self._settings
        if pool_path:  # first, so that no client that gets an answer finds it missing
            self._pool_socket = stack.enter_context(socket.socket(socket.AF_UNIX))
            self._pool_socket.bind(pool_path)
            self._pool_socket.listen(socket.SOMAXCONN)
            self._pool_socket.setblocking(False)
            self._poller.register(self._pool_socket.fileno(), zmq.POLLIN)
        context = stack.enter_context(zmq.Context())
        self._requests = stack.enter_context(context.socket(zmq.ROUTER))
        self._requests.linger, self._requests.hwm = 0, REPLY_QUEUE
        self._requests.maxmsgsize = MAX_INLINE_BYTES
        if self._key:
            stack.enter_context(self._key.required(self._requests))
        bind(self._requests, settings.listen)
        self._poller.register(self._requests, zmq.POLLIN)
        if not settings.events:
            return None
        return stack.enter_context(Publisher(settings.events, settings.replay))

    def _serve_metrics(self, address: str, stack: contextlib.ExitStack) -> None:
        registry, parts = CollectorRegistry(), urlsplit(address)
        registry.register(TierCollector(self.status))
        host = "0.0.0.0" if parts.hostname == "*" else parts.hostname or ""
        try:
            http, _ = start_http_server(parts.port or 0, host, registry)
        except OSError as error:
            raise TierError(f"cannot serve metrics on {parts.netloc}: {error.strerror}") from None
        stack.callback(http.server_close)
        stack.callback(http.shutdown)

    def _log_start(self) -> None:
        settings = self._settings
        transport = (
            "shm" if self._pool_socket else "inline, as only an ipc:// address can share memory"
        )
        size = f"{settings.size / 2**20:,.0f} MiB"
        log.info("a pool of %s, listening on %s; transport: %s", size, settings.listen, transport)
        if settings.events:
            log.info("events on %s, replay on %s", settings.events, settings.replay or "none")


def _refuse_if_taken(path: Path) -> None:
    """Refuse a path that is in use. ZMQ would delete what is there, even a live server's socket."""
    if len(bytes(path)) > addresses.MAX_SOCKET_PATH or str(path).startswith("@"):
        raise TierError(f"{path} must be a file's path, of up to {addresses.MAX_SOCKET_PATH} bytes")
    if os.path.lexists(path) and not path.is_socket():
        raise TierError(f"{path} exists, and is not a socket")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        if probe.connect_ex(str(path)) == 0:
            raise TierError(f"another server is listening on {path}")


@contextlib.contextmanager
def _creating(paths: list[str], mode: int, stack: contextlib.ExitStack) -> Iterator[None]:
    """Give `mode` to the sockets bound in the block and to new folders. `stack` unlinks sockets."""
    mask = os.umask(0o777 & ~(mode | mode >> 2 & 0o111))
    try:
        for path in map(Path, paths):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            stack.callback(path.unlink, missing_ok=True)
        os.umask(0o777 & ~mode)
        yield
    except OSError as error:
        raise TierError(f"cannot listen on {error.filename or paths}: {error.strerror}") from None
    finally:
        os.umask(mask)
