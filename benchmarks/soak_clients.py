"""The soak's stalled clients.

One that does not read cannot tell that it was dropped, so all go by the gateway's descriptors.
"""

import asyncio
import contextlib
import json
import random
import socket
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

TIMEOUT_S = 5  # the gateway's `client_timeout_s`
SLACK_S = 4  # it looks once a second, and the machine may be busy
BOUND_BYTES = 64 << 20  # its `max_buffered_bytes`, which counts as no less than `max_body_bytes`
STATED_BYTES, SENT_BYTES = 4 << 20, 3 << 20  # of an upload
UNREAD_TOKENS = 4000  # they take longer than the deadline
HEAD = b"POST /v1/completions HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-length: %d\r\n\r\n"
_PART = bytes(SENT_BYTES)

Step = Callable[[socket.socket], Awaitable[None]]


class Lost(Exception):
    """A request failed while its client still behaved."""


async def _nothing(client: socket.socket) -> None:
    pass


async def _trickle(client: socket.socket) -> None:
    client.send(b"POST /v1/completions HTTP/1.1\r\nx: ")
    while await asyncio.sleep(0.3, True):
        client.send(b"x")


async def _upload_part(client: socket.socket) -> None:
    client.send(HEAD % STATED_BYTES)
    await asyncio.get_running_loop().sock_sendall(client, _PART)


async def _begin_stream(client: socket.socket) -> None:
    prompt = random.choices(range(200), k=100)
    body = json.dumps({"prompt": prompt, "max_tokens": UNREAD_TOKENS, "stream": True}).encode()
    loop = asyncio.get_running_loop()
    await loop.sock_sendall(client, HEAD % len(body) + body)
    if not (start := await loop.sock_recv(client, 200)).startswith(b"HTTP/1.1 200"):
        raise Lost(start)


class Stall(NamedTuple):
    label: str
    clients: int  # at once
    before: Step = _nothing  # its deadline runs from the end of this
    during: Step = _nothing
    deadline_s: float = TIMEOUT_S + SLACK_S


UPLOAD = Stall(
    "stops uploading",
    BOUND_BYTES // SENT_BYTES + 3,
    during=_upload_part,
    deadline_s=2 * TIMEOUT_S + SLACK_S,  # it may first wait for room
)
STALLS = (
    Stall("sends nothing", 3),
    Stall("trickles a head", 3, during=_trickle),
    UPLOAD,
    Stall("stops reading", 2, before=_begin_stream),
)


async def is_dropped(stall: Stall, port: int, pids: list[int]) -> bool:
    """Whether the gateway with that port and those processes lets go of such a client in time."""
    with socket.socket() as client:
        client.setblocking(False)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        try:
            async with asyncio.timeout(60):
                await asyncio.get_running_loop().sock_connect(client, ("127.0.0.1", port))
                end = await asyncio.to_thread(_end_of, port, client.getsockname()[1])
                await stall.before(client)
        except OSError as error:
            raise Lost(repr(error)) from None
        during = asyncio.ensure_future(stall.during(client))
        await asyncio.sleep(stall.deadline_s)
        during.cancel()
        await asyncio.gather(during, return_exceptions=True)
        if end not in await asyncio.to_thread(open_files, pids):
            return True
        with contextlib.suppress(OSError):  # one that was refused has only an idle connection
            return stall is UPLOAD and client.recv(12) == b"HTTP/1.1 503"
        return False


def _end_of(port: int, client_port: int) -> str:
    """The gateway's end of a connection, as its descriptor names it, once that is accepted."""
    for _ in range(10 * SLACK_S):
        for line in Path("/proc/net/tcp").read_text().splitlines():
            _, local, remote, *_, inode = line.split()[:10]
            is_ours = local.endswith(f":{port:04X}") and remote.endswith(f":{client_port:04X}")
            if is_ours and inode != "0":
                return f"socket:[{inode}]"
        time.sleep(0.1)
    raise Lost("its connection was not accepted")


def open_files(pids: list[int]) -> list[str]:
    files = []
    for descriptor in (each for pid in pids for each in Path(f"/proc/{pid}/fd").iterdir()):
        with contextlib.suppress(FileNotFoundError):
            files.append(str(descriptor.readlink()))
    return files
