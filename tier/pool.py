"""The shared memory, and the socket through which clients get it.

The pool is an anonymous file. It has no name to leave behind, and the kernel frees it with its last
mapping. A client keeps its connection to the door for as long as it has the pool mapped, so the end
of that connection tells either side that the other is gone, and not merely slow.
"""

import contextlib
import fcntl
import logging
import mmap
import os
import re
import secrets
import socket
import sys
from pathlib import Path

from .protocol import TierError

log = logging.getLogger(__name__)

TICKET_BYTES = 16
DOOR_SUFFIX = ".pool"
_CGROUP = Path("/sys/fs/cgroup")


class Pool:
    def __init__(self, size: int) -> None:
        if sys.platform != "linux":
            raise TierError("the cache tier needs Linux")
        if size > (available := available_bytes()):
            sizes = f"{size / 2**30:.1f} GiB of shared memory, and {available / 2**30:.1f} GiB"
            raise TierError(f"--size asks for {sizes} is available; give a smaller one")
        if size >= 1 << 30:
            log.info("reserving %.1f GiB, which may take some seconds", size / 2**30)
        self._file = os.memfd_create("kvfold-tier", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        try:
            os.fchmod(self._file, 0o600)
            os.posix_fallocate(self._file, 0, size)
            fcntl.fcntl(self._file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
            self.memory = memoryview(_map(self._file))
        except OSError as error:
            os.close(self._file)
            cause = f"cannot get {size} bytes of shared memory: {error.strerror}"
            raise TierError(f"{cause}; give a smaller --size") from None

    def admit(self, door: socket.socket) -> tuple[socket.socket, bytes] | None:
        """Hand the pool to a caller. Gives the connection, and the caller's ticket."""
        with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure:
            visitor = on_failure.enter_context(door.accept()[0])
            ticket = secrets.token_bytes(TICKET_BYTES)
            socket.send_fds(visitor, [ticket], [self._file])
            on_failure.pop_all()
            return visitor, ticket
        return None

    def close(self) -> None:
        os.close(self._file)


def door_of(address: str) -> str | None:
    """The door's path. Only a Unix socket can pass memory."""
    return address.removeprefix("ipc://") + DOOR_SUFFIX if address.startswith("ipc://") else None


def fetch_pool(path: str, timeout_s: float) -> tuple[socket.socket, bytes, mmap.mmap]:
    """The connection to keep open, the ticket, and the pool."""
    with contextlib.ExitStack() as on_failure:
        door = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        door.settimeout(timeout_s)
        door.connect(path)
        ticket, files, _, _ = socket.recv_fds(door, TICKET_BYTES, 1, socket.MSG_CMSG_CLOEXEC)
        if not files:
            raise OSError("no memory came through it")
        try:
            memory = _map(files[0])
        finally:
            os.close(files[0])
        on_failure.pop_all()
    return door, ticket, memory


def available_bytes() -> int:
    """Past this, the kernel would not refuse the pool, but kill some process to make room."""
    available = 1024 * _figure(Path("/proc/meminfo"), "MemAvailable")
    for limit, usage, cache in (
        ("memory.max", "memory.current", "(?:in)?active_file"),
        (
            "memory/memory.limit_in_bytes",
            "memory/memory.usage_in_bytes",
            "total_(?:in)?active_file",
        ),
    ):
        with contextlib.suppress(OSError, ValueError):  # the other version of cgroups, or no limit
            room = int((_CGROUP / limit).read_text()) - int((_CGROUP / usage).read_text())
            room += _figure((_CGROUP / limit).with_name("memory.stat"), cache)
            available = min(available, room)
    return available


def _figure(table: Path, name: str) -> int:
    return sum(map(int, re.findall(rf"^{name}:?\s+(\d+)", table.read_text(), re.MULTILINE)))


def _map(file: int) -> mmap.mmap:
    """With every page faulted in: a first copy would otherwise run at a tenth of the speed."""
    memory = mmap.mmap(file, 0, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
    memory.madvise(mmap.MADV_DONTDUMP)
    memory.madvise(mmap.MADV_DONTFORK)
    return memory
