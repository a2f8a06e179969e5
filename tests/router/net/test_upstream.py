"""The HTTP client, against a server that sends exactly what it is told to."""

import asyncio
import contextlib
import socket
import ssl
import struct

import pytest
import uvloop

from kvfold.router.net import upstream
from kvfold.router.net.upstream import BrokenReply, ConnectionPool, NoReply, Unreachable
from tests.ports import free_ports

OK = b"HTTP/1.1 200 OK\r\n"
SIZED = OK + b"content-length: 2\r\n\r\nab"
CHUNKED = OK + b"transfer-encoding: chunked\r\n\r\n1\r\na\r\n1;x=y\r\nb\r\n0\r\nx: y\r\n\r\n"
CLOSE, RESET = "close", "reset"
TRUST = ssl.create_default_context()


class Server:
    def __init__(self, pieces):
        self.pieces, self.heads, self.opened, self.closed = pieces, [], 0, asyncio.Event()
        self.pool = ConnectionPool(TRUST)

    async def serve(self, reader, writer):
        self.opened += 1
        with contextlib.suppress(asyncio.IncompleteReadError, OSError, RuntimeError):
            while not writer.is_closing():
                self.heads.append(await reader.readuntil(b"\r\n\r\n"))
                for piece in self.pieces:
                    if piece == RESET:
                        linger = socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                        writer.get_extra_info("socket").setsockopt(*linger)
                    writer.write(piece) if isinstance(piece, bytes) else writer.close()
                    await asyncio.sleep(0.002)
        writer.close()
        self.closed.set()

    def get(self, base=""):
        return self.pool.fetch(self.url + base, "/page", None, 1000)


def against(pieces, scenario=Server.get):
    async def run():
        server = Server(pieces)
        async with await asyncio.start_server(server.serve, "127.0.0.1", 0) as listener:
            server.url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
            with contextlib.closing(server.pool):
                return await scenario(server)

    return uvloop.run(run())


async def twice(server):
    assert [await server.get(), await server.get()] == [(200, b"ab")] * 2
    return server.opened


@pytest.mark.parametrize("reply", [SIZED, CHUNKED, b"HTTP/1.1 103 Hints\r\nx: y\r\n\r\n" + SIZED])
def test_a_reply_is_read_whole_or_byte_by_byte_and_its_connection_kept(reply):
    assert against([reply], twice) == against([bytes([byte]) for byte in reply], twice) == 1


@pytest.mark.parametrize(
    "pieces",
    [
        [OK + b"connection: close\r\ncontent-length: 2\r\n\r\nab"],
        [b"HTTP/1.0 200 OK\r\ncontent-length: 2\r\n\r\nab"],
        [OK + b"\r\na", b"b", CLOSE],
        [SIZED + SIZED.replace(b"ab", b"no")],
        [SIZED + b"junk"],
    ],
)
def test_a_connection_in_doubt_is_not_used_again(pieces):
    assert against(pieces, twice) == 2


@pytest.mark.parametrize("afterwards", [CLOSE, SIZED.replace(b"ab", b"no")])
def test_an_idle_connection_that_ends_or_speaks_is_dropped(afterwards):
    async def scenario(server):
        await server.get()
        await server.closed.wait()
        await asyncio.sleep(0.01)  # a turn of the event loop
        return await server.get(), server.opened

    assert against([SIZED, afterwards], scenario) == ((200, b"ab"), 2)


def test_a_get_is_sent_again_if_a_kept_connection_ends_without_a_word():
    async def scenario(server):
        await server.get()
        server.pieces = [CLOSE]
        with pytest.raises(NoReply):
            await server.get()
        return len(server.heads), server.opened

    assert against([SIZED], scenario) == (3, 2)


def test_an_idle_connection_is_closed_in_time(monkeypatch):
    monkeypatch.setattr(upstream, "KEEPALIVE_S", 0.02)

    async def scenario(server):
        await server.get()
        return await server.closed.wait()

    assert against([SIZED], scenario)


@pytest.mark.parametrize("earlier_s", [0.01, 60])
def test_a_deadline_replaces_an_earlier_requests_and_ends_with_a_release(earlier_s):
    async def scenario(server):
        pod, loop, calls = await server.pool.connect(server.url), asyncio.get_running_loop(), []
        pod.set_deadline(earlier_s, lambda: calls.append("earlier"))
        due, was_called = loop.time() + 0.05, loop.create_future()
        pod.set_deadline(0.05, lambda: was_called.set_result(loop.time()))
        assert await asyncio.wait_for(was_called, 10) > due - 0.002
        pod.set_deadline(0.01, lambda: calls.append("released"))
        server.pool.release(pod)
        await asyncio.sleep(0.03)
        return calls

    assert against([SIZED], scenario) == []


def test_a_reply_that_comes_before_the_request_is_sent_ends_the_connection():
    async def scenario(server):
        server.pieces += [b""] * 500  # meanwhile it reads nothing
        reply = await server.pool.fetch(server.url, "/", None, 1000, b" " * (32 << 20))
        return reply, await server.get(), server.opened

    assert against([SIZED], scenario) == ((200, b"ab"), (200, b"ab"), 2)


@pytest.mark.parametrize("reply", [SIZED, CHUNKED])
def test_a_reply_cut_anywhere_is_broken(reply):
    for at in range(1, len(reply)):
        with pytest.raises(BrokenReply):
            against([reply[:at], CLOSE])


@pytest.mark.parametrize(
    "pieces",
    [
        [OK + b"\r\nab", RESET],
        [OK + b"x: ", *[b"y" * 2**16] * 16],
        [OK + b"transfer-encoding: chunked\r\n\r\n0\r\nx: ", *[b"y" * 2**16] * 16],
        [b"HTTP/1.1 101 Go\r\nconnection: upgrade\r\nupgrade: h2c\r\n\r\n"],
        [OK + b"content-length: 1001\r\n\r\n" + b"x" * 1001],
        *([OK + b"x: a%cb\r\n\r\n" % byte] for byte in [*range(9), *range(10, 32), 127]),
    ],
)
def test_a_reset_an_endless_header_or_a_control_character_breaks_a_reply(pieces):
    with pytest.raises(BrokenReply):
        against(pieces)


def test_silence_differs_from_a_refusal():
    with pytest.raises(NoReply) as caught:
        against([CLOSE])
    assert not isinstance(caught.value, Unreachable)
    nowhere = f"http://127.0.0.1:{free_ports(1)[0]}"
    with pytest.raises(Unreachable, match="cannot connect"):
        against([], lambda server: server.pool.fetch(nowhere, "/", None, 1))


def test_a_request_has_the_urls_base_path_and_host_and_nothing_else():
    async def scenario(server):
        await server.get("/a%20b")
        return server.heads[0].decode(), server.url.removeprefix("http://")

    head, host = against([SIZED], scenario)
    assert head == f"GET /a%20b/page HTTP/1.1\r\nhost: {host}\r\n\r\n"
