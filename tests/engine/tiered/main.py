"""Runs test_connector.py's calls in vLLM's environment. Its argument is the pipe's descriptor."""

import sys
import traceback
from multiprocessing.connection import Connection

from .engine import start_up
from .faults import (
    adapter_written,
    broken,
    image_named,
    newer_release,
    rolled_back,
    sources_named,
    wake_ups,
    worker_called,
)
from .fleet import simulate

CALLABLE = (
    simulate,
    start_up,
    adapter_written,
    broken,
    image_named,
    newer_release,
    rolled_back,
    sources_named,
    wake_ups,
    worker_called,
)
CALLS = {call.__name__: call for call in CALLABLE}

with Connection(int(sys.argv[1])) as pipe:
    for name, options in iter(pipe.recv, None):
        try:
            pipe.send((CALLS[name](**options), None))
        except Exception:
            pipe.send((None, traceback.format_exc()))
