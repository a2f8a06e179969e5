"""Whether costs hold in a large index, and whether a growing one keeps scores waiting."""

import json
import multiprocessing
import os
import socket
import statistics
import struct
import time
from collections.abc import Iterator
from functools import partial
from multiprocessing.connection import Connection
from tempfile import TemporaryDirectory

from kvfold.indexer.storage.snapshot_store import UNFINISHED

from .churn import PODS, PROMPT_BLOCKS, Churn, Stored
from .index import Indexed
from .measure import Row, WrongAnswer, interleaved
from .service import TIMEOUT_S, Kvfold, publishing

MANY_PODS = 1000
MANY_PODS_PROMPTS = 40  # which makes 20.5 million blocks
LONG_BLOCKS = 8192  # 128K tokens
LONG_PROMPTS = 64

BLOCKS_A_SECOND = 1_000_000
GROWING_PROMPTS = 256  # on each pod, which makes 8.4 million blocks
SNAPSHOT_AFTER_S = 6
SCORE_INTERVAL_S = 0.005
SO_TIMESTAMPNS = 35  # of socket(7)


def rows(rounds: int) -> Iterator[Row]:
    yield from _costs(rounds)
    overall, saving, longest, rates, lags = zip(*(_waits() for _ in range(rounds)), strict=True)
    yield Row("Ingesting 1M blocks a second: p99 of a score, ms", overall, must=5)
    yield Row("The same, only while a snapshot is being written", saving, must=5)
    yield Row("The same, the slowest score", longest)
    # The waits mean nothing unless the process had all that to do, and kept up with it.
    yield Row("The same, million blocks sent a second", rates, must=0.98, more_is_better=True)
    yield Row("The same, seconds that ingest is behind at the end", lags, must=1)


def _costs(rounds: int) -> Iterator[Row]:
    small, large = Indexed(Churn()), Indexed(Churn(MANY_PODS), MANY_PODS_PROMPTS)
    long_cases = []
    for number in range(LONG_PROMPTS):
        prompt, pod = large.churn.new_prompt(LONG_BLOCKS), number * MANY_PODS // LONG_PROMPTS
        large.apply([(pod, payload) for payload in prompt.stores()])
        long_cases.append((prompt, [pod]))
    runs = {
        "ingest": large.ingest,
        "ingest of few": small.ingest,
        "own": large.own_lookups,
        "own of few": small.own_lookups,
        "long": partial(large.look_up, long_cases),
        "shared": large.shared_lookups,
        "shared of few": small.shared_lookups,
    }
    got, many = interleaved(rounds, runs), "1,000 pods against 64"
    long = [us * PROMPT_BLOCKS / LONG_BLOCKS for us in got["long"]]
    yield Row(f"{many}: ns a block ingested", got["ingest"], got["ingest of few"], must=2)
    yield Row(f"{many}: lookup, us, one pod has it", got["own"], got["own of few"], must=2)
    yield Row(f"{many}: a 128K prompt, us for each 8,192 tokens", long, got["own of few"], must=2)
    # Its answer has 1,000 hits against 64, so it is not the same work.
    yield Row(f"{many}: lookup, us, every pod has it", got["shared"], got["shared of few"])


def _waits() -> tuple[float, ...]:
    """One round in a fresh process: a figure for each of the last rows."""
    service, churn = Kvfold(), Churn()
    asked, (pipe, other_end) = churn.new_prompt(), multiprocessing.Pipe()
    fork = multiprocessing.get_context("fork")
    pods = fork.Process(target=_publish, args=[churn, asked, other_end])
    pods.start()
    other_end.close()
    try:
        with (
            TemporaryDirectory() as state,
            service.following(pipe.recv(), state_dir=state, snapshot_interval_s=SNAPSHOT_AFTER_S),
        ):
            pipe.recv()
            service.catch_up()
            pipe.send("go")
            waits, saving = [], []
            for wait in _scores(service, asked):
                waits.append(wait)
                if any(file.name.endswith(UNFINISHED) for file in os.scandir(state)):
                    saving.append(wait)
                if pipe.poll():
                    break
            rate, lag = pipe.recv(), _lag(service)
    finally:
        pods.kill()
        pods.join()
    return _p99(waits), _p99(saving), max(waits), rate / 1e6, lag


def _scores(service: Kvfold, asked: Stored) -> Iterator[float]:
    """Milliseconds until each reply reaches our socket, since this process may wait for a core."""
    body, first_reply = service.question(asked), b""
    head = f"POST {service.path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", service.port), TIMEOUT_S) as client:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        client.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
        time.sleep(0.1)  # the kernel starts stamping a little later
        while True:
            began, due, reply = time.time(), time.monotonic() + SCORE_INTERVAL_S, b""
            client.sendall(head.encode() + body)
            while not reply.endswith(b"}"):
                data, [(_, _, stamp)], _, _ = client.recvmsg(1 << 16, socket.CMSG_SPACE(16))
                reply += data
            seconds, nanoseconds = struct.unpack("qq", stamp)
            took, reply = seconds + nanoseconds / 1e9 - began, reply.partition(b"\r\n\r\n")[2]
            if reply != first_reply:
                service.check(first_reply := reply, [0])
            while took > 0:  # a stall also counts for the scores that were due during it
                yield took * 1e3
                took -= SCORE_INTERVAL_S
            time.sleep(max(0, due - time.monotonic()))


def _publish(churn: Churn, asked: Stored, pipe: Connection) -> None:
    """In a process of its own, so that the scores do not wait for its GIL."""
    prefills = [churn.new_prompt().prefill() for _ in range(PODS * GROWING_PROMPTS)]
    with publishing() as publishers:
        pipe.send(publishers.endpoints)
        publishers.await_subscribers()
        publishers.send([(0, asked.prefill())])
        pipe.send("ready")
        pipe.recv()
        began = time.monotonic()
        for number, payload in enumerate(prefills):
            if (early := began + number * PROMPT_BLOCKS / BLOCKS_A_SECOND - time.monotonic()) > 0:
                time.sleep(early)
            publishers.send([(number % PODS, payload)])
        pipe.send(len(prefills) * PROMPT_BLOCKS / (time.monotonic() - began))
        pipe.recv()


def _lag(service: Kvfold) -> float:
    """Seconds until it holds all that was sent."""
    sent, began = (PODS * GROWING_PROMPTS + 1) * PROMPT_BLOCKS, time.monotonic()
    service.reconnect()
    while (lag := time.monotonic() - began) < TIMEOUT_S:
        pods = json.loads(service.call("/kv/v1/pods"))["pods"]
        if sum(pod["blocks"].get("GPU", 0) for pod in pods) == sent:
            return lag
        time.sleep(0.05)
    raise WrongAnswer(f"it never came to hold the {sent} blocks that were sent")


def _p99(values: list[float]) -> float:
    if len(values) < 2:
        raise WrongAnswer("no scores were answered while a snapshot was being written")
    return statistics.quantiles(values, n=100, method="inclusive")[-1]
