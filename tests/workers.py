"""Runs the tests' gateways with workers, if KVFOLD_TEST_WORKERS says how many.

A gateway within a test's own process gets them as threads. They start at once and see the test's
patches, and they have their own event loops and real links, as processes do.
"""

import asyncio

import uvloop

from kvfold.router.app import server
from kvfold.router.app.app import create_app
from kvfold.router.app.worker import run_worker
from tests import servers

WORKERS = int(servers.WORKERS)


class WorkerThread:
    pid = 0

    def __init__(self, end, listener):
        self._ended = asyncio.ensure_future(asyncio.to_thread(self._run, end.dup(), listener.dup()))

    def _run(self, end, listener):
        with end, listener:
            uvloop.run(run_worker(end, listener, asyncio.Event()))

    def kill(self):
        pass

    async def wait(self):
        await asyncio.shield(self._ended)
        return 0


async def start_thread(end, listener):
    return WorkerThread(end, listener)


def app_for(settings, workers=WORKERS):
    return create_app(settings, has_workers=workers > 1)


def serving(settings, app=None, workers=WORKERS):
    threads = (workers, start_thread) if workers > 1 else None
    return server.serving(settings, app or app_for(settings, workers), workers=threads)
