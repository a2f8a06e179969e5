"""The sending side of vLLM's KV-event protocol: a live socket and a replay socket."""

import threading
import time
from collections import deque
from typing import Self

import zmq

from .protocol import TierError

SEQ_BYTES = 8
END_OF_REPLAY = b"\xff" * SEQ_BYTES
ANY_PORT = "tcp://127.0.0.1:0"
SEND_LIMIT = 100_000  # messages queued for one subscriber, as in vLLM
LINGER_MS = 200  # lets the last batches leave, without waiting long for a stalled reader
POLL_SECONDS = 0.005


class Publisher:
    """Numbers batches from 0, sends them, and keeps the newest for replay. Thread-safe."""

    def __init__(
        self, events: str = ANY_PORT, replay: str | None = ANY_PORT, *, buffer_steps: int = 10_000
    ) -> None:
        self.buffer_steps = buffer_steps
        self.last_seq: int | None = None
        self._buffer: deque[tuple[bytes, int, bytes]] = deque(maxlen=buffer_steps)
        self._subscriptions: set[bytes] = set()
        self._lock = threading.Lock()
        # A context of its own: ending it is the only way to know that the ports are free again.
        self._context = zmq.Context()
        self._context.setsockopt(zmq.LINGER, LINGER_MS)
        # XPUB is PUB on the wire, but also tells when someone subscribes.
        self._live = self._context.socket(zmq.XPUB)
        self._live.setsockopt(zmq.SNDHWM, SEND_LIMIT)
        self._router = self._context.socket(zmq.ROUTER)
        self._router.setsockopt(zmq.SNDHWM, 2 * (buffer_steps + 1))
        try:
            self.events = bind(self._live, events)
            self.replay = replay and bind(self._router, replay)
        except TierError:
            self._context.destroy()
            raise
        self._thread = threading.Thread(target=self._serve_replays, name="replay", daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def publish(self, payload: bytes, topic: bytes = b"", *, lose: bool = False) -> int:
        """Send a batch and return its number. A lost batch can only be had by replay."""
        with self._lock:
            seq = 0 if self.last_seq is None else self.last_seq + 1
            self._buffer.append((topic, seq, payload))
            if not lose:
                self._live.send_multipart([topic, seq.to_bytes(SEQ_BYTES), payload])
            self.last_seq = seq
        return seq

    def wait_for_subscriber(self, timeout: float = 10) -> None:
        """Block until the next batch would reach someone."""
        deadline = time.monotonic() + timeout
        while not self._has_subscriber():
            if time.monotonic() >= deadline:
                raise TimeoutError(f"nothing subscribed to {self.events} within {timeout} s")
            time.sleep(POLL_SECONDS)

    def close(self) -> None:
        """Free both ports. Closing twice is harmless."""
        with self._lock:
            self._live.close()
        self._context.term()
        self._thread.join()

    def _has_subscriber(self) -> bool:
        with self._lock:
            while self._live.poll(0):
                notice = self._live.recv()
                if notice.startswith(b"\x01"):
                    self._subscriptions.add(notice[1:])
                else:
                    self._subscriptions.discard(notice[1:])
            return b"" in self._subscriptions

    def _serve_replays(self) -> None:
        try:
            while True:
                match self._router.recv_multipart():
                    case [client, b"", start]:
                        self._replay_to(client, int.from_bytes(start))
        except zmq.ContextTerminated:
            pass
        finally:
            self._router.close()

    def _replay_to(self, client: bytes, start: int) -> None:
        with self._lock:
            batches = [batch for batch in self._buffer if batch[1] >= start]
        for topic, seq, payload in batches:
            self._router.send_multipart([client, b"", topic, seq.to_bytes(SEQ_BYTES), payload])
        self._router.send_multipart([client, b"", b"", END_OF_REPLAY, b""])


def bind(socket: "zmq.Socket[bytes]", address: str) -> str:
    """Gives the address with its port filled in."""
    socket.ipv6 = "[" in address
    try:
        socket.bind(address)
    except zmq.ZMQError as error:
        raise TierError(f"cannot listen on {address}: {zmq.strerror(error.errno or 0)}") from None
    return socket.getsockopt_string(zmq.LAST_ENDPOINT)
