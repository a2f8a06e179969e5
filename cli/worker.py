"""A worker process of `kvfold serve`: starting one, and its own program."""

import asyncio
import ctypes
import logging
import os
import signal
import socket
import sys

from ..config import ConfigError
from . import logs
from .process import BAD_INPUT, RESTART_SIGNAL, collect_less_garbage

PR_SET_PDEATHSIG = 1  # of prctl(2)


async def start_worker(
    end: socket.socket, listener: socket.socket, counts_file: int
) -> asyncio.subprocess.Process:
    files = end.fileno(), listener.fileno(), counts_file
    command = sys.executable, "-P", "-m", __name__, *map(str, files)
    return await asyncio.create_subprocess_exec(
        *command, stdin=asyncio.subprocess.DEVNULL, pass_fds=files
    )


async def _work(end: int, listener: int, counts_file: int) -> None:
    from ..router.app.worker import run_worker

    drain, status = asyncio.Event(), 0
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, drain.set)
    collect_less_garbage()
    sockets = socket.socket(fileno=end), socket.socket(fileno=listener)
    try:
        await run_worker(*sockets, counts_file, drain, lambda new: logs.set_format(new.log_format))
    except ConfigError as error:
        logging.getLogger("kvfold").error("%s", error)
        status = BAD_INPUT
    os._exit(status)  # without the main process, there is nothing to wait for


def _main() -> None:
    for number in (signal.SIGINT, signal.SIGHUP, RESTART_SIGNAL):  # as from a terminal, or pkill
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":  # a worker that hangs would not see its link close
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    collect_less_garbage()
    import uvloop

    logs.set_format("text")
    logging.getLogger("kvfold").setLevel(logging.INFO)
    uvloop.run(_work(*map(int, sys.argv[1:])))


if __name__ == "__main__":
    _main()
