"""Mooncake's Transfer Engine, which moves the bytes: over RDMA where it can, or else over TCP."""

import ctypes
import importlib
import os
import time
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

from ...config import addresses
from ..protocol import TierError
from .settings import Host

MAX_IN_FLIGHT = 16  # copies of one read; over TCP, those to a frozen peer time out four at a time
MIN_POLL_S, MAX_POLL_S = 0.0001, 0.01
DEFAULTS = {
    "MC_LOG_LEVEL": "ERROR",
    "MC_MIN_RPC_PORT": "15000",
    "MC_MAX_RPC_PORT": "17000",
    "MC_TCP_PROGRESS_TIMEOUT_SEC": "5",
    "MC_TCP_STATUS_TIMEOUT_SEC": "5",
    # It caches a peer's description by port, and a peer that restarts may draw the same one.
    "MC_TE_METADATA_REFRESH_INTERVAL_SECONDS": "300",
}
_COMPLETED, _FAILED = 1, -1


class Copy(NamedTuple):
    local: int  # an address in memory
    remote: int
    length: int


def load() -> Any:
    """Return Mooncake's module, or raise TierError."""
    for name, value in DEFAULTS.items():
        os.environ.setdefault(name, value)
    try:
        return importlib.import_module("mooncake.engine")
    except ModuleNotFoundError:
        raise TierError("pulls need Mooncake: pip install 'kvfold[pull]'") from None
    except ImportError as error:
        remedy = "on Debian or Ubuntu, install libibverbs1, libnuma1 and libcurl4"
        raise TierError(f"Mooncake cannot be loaded: {error}; {remedy}") from None


class TransferEngine:
    def __init__(self, host: Host) -> None:
        if host.version == 6:
            os.environ.setdefault("MC_USE_IPV6", "1")
        self._engine = load().TransferEngine()
        name = addresses.join(str(host), 0)  # it chooses its own ports
        if self._engine.initialize(name, "P2PHANDSHAKE", "rdma", ""):
            raise TierError("Mooncake's Transfer Engine did not start; its log above says why")
        self.port: int = self._engine.get_rpc_port()

    def register(self, memory: memoryview) -> int:
        """Open the memory to all who reach this engine, and return its address."""
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        if self._engine.register_memory(address, len(memory)):
            hint = "RDMA needs a `ulimit -l` above --size"
            raise TierError(f"Mooncake cannot register {len(memory)} bytes; {hint}")
        return address

    def ping(self, peer: str) -> None:
        """Check that the peer answers. A first read waits for it under a lock that all share."""
        if self._engine.send_probe(peer):
            raise TierError(f"its Transfer Engine does not answer at {peer}")

    def read(self, peer: str, copies: Iterable[Copy]) -> None:
        """Copy from the peer. Even if it raises TierError, nothing is written after it has ended.

        Mooncake's blocking calls will not do: they spin, and go on writing after their timeout.
        """
        in_flight, is_good = deque[int](), True
        try:
            for local, remote, length in copies:
                if len(in_flight) == MAX_IN_FLIGHT:
                    is_good = self._wait(in_flight.popleft())
                # One copy to a batch, since only a batch's first can be polled.
                start = self._engine.batch_transfer_async_read
                if not (is_good and (batch := start(peer, [local], [remote], [length]))):
                    is_good = False
                    break
                in_flight.append(batch)
        finally:
            for batch in in_flight:
                is_good &= self._wait(batch)
        if not is_good:
            raise TierError(f"a read from its Transfer Engine at {peer} failed")

    def _wait(self, batch: int) -> bool:
        began = time.monotonic()
        while (state := self._engine.transfer_check_status(batch)) not in (_COMPLETED, _FAILED):
            time.sleep(min(MIN_POLL_S + (time.monotonic() - began) / 16, MAX_POLL_S))
        return bool(state == _COMPLETED)
