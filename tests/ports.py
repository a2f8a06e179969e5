"""Ports that stay free until a test's server binds them, or binds them again after a restart.

They lie below the range from which the kernel serves `bind(0)` and outgoing connections, and each
process draws on a block of its own.
"""

import contextlib
import functools
import itertools
import socket

FIRST, END, BLOCK = 12_000, 32_000, 1_000  # Linux's own range starts at 32,768


def is_free(port):
    with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False


@functools.cache
def _own_block():
    """The block's first port stays bound for as long as this process lives, as its lock."""
    for first in range(FIRST, END, BLOCK):
        with contextlib.suppress(OSError):
            lock = socket.create_server(("127.0.0.1", first))
            return lock, itertools.cycle(range(first + 1, first + BLOCK))
    raise RuntimeError(f"every block of ports from {FIRST} to {END} is taken")


def free_ports(count):
    _, ports = _own_block()
    found = list(itertools.islice(filter(is_free, itertools.islice(ports, BLOCK - 1)), count))
    assert len(found) == count, "this process's block of ports is used up"
    return found
