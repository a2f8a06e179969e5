"""`kvfold serve` beside Dynamo's standalone indexer: the same events over ZMQ, and the same scores.

CPU time and memory are those of the whole process.
"""

import contextlib
import json
import random
import time
from collections.abc import Iterator, Sequence
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import zmq
from msgspec.json import encode

from tests.ports import free_ports
from tests.servers import KVFOLD

from .churn import (
    BLOCK_SIZE,
    EVENT_BLOCKS,
    POD_PROMPTS,
    PODS,
    PROMPT_BLOCKS,
    PROMPT_TOKENS,
    Batches,
    Churn,
    Stored,
)
from .measure import PEERS, Row, WrongAnswer, cpu_seconds, interleaved, resident_bytes, running

TURNS = 8  # of churn in each round
SCORES = 256  # in each round
QUIET_S = 0.02  # a process that uses under a hundredth of this time has caught up
TIMEOUT_S = 60
SUBSCRIPTION_SETTLES_S = 0.5


class Publishers:
    """Every pod's live socket."""

    def __init__(self, context: "zmq.Context[zmq.Socket[bytes]]") -> None:
        self._sockets = [context.socket(zmq.XPUB) for _ in range(PODS)]
        self._sent = [0] * PODS
        for each in self._sockets:
            each.set(zmq.SNDHWM, 0)
            each.set(zmq.RCVTIMEO, TIMEOUT_S * 1000)
            each.bind("tcp://127.0.0.1:0")
        self.endpoints = [each.get_string(zmq.LAST_ENDPOINT) for each in self._sockets]

    def await_subscribers(self) -> None:
        for each in self._sockets:
            each.recv()
        time.sleep(SUBSCRIPTION_SETTLES_S)

    def send(self, batches: Batches) -> None:
        for pod, payload in batches:
            self._sockets[pod].send_multipart([b"", self._sent[pod].to_bytes(8), payload])
            self._sent[pod] += 1


@contextlib.contextmanager
def publishing() -> Iterator[Publishers]:
    context = zmq.Context()
    try:
        yield Publishers(context)
    finally:
        context.destroy(linger=0)


class Service:
    """An indexer's process, and one connection to it. Pods are named by their numbers."""

    path: str
    full_hit: int
    pid: int

    def take_port(self) -> None:
        """Only once the publishers have theirs, or one of them might get it too."""
        (self.port,) = free_ports(1)
        self._connection = HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_S)

    def question(self, prompt: Stored) -> bytes:
        raise NotImplementedError

    def hits(self, reply: Any) -> dict[str, int]:
        raise NotImplementedError

    def call(self, path: str, body: bytes | None = None) -> bytes:
        headers = {"Content-Type": "application/json"}
        self._connection.request("POST" if body else "GET", path, body, headers)
        reply = self._connection.getresponse()
        if reply.status >= 300:
            raise WrongAnswer(f"{path} answered {reply.status}: {reply.read()[:300]!r}")
        return reply.read()

    def reconnect(self) -> bool:
        """Servers close a connection that has been idle."""
        self._connection.close()
        self._connection.connect()
        return True

    def check(self, reply: bytes, holders: Sequence[int]) -> None:
        hits = self.hits(json.loads(reply))
        if hits != {str(pod): self.full_hit for pod in holders}:
            raise WrongAnswer(f"{type(self).__name__} has {hits} for a prompt on {list(holders)}")

    def score(self, cases: Sequence[tuple[Stored, Sequence[int]]]) -> float:
        """CPU microseconds a score. A case is a prompt and the pods that hold it."""
        questions = [self.question(prompt) for prompt, _ in cases]
        self.reconnect()
        started = cpu_seconds(self.pid)
        replies = [self.call(self.path, question) for question in questions]
        spent = cpu_seconds(self.pid) - started
        for reply, (_, holders) in zip(replies, cases, strict=True):
            self.check(reply, holders)
        return spent / len(cases) * 1e6

    def catch_up(self) -> None:
        """Asking would cost it CPU time, so watch for it to go quiet."""
        used = 0.0
        while (now := cpu_seconds(self.pid)) - used > QUIET_S / 100:
            used = now
            time.sleep(QUIET_S)


class Kvfold(Service):
    path = "/kv/v1/score"
    full_hit = PROMPT_TOKENS - BLOCK_SIZE  # the last token is always recomputed

    @contextlib.contextmanager
    def following(self, endpoints: Sequence[str], **settings: object) -> Iterator[None]:
        self.take_port()
        pods = [{"name": str(n), "model": "m", "events": at} for n, at in enumerate(endpoints)]
        with TemporaryDirectory() as folder:
            config = Path(folder, "settings.yaml")
            config.write_text(json.dumps({"pods": pods, "port": self.port} | settings))
            command = [*KVFOLD, "serve", "--config", config]
            with running(command, self.reconnect) as self.pid:
                yield

    def question(self, prompt: Stored) -> bytes:
        return encode({"model": "m", "tokens": list(prompt.tokens)})

    def hits(self, reply: Any) -> dict[str, int]:
        return {pod["pod"]: pod["hit_tokens"] for pod in reply["pods"] if pod["hit_tokens"]}


class Dynamo(Service):
    path = "/query"
    full_hit = PROMPT_TOKENS

    @contextlib.contextmanager
    def following(self, endpoints: Sequence[str]) -> Iterator[None]:
        self.take_port()
        flags = ["--port", str(self.port), "--threads", "1"]
        command = [PEERS / "dynamo/bin/python", "-m", "dynamo.indexer", *flags]
        with running(command, self.reconnect) as self.pid:
            for number, endpoint in enumerate(endpoints):
                pod = {"instance_id": number, "endpoint": endpoint, "block_size": BLOCK_SIZE}
                self.call("/register", encode(pod | {"model_name": "m"}))
            yield

    def question(self, prompt: Stored) -> bytes:
        return encode({"model_name": "m", "token_ids": list(prompt.tokens)})

    def hits(self, reply: Any) -> dict[str, int]:
        return {pod: ranks["0"] for pod, ranks in reply["scores"].items() if ranks["0"]}


class Fed:
    """A service, and the pods that it follows."""

    def __init__(self, service: Service, publishers: Publishers) -> None:
        self._service, self._publishers = service, publishers
        self._churn, self._random = Churn(), random.Random(0)
        publishers.await_subscribers()
        self.empty_bytes = resident_bytes(service.pid)
        for batches in self._churn.fill():
            self._send(batches)
        for _ in range(POD_PROMPTS // TURNS):  # until every prompt has been replaced
            self.ingest()

    def ingest(self, per_removal: int = EVENT_BLOCKS) -> float:
        """Million blocks stored and removed a CPU-second."""
        spent = blocks = 0.0
        for _ in range(TURNS):
            batches = self._churn.turn(per_removal)
            spent += self._send(batches)
            blocks += len(batches) * EVENT_BLOCKS
        self._service.score([(prompt, []) for prompt in self._churn.evicted])
        self._service.score([(held[-1], [pod]) for pod, held in enumerate(self._churn.held)])
        return blocks / spent / 1e6

    def own_scores(self) -> float:
        pods, held = self._random.choices(range(PODS), k=SCORES), self._churn.held
        return self._service.score([(self._random.choice(held[pod]), [pod]) for pod in pods])

    def shared_scores(self) -> float:
        return self._service.score([(self._churn.shared, range(PODS))] * SCORES)

    def bytes_a_block(self) -> float:
        grown = resident_bytes(self._service.pid) - self.empty_bytes
        return grown / (PODS * POD_PROMPTS * PROMPT_BLOCKS)

    def _send(self, batches: Batches) -> float:
        started = cpu_seconds(self._service.pid)
        self._publishers.send(batches)
        self._service.catch_up()
        return cpu_seconds(self._service.pid) - started


def _round(fed: Fed) -> list[float]:
    rates = fed.ingest(), fed.ingest(per_removal=1)
    return [*rates, fed.own_scores(), fed.shared_scores(), fed.bytes_a_block()]


def rows(rounds: int) -> Iterator[Row]:
    with contextlib.ExitStack() as stack:
        fed = {}
        for name, service in {"ours": Kvfold(), "theirs": Dynamo()}.items():
            publishers = stack.enter_context(publishing())
            stack.enter_context(service.following(publishers.endpoints))
            fed[name] = Fed(service, publishers)
        got = interleaved(rounds, {name: partial(_round, each) for name, each in fed.items()})
    ingest, by_blocks, own, shared, memory = zip(
        zip(*got["ours"], strict=True), zip(*got["theirs"], strict=True), strict=True
    )
    for form, rates in {"64 blocks": ingest, "one block": by_blocks}.items():
        label = f"Dynamo: million blocks a CPU-second over ZMQ, {form} a removal"
        yield Row(label, *rates, must=3, aim=4, more_is_better=True)
    yield Row("Dynamo: CPU us a score over HTTP, one pod has it", *own, must=0.5, aim=0.25)
    yield Row("Dynamo: CPU us a score over HTTP, all 64 have it", *shared, must=0.5, aim=0.25)
    yield Row("Dynamo: bytes a resident block, after churn", *memory, must=0.8, aim=0.6)
    yield Row("Dynamo: MB before the first event", *([f.empty_bytes / 1e6] for f in fed.values()))
