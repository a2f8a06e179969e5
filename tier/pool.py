"""The shared memory, and the pool socket through which clients get it.

The pool is an anonymous file. It has no name to leave behind, and the kernel frees it with its last
mapping. A client stays connected to the pool socket for as long as it has the pool mapped, so the
end of that connection tells either side that the other is gone, and not merely slow.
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

MAPPING_ID_BYTES = 16
SOCKET_SUFFIX = ".pool"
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

    def admit(self, pool_socket: socket.socket) -> tuple[socket.socket, bytes] | None:
        """Pass the pool to a connecting client. Return its connection and a new mapping id."""
        with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure:
            connection = on_failure.enter_context(pool_socket.accept()[0])
            mapping_id = secrets.token_bytes(MAPPING_ID_BYTES)
            socket.send_fds(connection, [mapping_id], [self._file])
            on_failure.pop_all()
            return connection, mapping_id
        return None

    def close(self) -> None:
        os.close(self._file)


def pool_socket_path(address: str) -> str | None:
    """Return the pool socket's path, or None on tcp://, since only a Unix socket passes memory."""
    return address.removeprefix("ipc://") + SOCKET_SUFFIX if address.startswith("ipc://") else None


def fetch_pool(path: str, timeout_s: float) -> tuple[socket.socket, bytes, mmap.mmap]:
    """Return the connection to keep open, the mapping id, and the mapped pool."""
    with contextlib.ExitStack() as on_failure:
        pool_socket = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        pool_socket.settimeout(timeout_s)
        pool_socket.connect(path)
        mapping_id, files, _, _ = socket.recv_fds(
            pool_socket, MAPPING_ID_BYTES, 1, socket.MSG_CMSG_CLOEXEC
        )
        if not files:
            raise OSError("no memory came through it")
        try:
            memory = _map(files[0])
        finally:
            os.close(files[0])
        on_failure.pop_all()
    return pool_socket, mapping_id, memory


def available_bytes() -> int:
    """Return the free memory. Past it, the kernel would kill a process rather than refuse."""
    available = 1024 * _read_field(Path("/proc/meminfo"), "MemAvailable")
    for limit, usage, cache in (
        ("memory.max", "memory.current", "(?:in)?active_file"),
        (
            "memory/memory.limit_in_bytes",
            "memory/memory.usage_in_bytes",
            "total_(?:in)?active_file",
        ),
    ):
        with contextlib.suppress(OSError, ValueError):  # the other version of cgroups, or no limit
            free = int((_CGROUP / limit).read_text()) - int((_CGROUP / usage).read_text())
            free += _read_field((_CGROUP / limit).with_name("memory.stat"), cache)
            available = min(available, free)
    return available


def _read_field(table: Path, name: str) -> int:
    return sum(map(int, re.findall(rf"^{name}:?\s+(\d+)", table.read_text(), re.MULTILINE)))


def _map(file: int) -> mmap.mmap:
    """Return the file mapped with every page faulted in, or a first copy is ten times slower."""
    memory = mmap.mmap(file, 0, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
    memory.madvise(mmap.MADV_DONTDUMP)
    memory.madvise(mmap.MADV_DONTFORK)
    return memory
