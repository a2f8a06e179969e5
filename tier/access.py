"""The shared key of a tier on tcp://. With it, ZMQ's CURVE admits clients and encrypts."""

import contextlib
import hashlib
from collections.abc import Iterator
from pathlib import Path

import zmq
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils import z85

from .protocol import TierError

MIN_KEY_BYTES = 32
HOW_TO_MAKE = "make one with `openssl rand -hex 32`"


class SharedKey:
    """The server's and the clients' CURVE key pairs, which both sides derive from one secret."""

    def __init__(self, secret: bytes) -> None:
        self._server, self._client = (_pair(role + secret) for role in (b"server", b"client"))

    def is_same_as(self, other: "SharedKey") -> bool:
        return self._client == other._client

    def present(self, socket: "zmq.Socket[bytes]") -> None:
        """Set the keys on a client's socket. Call it before the socket connects."""
        socket.curve_publickey, socket.curve_secretkey = self._client
        socket.curve_serverkey = self._server[0]

    @contextlib.contextmanager
    def required(self, socket: "zmq.Socket[bytes]") -> Iterator[None]:
        """Require the key on the server's socket. Enter it before the socket is bound."""
        guard = ThreadAuthenticator(socket.context)
        guard.configure_curve_callback(credentials_provider=self)
        guard.start()
        try:
            socket.curve_secretkey, socket.curve_server = self._server[1], True
            yield
        finally:
            socket.close()  # first, as ZMQ admits any client's key once the guard is gone
            guard.stop()

    def callback(self, domain: str, key: bytes) -> bool:
        """Return whether a client with that public key is admitted. pyzmq calls it by this name."""
        return key == self._client[0]


def key_for(address: str, file: str | None, option: str) -> SharedKey | None:
    """Return the key that the address needs, if any. `option` names the file in error messages."""
    if address.startswith("ipc://"):
        if file is not None:
            raise TierError(f"{option} is for tcp://; the socket's mode guards {address}")
        return None
    if file is None:
        risk = f"whoever reaches {address} could read and overwrite all KV"
        raise TierError(f"a tier on tcp:// needs {option}, or {risk}; {HOW_TO_MAKE}")
    return read_key(file, option)


def read_key(file: str, option: str) -> SharedKey:
    try:
        text = Path(file).read_text("utf-8-sig", "replace")
    except OSError as error:
        raise TierError(f"{option}: cannot read {file}: {error.strerror}") from None
    if "\ufffd" in text or "\0" in text:
        raise TierError(f"{option}: {file} is not text in UTF-8; {HOW_TO_MAKE}")
    secret = "".join(text.split()).encode()
    if len(secret) < MIN_KEY_BYTES:
        raise TierError(f"{option}: {file} has under {MIN_KEY_BYTES} bytes; {HOW_TO_MAKE}")
    return SharedKey(secret)


def _pair(seed: bytes) -> tuple[bytes, bytes]:
    """Return the public key and the secret key that derive from `seed`."""
    secret: bytes = z85.encode(hashlib.sha256(seed).digest())
    return zmq.curve_public(secret), secret
