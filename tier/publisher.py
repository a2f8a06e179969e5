"""The sending side of vLLM's KV-event protocol: a live socket and a replay socket."""

import contextlib
import threading
from collections import deque
from typing import Self

import zmq

from .protocol import TierError

SEQ_BYTES = 8
END_OF_REPLAY = b"\xff" * SEQ_BYTES
ANY_PORT = "tcp://127.0.0.1:0"
SEND_LIMIT = 100_000  # messages queued for one subscriber, as in vLLM
BUFFER_STEPS = 10_000  # batches kept for replay, as in vLLM
LINGER_MS = 200  # lets the last batches leave, without waiting long for a stalled reader


class Publisher:
    """Numbers batches from 0, sends them, and keeps the newest for replay. Thread-safe."""

    def __init__(
        self,
        events: str = ANY_PORT,
        replay: str | None = ANY_PORT,
        *,
        buffer_steps: int = BUFFER_STEPS,
    ) -> None:
        self.buffer_steps = buffer_steps
        self.last_seq: int | None = None
        self._buffer: deque[tuple[bytes, int, bytes]] = deque(maxlen=buffer_steps)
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

    def publish(self, payload: bytes, topic: bytes = b"") -> int:
        """Send a batch, and return its sequence number."""
        with self._lock:
            seq = self._keep(payload, topic)
            self._live.send_multipart([topic, seq.to_bytes(SEQ_BYTES), payload])
        return seq

    def close(self) -> None:
        """Free both ports. Closing twice is harmless."""
        with self._lock:
            self._live.close()
        self._context.term()
        self._thread.join()

    def _keep(self, payload: bytes, topic: bytes) -> int:
        seq = self.last_seq = 0 if self.last_seq is None else self.last_seq + 1
        self._buffer.append((topic, seq, payload))
        return seq

    def _serve_replays(self) -> None:
        with self._router, contextlib.suppress(zmq.ContextTerminated):
            while True:
                match self._router.recv_multipart():
                    case [client, b"", start]:
                        self._replay_to(client, int.from_bytes(start))

    def _replay_to(self, client: bytes, start: int) -> None:
        with self._lock:
            batches = [batch for batch in self._buffer if batch[1] >= start]
        for topic, seq, payload in batches:
            self._router.send_multipart([client, b"", topic, seq.to_bytes(SEQ_BYTES), payload])
        self._router.send_multipart([client, b"", b"", END_OF_REPLAY, b""])


def bind(socket: "zmq.Socket[bytes]", address: str) -> str:
    """Bind the socket, and return its address with the port filled in."""
    socket.ipv6 = "[" in address
    try:
        socket.bind(address)
    except zmq.ZMQError as error:
        raise TierError(f"cannot listen on {address}: {zmq.strerror(error.errno or 0)}") from None
    return socket.getsockopt_string(zmq.LAST_ENDPOINT)
