"""Input past each limit, sent to real processes that have a cap on their memory and CPU time."""

import contextlib
import json
import resource
import socket
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgpack
import zmq

from kvfold.cext.wire.batch import MAX_EVENTS, MAX_PAYLOAD_BYTES
from kvfold.decoder.lines import zstd
from kvfold.replay.pod.vocabulary import write_tokenizer
from kvfold.tier import protocol
from tests.publishing import ScriptedPublisher
from tests.servers import KVFOLD, Client, gateway_process, wait_until
from tests.tier.rig import running_tier
from tests.wire import batch, group, stored, tokens

from .measure import Row, WrongAnswer, key_kept_in

MAX_BYTES, MAX_CPU_S = 1 << 30, 120  # for a process, over all its cases
QUICK_S = 3
MiB = 1 << 20

Case = tuple[str, Callable[[], object], str]  # its label, how to send it, and a word of the refusal


def rows(rounds: int) -> Iterator[Row]:
    seconds = defaultdict(list)
    for cases in (_gateway, _tier, _files) * rounds:
        with TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            for label, send, word in cases(Path(folder), stack):
                began, said = time.perf_counter(), str(send())
                seconds[label].append(time.perf_counter() - began)
                if word not in said or "Traceback" in said:
                    raise WrongAnswer(f"{label}: no {word!r} in {said[-500:]!r}")
    for label, times in seconds.items():
        yield Row(f"s to refuse {label}", times, must=QUICK_S)


def _cap(pid: int = 0) -> None:
    resource.prlimit(pid, resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    resource.prlimit(pid, resource.RLIMIT_CPU, (MAX_CPU_S, MAX_CPU_S))


def _gateway(folder: Path, stack: contextlib.ExitStack) -> Iterator[Case]:
    serving = gateway_process(folder / "stderr", "--tokenizer", write_tokenizer(folder))
    with key_kept_in(folder):
        gateway, process = stack.enter_context(serving)
    publisher = stack.enter_context(ScriptedPublisher())
    gateway.post("/kv/v1/pods", json={"name": "a", "model": "m", "events": publisher.events})
    publisher.wait_for_subscriber()
    wait_until(lambda: gateway.get("/ready").is_success)
    _cap(process.pid)
    yield from _requests(gateway)
    yield from _batches(gateway, publisher, folder / "stderr")
    if gateway.hits([*tokens(1), 7]) != {"a": 16}:
        raise WrongAnswer("the gateway has not kept its one block")


def _requests(gateway: Client) -> Iterator[Case]:
    def score(body: Any) -> Callable[[], str]:
        content = json.dumps(body).encode() if isinstance(body, dict) else body
        return lambda: gateway.post("/kv/v1/score", content=content).text

    def endless(head: bytes) -> str:
        with socket.create_connection(("127.0.0.1", gateway.base_url.port), 30) as client:
            with contextlib.suppress(ConnectionError):
                client.sendall(head.ljust(64 * MiB, b"x"))
            return client.recv(1000).decode()

    yield "a header of 64 MiB", partial(endless, b"GET / HTTP/1.1\r\nx: "), "head is over"
    yield "a path of 64 MiB", partial(endless, b"GET /"), "400"
    yield "a body of 65 MiB", score(bytes(65 * MiB)), "max_body_bytes"
    yield "the same, in chunks", score(iter([bytes(MiB)] * 65)), "max_body_bytes"
    yield "400,000 levels of nesting", score(b'{"a":' + b"[" * 400_000), "nested too deeply"
    yield "20 million arrays", score(b'{"a":[' + b"[]," * 20_000_000 + b"1]}"), "500000 strings"
    yield "30 million token ids", score(b'{"tokens":[' + b"1," * 30_000_000 + b"1]}"), " over "
    yield "15 million floats", score(b'{"prompt":[' + b"0.1," * 15_000_000 + b"1]}"), " over "
    yield "to render 257 prompts", score({"prompt": ["Hi"] * 257}), "256 prompts"
    yield "to render 60 MB of text", score({"prompt": "word " * 12_000_000}), "2097152 tokens"
    many = [{"role": "user", "content": "Hi"}] * 20_001
    yield "to render 20,001 messages", score({"messages": many}), "20000 messages"


def _batches(gateway: Client, publisher: ScriptedPublisher, log: Path) -> Iterator[Case]:
    def counted(counter: str, payload: bytes) -> str:
        before = gateway.pod("a")[counter]
        after = gateway.caught_up("a", publisher.publish(payload))[counter]
        return f"{after - before} more"

    def takes_a_block() -> bool:
        seq = publisher.publish(batch(stored([1], tokens(1))))
        time.sleep(0.05)
        return bool(gateway.pod("a")["last_seq"] == seq)

    def logged(payload: bytes) -> str:
        """ZMQ refuses it by cutting the connection, so the time is until events flow again."""
        publisher.publish(payload)
        wait_until(takes_a_block)
        return log.read_text()

    wait_until(takes_a_block)
    payload = batch({"type": "Other", "x": bytes(4 * MAX_PAYLOAD_BYTES)})
    yield "a batch of 128 MiB", partial(logged, payload), "too large"
    for label, payload in {
        "an array that claims 4 billion items": b"\x92\x01\xdd\xff\xff\xff\xff",
        "10 million events": msgpack.packb([1.0, [["x"]] * 10 * MAX_EVENTS]),
    }.items():
        yield label, partial(counted, "malformed_batches", payload), "1 more"
    wait_until(takes_a_block)  # again, since a malformed batch may have been its removal
    for label, event in {
        "a 65th group": stored([2], tokens(1), **group(64)),
        "a block of 65,537 tokens": stored([2], [1] * 65_537, block_size=65_537),
        "a lookahead of 257": stored([2], tokens(1), lookahead_token_ids=[[1] * 257]),
        "30 million hashes": stored([2] * 30_000_000),
    }.items():
        yield label, partial(counted, "ignored_events", batch(event)), "1 more"


def _tier(folder: Path, stack: contextlib.ExitStack) -> Iterator[Case]:
    tier = stack.enter_context(running_tier(folder))
    _cap(tier.process.pid)
    client = stack.enter_context(stack.enter_context(zmq.Context()).socket(zmq.DEALER))
    client.linger, client.rcvtimeo = 0, 60_000
    client.connect(tier.address)

    def ask(frame: bytes) -> bytes:
        client.send(frame)
        return client.recv()

    yield "a tier's message of 65 MiB", partial(ask, bytes(65 * MiB)), "the limit is"
    for label, request in {
        "a lookup of 20 million chunks": protocol.Lookup([b"h"] * 20_000_000),
        "a store of 12 million contents": protocol.PrepareStore(
            None, [], [protocol.Content(b"")] * 12_000_000
        ),
    }.items():
        yield label, partial(ask, protocol.encode(request)), str(protocol.MAX_CHUNKS)
    tier.status()


def _files(folder: Path, stack: contextlib.ExitStack) -> Iterator[Case]:
    def run(content: bytes, *command: str) -> str:
        (folder / "file").write_bytes(content)
        arguments = [*KVFOLD, *command, folder / "file"]
        ended = subprocess.run(arguments, capture_output=True, text=True, preexec_fn=_cap)
        return ended.stderr if ended.returncode == 2 else f"status {ended.returncode}"

    endless = zstd.compress(b"x" * 64 * MiB) * 1024
    yield "a log's line of 64 GiB", partial(run, endless, "replay"), "it is over"
    yield "a log's line of nested arrays", partial(run, b"[" * 64 * MiB, "replay"), "line 1"
    levels = [f"- &a{n + 1} [{f'*a{n},' * 9}]" for n in range(12)]
    swelling = "\n".join(["pods:", "- &a0 x", *levels, "? *a12", ": 1"]).encode()
    yield "YAML that unfolds to 9^12 items", partial(run, swelling, "doctor", "--config"), "kvfold:"
