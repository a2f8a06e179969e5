"""Reads one publisher's sockets for a short while, with no ordering and no recovery."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator

import zmq
import zmq.asyncio

from ..indexer.events.wire import END_OF_REPLAY, is_batch, options_for, replay_request

CONNECT_S = 3.0
JOIN_S = 0.3  # for the subscription to reach the publisher
SILENCE_S = 3.0  # of a replay socket

Batches = dict[int, bytes]  # by sequence number


@contextlib.asynccontextmanager
async def listening(endpoint: str) -> AsyncIterator[Batches | None]:
    """Yield a dict that fills with the live batches, or None if no publisher listens there."""
    batches: Batches = {}

    async def collect() -> None:
        while True:
            if is_batch(frames := await socket.recv_multipart()):
                batches[int.from_bytes(frames[-2])] = frames[-1]
            await asyncio.sleep(0)

    with _socket(zmq.SUB, endpoint) as socket:
        socket.subscribe(b"")
        with socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED) as monitor:
            is_connected = _connect(socket, endpoint) and await monitor.poll(int(1000 * CONNECT_S))
            socket.disable_monitor()
        collecting = asyncio.create_task(collect())
        try:
            await asyncio.sleep(JOIN_S if is_connected else 0)
            yield batches if is_connected else None
        finally:
            collecting.cancel()


async def replayed(endpoint: str, start_seq: int) -> Batches | None:
    """Return the replay socket's batches from `start_seq` on, or None if it does not answer."""
    batches: Batches = {}
    with _socket(zmq.DEALER, endpoint) as socket:
        if not _connect(socket, endpoint):
            return None
        socket.send_multipart(replay_request(start_seq))
        while await socket.poll(int(1000 * SILENCE_S)):
            if not is_batch(frames := await socket.recv_multipart()):
                return None
            if frames[-2] == END_OF_REPLAY:
                return batches
            batches[int.from_bytes(frames[-2])] = frames[-1]
    return batches or None  # older engines may drop the end of a long reply


@contextlib.contextmanager
def _socket(kind: int, endpoint: str) -> Iterator[zmq.asyncio.Socket]:
    with zmq.asyncio.Context() as context, context.socket(kind) as socket:
        for option, value in options_for(kind, endpoint).items():
            socket.set(option, value)
        yield socket


def _connect(socket: zmq.asyncio.Socket, endpoint: str) -> bool:
    try:
        socket.connect(endpoint)
    except zmq.ZMQError:  # a host name that ZMQ refuses
        return False
    return True
