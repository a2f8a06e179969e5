"""Runs the tests' gateways with workers, if TEST_WORKERS says how many.

A gateway within a test's own process gets them as threads. They start at once and see the test's
patches, and they have their own event loops and real links, as processes do.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import uvloop

from kvfold.router.app import server, supervisor
from kvfold.router.app.app import create_app
from kvfold.router.app.worker import run_worker
from tests import servers

WORKERS = int(servers.WORKERS)
supervisor.ANSWER_S = 30  # however busy the machine is


class WorkerThread:
    pid = 0

    def __init__(self, end, listener, counts_file):
        thread = ThreadPoolExecutor(1)
        running = thread.submit(self._run, end.dup(), listener.dup(), counts_file)
        self._ended = asyncio.wrap_future(running)
        thread.shutdown(wait=False)

    def _run(self, end, listener, counts_file):
        with end, listener:
            uvloop.run(run_worker(end, listener, counts_file, asyncio.Event()))

    def kill(self):
        pass

    async def wait(self):
        await asyncio.shield(self._ended)
        return 0


async def start_thread(*files):
    return WorkerThread(*files)


def app_for(settings, workers=WORKERS):
    return create_app(settings, has_workers=workers > 1)


def serving(settings, app=None, workers=WORKERS):
    # Each worker has its own room for bodies, so a test that fills the room gets only one.
    count = 1 if "max_buffered_bytes" in settings.model_fields_set else workers
    threads = (count, start_thread) if workers > 1 else None
    return server.serving(settings, app or app_for(settings, workers), workers=threads)
