"""Runs test_connector.py's calls in vLLM's environment. Its argument is the pipe's descriptor."""

import sys
import traceback
from multiprocessing.connection import Connection

from .engine import start_up
from .fleet import simulate

CALLS = {call.__name__: call for call in (simulate, start_up)}

with Connection(int(sys.argv[1])) as pipe:
    for name, options in iter(pipe.recv, None):
        try:
            pipe.send((CALLS[name](**options), None))
        except Exception:
            pipe.send((None, traceback.format_exc()))
