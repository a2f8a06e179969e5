"""Sends and receives ZMQ messages, in half the time that pyzmq's multipart calls take."""

from collections.abc import Sequence

import zmq

_LAST, _MORE = int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)


def send(socket: "zmq.Socket[bytes]", frames: Sequence[bytes | memoryview]) -> None:
    """Send one message, without waiting. Large frames are not copied."""
    for frame in frames[:-1]:
        socket.send(frame, _MORE, False)
    socket.send(frames[-1], _LAST, False)


def receive(socket: "zmq.Socket[bytes]") -> list[memoryview]:
    frames = [socket.recv(0, False)]
    while frames[-1].more:
        frames.append(socket.recv(0, False))
    return [frame.buffer for frame in frames]
