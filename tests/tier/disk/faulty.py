"""`kvfold`, with a disk as slow or full as a file says: `python -m MODULE FILE ARGUMENTS`."""

import errno
import json
import math
import os
import runpy
import sys
import time
from pathlib import Path

from kvfold.tier import protocol

CALLS = ("pread", "preadv", "pwritev", "rename", "unlink", "fsync", "open")


def slowed(name, call, delays):
    def slow(*arguments, **options):
        if name not in ("open", "unlink") or options.get("dir_fd"):  # not the sockets or the pool
            began = time.monotonic()
            while time.monotonic() < began + json.loads(delays.read_text()).get(name, 0):
                time.sleep(0.005)
        return call(*arguments, **options)

    return slow


def filling(write, delays):
    """While `is_full` is set, a file gets its header, and then there is no more room."""

    def full(file, buffers, offset):
        if not json.loads(delays.read_text()).get("is_full"):
            return write(file, buffers, offset)
        if offset:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(file, buffers[:1], offset)

    return full


def with_slow_engines(decode, delays):
    """No engine seems quicker than `tokens_per_s`, so a busy machine cannot change a choice."""

    def slow(frame):
        if isinstance(request := decode(frame), protocol.Fetch):
            most = json.loads(delays.read_text()).get("tokens_per_s", math.inf)
            request.tokens_per_s = min(request.tokens_per_s, most)
        return request

    return slow


if __name__ == "__main__":
    delays = Path(sys.argv.pop(1))
    for name in CALLS:
        setattr(os, name, slowed(name, getattr(os, name), delays))
    os.pwritev = filling(os.pwritev, delays)
    protocol.decode_request = with_slow_engines(protocol.decode_request, delays)
    runpy.run_module("kvfold.cli", run_name="__main__")
