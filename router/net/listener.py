"""The gateway's listening socket."""

import socket

from ...config import ConfigError, Settings

BACKLOG = 4096  # connections that may wait, as during a restart; Linux allows as many by default


def listen(settings: Settings) -> socket.socket:
    host, port = settings.host, settings.port
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, TypeError, ValueError) as error:
        raise ConfigError(f"cannot listen on {host}:{port}: {error}") from None


def set_options(listener: socket.socket, settings: Settings) -> None:
    """Connections inherit all but the first."""
    listener.setblocking(False)  # or each `dup` would make it block, in the workers too
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Only the kernel sees a client stop reading, since its buffers take minutes of a stream.
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        milliseconds = max(1, int(1000 * settings.client_timeout_s))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
