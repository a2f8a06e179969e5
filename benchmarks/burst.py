"""What a burst of requests costs when it is queued, against when it is refused."""

import asyncio
import contextlib
import itertools
import json
import random
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from aiohttp import web
from anyio.from_thread import BlockingPortal, start_blocking_portal

from tests.publishing import ScriptedPublisher
from tests.scripted import ScriptedPod
from tests.servers import Client, gateway_process, wait_until

from .measure import Row, WrongAnswer, cpu_seconds, interleaved, key_kept_in

REQUESTS, TOKENS = 2000, 200
BLOCKING_TOKENS = 400_000  # of a prefill that outlasts the burst
CHUNK_S = 0.005
HEAD = b"POST /v1/completions HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-length: %d\r\n\r\n"


async def _reply(request: web.Request) -> web.StreamResponse:
    """A prompt of one token gets an endless stream, and any other gets nothing."""
    stream = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await stream.prepare(request)
    is_answered = len((await request.json())["prompt"]) == 1
    with contextlib.suppress(ConnectionError):
        while await asyncio.sleep(CHUNK_S if is_answered else 3600, True):
            await stream.write(b"data: {}\n\n")
    return stream


def _request(tokens: int) -> bytes:
    prompt = random.choices(range(50_000), k=tokens)
    body = json.dumps({"prompt": prompt, "stream": True}).encode()
    return HEAD % len(body) + body


def _arrivals(stream: socket.socket, done: threading.Event) -> list[float]:
    """The times of its chunks. Shutting it down would have the kernel reset it at the next one."""
    times = []
    while not done.is_set():
        if not stream.recv(65536):
            raise WrongAnswer("a stream beside the burst was cut")
        times.append(time.monotonic())
    return times


def _held(gateway: Client) -> int:
    return int(gateway.get("/kv/v1/status").json()["held"])


def _burst(portal: BlockingPortal, folder: Path, *, is_queued: bool) -> tuple[float, float]:
    """The gateway's CPU time, and the longest pause of a stream beside it, in milliseconds."""
    requests = [_request(TOKENS) for _ in range(REQUESTS)]
    with contextlib.ExitStack() as stack:
        pod = ScriptedPod("a", stack.enter_context(ScriptedPublisher()))
        pod.reply = _reply
        stack.enter_context(portal.wrap_async_context_manager(pod.serving()))
        (settings := folder / "settings").write_text(f"max_held_requests: {REQUESTS * is_queued}")
        serving = gateway_process(folder / "log", "--pod", pod.url, "--config", settings)
        gateway, process = stack.enter_context(serving)
        connect = partial(socket.create_connection, ("127.0.0.1", gateway.base_url.port), 60)
        stream, blocker, *clients = (stack.enter_context(connect()) for _ in range(2 + REQUESTS))
        stream.sendall(_request(1))
        stream.recv(1)
        blocker.sendall(_request(BLOCKING_TOKENS))
        wait_until(lambda: pod.running == 2)

        done = threading.Event()
        arrivals = stack.enter_context(ThreadPoolExecutor(1)).submit(_arrivals, stream, done)
        try:
            time.sleep(0.1)
            before = cpu_seconds(process.pid)
            for client, request in zip(clients, requests, strict=True):
                client.sendall(request)
            if is_queued:
                wait_until(lambda: _held(gateway) == REQUESTS, 60)
            elif {client.recv(12) for client in clients} != {b"HTTP/1.1 429"}:
                raise WrongAnswer("a full queue did not refuse every request")
            time.sleep(0.2)  # for the first dispatch after it
            cpu_s = cpu_seconds(process.pid) - before
        finally:
            done.set()
        return 1e3 * cpu_s, 1e3 * max(b - a for a, b in itertools.pairwise(arrivals.result()))


def rows(rounds: int) -> Iterator[Row]:
    with TemporaryDirectory() as folder, key_kept_in(folder), start_blocking_portal() as portal:
        burst = partial(_burst, portal, Path(folder))
        runs = {
            "queued": partial(burst, is_queued=True),
            "refused": partial(burst, is_queued=False),
        }
        results = interleaved(rounds, runs)
    for place, what in enumerate(("CPU", "longest pause of a stream")):
        queued, refused = ([each[place] for each in results[name]] for name in runs)
        yield Row(f"Burst of {REQUESTS}, queued against refused: {what}, ms", queued, refused, 1.5)
