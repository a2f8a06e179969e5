"""Keeping the gateway's port open across a restart, by systemd's convention: sd_listen_fds(3)."""

import os
import signal
import socket
import sys
from typing import NoReturn

from ..config import ConfigError, Settings, addresses
from .process import RESTART_SIGNAL

FIRST_FD = 3


def inherited_listener(settings: Settings) -> socket.socket | None:
    """Return the socket that systemd, or this process before its restart, has left open."""
    if os.environ.pop("LISTEN_PID", None) != str(os.getpid()):
        return None
    try:
        if os.environ.pop("LISTEN_FDS", None) != "1":
            raise OSError("there must be exactly one")
        listener = socket.socket(fileno=FIRST_FD)
        is_tcp = listener.family in (socket.AF_INET, socket.AF_INET6)
        if not (is_tcp and listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)):
            raise OSError("it must listen on a TCP port")
    except OSError as error:
        raise ConfigError(f"the socket in LISTEN_FDS cannot be used: {error}") from None
    listener.set_inheritable(False)
    # A loopback `host` says that all callers are local, and so may read without the admin key.
    host = listener.getsockname()[0]
    if addresses.is_loopback(settings.host) and not addresses.is_loopback(host):
        raise ConfigError(f"the socket in LISTEN_FDS listens on {host}; set `host` to that")
    return listener


def run_again(listener: socket.socket | None) -> NoReturn:
    """Replace this process with the same command, which takes over the listener."""
    if listener:
        os.dup2(listener.fileno(), FIRST_FD)
        os.set_inheritable(FIRST_FD, True)
        os.environ.update(LISTEN_PID=str(os.getpid()), LISTEN_FDS="1")
    for number in (signal.SIGHUP, RESTART_SIGNAL):  # until it has its handlers again
        signal.signal(number, signal.SIG_IGN)
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
