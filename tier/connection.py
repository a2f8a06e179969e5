"""Sends requests to the tier and reads its replies, over one socket."""

from collections.abc import Sequence
from typing import TypeVar

import zmq

from . import frames
from . import protocol as p
from .access import SharedKey
from .protocol import TierError

TIMEOUT_S = 2.0  # the longest that a frozen server holds up an engine, and only once
SLOWEST_INLINE = 20e6  # bytes a second
_Reply = TypeVar("_Reply", bound=p.Reply)


class Unreachable(TierError):
    pass


class Connection:
    """A connection to the tier. Replace it after a `TierError`, or a late reply may be misread."""

    def __init__(
        self, address: str, timeout_s: float = TIMEOUT_S, key: SharedKey | None = None
    ) -> None:
        self._address, self._timeout_s = address, timeout_s
        self._last_timeout_s: float | None = None
        context: zmq.Context[zmq.Socket[bytes]] = zmq.Context.instance()
        self._socket = context.socket(zmq.DEALER)
        # With IMMEDIATE a send fails when the server is gone, and is not queued for its successor.
        self._socket.linger, self._socket.immediate = 0, True
        self._socket.ipv6 = "[" in address
        try:
            if key:
                key.present(self._socket)
            self._socket.connect(address)
            if not self._socket.poll(int(1000 * timeout_s), zmq.POLLOUT):
                hint = f"is `kvfold tier` running there{', with this key' if key else ''}?"
                raise Unreachable(f"no tier answers at {address}; {hint}")
        except (zmq.ZMQError, Unreachable) as error:
            self.close()
            raise Unreachable(str(error)) from None

    def ask(self, request: p.Request | p.PeerRequest, expected: type[_Reply]) -> _Reply:
        reply, _ = self.exchange(request)
        if not isinstance(reply, expected):
            raise TierError(f"{type(reply).__name__} is no answer to {type(request).__name__}")
        return reply

    def exchange(
        self,
        request: p.Request | p.PeerRequest,
        data: Sequence[memoryview] = (),
        inline_bytes: int = 0,
    ) -> tuple[p.Reply, list[memoryview]]:
        """Return the reply and its KV frames. The timeout grows with the `inline_bytes` of KV."""
        timeout_s = self._timeout_s + inline_bytes / SLOWEST_INLINE
        if timeout_s != self._last_timeout_s:  # pyzmq is slow to set an option
            self._socket.rcvtimeo, self._last_timeout_s = int(1000 * timeout_s), timeout_s
        try:
            frames.send(self._socket, [p.encode(request), *data])
            first, *rest = frames.receive(self._socket)
        except zmq.ZMQError:
            raise Unreachable(f"the tier at {self._address} has stopped answering") from None
        reply = p.decode_reply(first)
        if isinstance(reply, p.Refused):
            raise TierError(f"the tier at {self._address} refuses: {reply.reason}")
        return reply, rest

    def close(self) -> None:
        self._socket.close()
