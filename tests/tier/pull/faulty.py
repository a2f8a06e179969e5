"""`kvfold`, whose pulls go wrong as a file says: `python -m MODULE FILE ARGUMENTS`.

Mooncake listens on all interfaces, so a tier on loopback gets a stand-in for it.
"""

import ctypes
import json
import math
import runpy
import sys
import time
from pathlib import Path

from kvfold.tier import protocol
from kvfold.tier.pull.transfer_engine import TransferEngine
from tests.tier.disk.faulty import with_slow_engines
from tests.tier.pull import standin


def with_faults(read, file):
    """With `hold`, a read waits between its lease and its copy. With `flip`, it spoils a bit."""

    def faulty(engine, peer, copies):
        if json.loads(file.read_text()).get("hold"):
            file.with_name("held").touch()
        while json.loads(file.read_text()).get("hold"):
            time.sleep(0.005)
        read(engine, peer, copies)
        if json.loads(file.read_text()).get("flip"):
            ctypes.c_ubyte.from_address(copies[-1].local + copies[-1].length - 1).value ^= 1

    return faulty


if __name__ == "__main__":
    file = Path(sys.argv.pop(1))
    if sys.argv[sys.argv.index("--pull-listen") + 1].startswith("127."):
        sys.modules["mooncake"] = sys.modules["mooncake.engine"] = standin
        standin.bytes_per_s = lambda: json.loads(file.read_text()).get("bytes_per_s", math.inf)
    TransferEngine.read = with_faults(TransferEngine.read, file)
    protocol.decode_request = with_slow_engines(protocol.decode_request, file)
    runpy.run_module("kvfold.cli", run_name="__main__")
