"""What a request and a streamed chunk cost the gateway, beside SMG and vllm-router."""

import asyncio
import contextlib
import json
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import httpx
from anyio.from_thread import BlockingPortal, start_blocking_portal

from kvfold.router.rendering.tokenizer import Tokenizer
from kvfold.tier.publisher import Publisher
from tests.captures import write_smollm2
from tests.ports import free_ports
from tests.servers import KVFOLD

from .chats import Chats
from .measure import PEERS, Row, WrongAnswer, cpu_seconds, interleaved, running
from .mocks import Chat, MockPod, Reply, pages_of, send_all

PODS = 4
SMALL, LARGE = 2 << 10, 32 << 10
PEER_COMMANDS = {
    "SMG": "smg/bin/smg launch --backend vllm --disable-tokenizer-autoload",
    "vllm-router": "vllm-router/bin/vllm-router",
}


class Load(NamedTuple):
    label: str
    size: int
    requests: int  # a round
    connections: int
    chunks: int = 0
    must: float | None = None
    aim: float | None = None


LOADS = (
    Load("2 KB chat request", SMALL, 3000, 16, must=1.0, aim=0.7),
    Load("32 KB chat request", LARGE, 800, 16, must=1.2, aim=0.8),
    Load("streamed chunk", SMALL, 32, 8, chunks=200, must=0.9, aim=0.7),
)


class Router(NamedTuple):
    name: str
    pid: int
    port: int
    workers: Sequence[int] = ()  # their process ids

    def check(self, chat: Chat, reply: Reply) -> None:
        if (reply.status, reply.body) != (200, b"".join(chat.reply)):
            raise WrongAnswer(f"{self.name} answered {reply.status}: {reply.body[:300]!r}")
        predicted = reply.headers.get(b"x-kvfold-hit-tokens")
        if self.name == "kvfold" and predicted != b"%d" % chat.cached_tokens:
            raise WrongAnswer(f"kvfold predicted {predicted!r}, not {chat.cached_tokens}")


class Bench(contextlib.ExitStack):
    """Mock pods, on an event loop in another thread, and routers in front of them."""

    def __init__(self) -> None:
        super().__init__()
        self.portal: BlockingPortal = self.enter_context(
            start_blocking_portal(backend_options={"use_uvloop": True})
        )
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.tokenizer = str(write_smollm2(self.folder))
        self.chats = Chats(Tokenizer.load(self.tokenizer))

    def pods(self, count: int) -> list[str]:
        pages = pages_of(self.tokenizer)

        async def listen() -> asyncio.Server:
            connection = partial(MockPod, pages, self.chats.made)
            return await asyncio.get_running_loop().create_server(connection, "127.0.0.1", 0)

        servers = [self.portal.call(listen) for _ in range(count)]
        for server in servers:
            self.callback(self.portal.call, server.close)
        return [f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}" for server in servers]

    def kvfold(self, urls: Sequence[str], sizes: Sequence[int], **more: object) -> Router:
        """Once it knows that every pod has the system prompts of those sizes."""
        publisher = self.enter_context(Publisher())
        for size in sizes:
            for payload in self.chats.events(size):
                publisher.publish(payload)
        pods = [
            {"url": url, "events": publisher.events, "replay": publisher.replay} for url in urls
        ]
        (port,) = free_ports(1)
        settings = self.folder / f"{port}.yaml"
        keys = {"port": port, "pods": pods, "tokenizer": self.tokenizer, **more}
        settings.write_text(json.dumps(keys))

        def is_up() -> bool:
            listed = _get(port, "/kv/v1/pods").json()["pods"]
            is_fed = all(pod["healthy"] and pod["last_seq"] == publisher.last_seq for pod in listed)
            return is_fed and _get(port, "/ready").is_success

        pid = self.enter_context(running([*KVFOLD, "serve", "--config", settings], is_up))
        workers = _get(port, "/kv/v1/status").json()["workers"]["pids"] if "workers" in more else ()
        return Router("kvfold", pid, port, workers)

    def peer(self, name: str, urls: Sequence[str]) -> Router:
        port, metrics_port = free_ports(2)
        program, *flags = (
            f"{PEER_COMMANDS[name]} --host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 "
            f"--prometheus-port {metrics_port} --policy cache_aware --log-level error --worker-urls"
        ).split()

        def is_up() -> bool:
            reply = _get(port, "/workers")
            workers = reply.json()["workers"] if reply.is_success else []
            return sum(worker["is_healthy"] for worker in workers) == len(urls)

        pid = self.enter_context(running([PEERS / program, *flags, *urls], is_up))
        return Router(name, pid, port)

    def costs(self, routers: dict[str, Router], load: Load, rounds: int) -> dict[str, list[float]]:
        spent = self.costs_by_process(routers, load, rounds)
        return {name: list(map(sum, each)) for name, each in spent.items()}

    def costs_by_process(
        self, routers: dict[str, Router], load: Load, rounds: int
    ) -> dict[str, list[list[float]]]:
        """CPU microseconds, after a round to warm up. All get the same chats, each once."""
        sets = [self.chats.make(load.size, load.requests, load.chunks) for _ in range(rounds + 1)]

        def cost(router: Router, left: Iterator[list[Chat]]) -> list[float]:
            before = {pid: cpu_seconds(pid) for pid in (router.pid, *router.workers)}
            self.portal.call(send_all, router.port, next(left), load.connections, router.check)
            time.sleep(0.05)  # for what it does after the last reply
            count = load.requests * (load.chunks or 1)
            return [(cpu_seconds(pid) - then) * 1e6 / count for pid, then in before.items()]

        runs = {name: partial(cost, router, iter(sets)) for name, router in routers.items()}
        interleaved(1, runs)
        return interleaved(rounds, runs)


def _get(port: int, path: str) -> httpx.Response:
    try:
        return httpx.get(f"http://127.0.0.1:{port}{path}", trust_env=False)
    except httpx.TransportError as error:
        raise OSError(error) from None


def rows(rounds: int) -> Iterator[Row]:
    with Bench() as bench:
        urls = bench.pods(PODS)
        routers = {name: bench.peer(name, urls) for name in PEER_COMMANDS}
        routers["kvfold"] = bench.kvfold(urls, [SMALL, LARGE])
        for load in LOADS:
            costs = bench.costs(routers, load, rounds)
            ours = costs.pop("kvfold")
            faster, slower = sorted(costs, key=lambda name: statistics.median(costs[name]))
            label = f"Gateway CPU per {load.label}, us, against "
            yield Row(label + faster, ours, costs[faster], load.must, load.aim)
            yield Row(label + slower, ours, costs[slower])
