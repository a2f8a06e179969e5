"""Whether costs hold in a large index, and whether a growing one keeps scores waiting."""

import json
import multiprocessing
import statistics
import time
from collections.abc import Iterator
from functools import partial
from multiprocessing.connection import Connection
from operator import itemgetter
from pathlib import Path
from tempfile import TemporaryDirectory

from kvfold.indexer.keeper import UNFINISHED

from .churn import EVENT_BLOCKS, PODS, PROMPT_BLOCKS, Churn, Stored
from .index import Indexed
from .measure import Row, WrongAnswer, interleaved
from .service import Kvfold, publishing

MANY_PODS = 1000
MANY_PODS_PROMPTS = 40  # which makes 20.5 million blocks
LONG_BLOCKS = 8192  # 128K tokens
LONG_PROMPTS = 64

BLOCKS_A_SECOND = 1_000_000
GROWING_PROMPTS = 256  # on each pod, which makes 8.4 million blocks
SNAPSHOT_AFTER_S = 6
SCORE_INTERVAL_S = 0.005
SENT_TOGETHER = 16  # batches; about a millisecond's


def rows(rounds: int) -> Iterator[Row]:
    yield from _costs(rounds)
    overall, saving, longest = zip(*(_waits() for _ in range(rounds)), strict=True)
    yield Row("Ingesting 1M blocks a second: p99 of a score, ms", overall, must=5)
    yield Row("The same, only while a snapshot is being written", saving, must=5)
    yield Row("The same, the slowest score", longest)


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


def _waits() -> tuple[float, float, float]:
    """Milliseconds that scores take in a fresh process: p99, p99 during a snapshot, the most."""
    service, churn = Kvfold(), Churn()
    asked = churn.new_prompt()
    question = service.question(asked)
    pipe, other_end = multiprocessing.Pipe()
    pods = multiprocessing.get_context("fork").Process(
        target=_publish, args=[churn, asked, other_end]
    )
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
            waits, saving, due = [], [], time.monotonic()
            while not pipe.poll():
                if (early := due - time.monotonic()) > 0:
                    time.sleep(early)
                # A stall counts against every score that should have been sent during it.
                began = time.monotonic() if early > 0 else due
                reply = service.call(service.path, question)
                waits.append((time.monotonic() - began) * 1e3)
                saving += waits[-1:] if any(Path(state).glob(f"*{UNFINISHED}")) else []
                service.check(reply, [0])
                due += SCORE_INTERVAL_S
            _check_load(service, pipe.recv(), len(saving))
    finally:
        pods.kill()
        pods.join()
    return _p99(waits), _p99(saving), max(waits)


def _publish(churn: Churn, asked: Stored, pipe: Connection) -> None:
    """In a process of its own, so that the scores do not wait for its GIL."""
    # A prompt's batches go together, as an engine prefills it in one step.
    batches = [b for each in churn.fill(GROWING_PROMPTS) for b in sorted(each, key=itemgetter(0))]
    with publishing() as publishers:
        pipe.send(publishers.endpoints)
        publishers.await_subscribers()
        publishers.send([(0, payload) for payload in asked.stores()])
        pipe.send("ready")
        pipe.recv()
        began = time.monotonic()
        for first in range(0, len(batches), SENT_TOGETHER):
            time.sleep(max(0, began + first * EVENT_BLOCKS / BLOCKS_A_SECOND - time.monotonic()))
            publishers.send(batches[first : first + SENT_TOGETHER])
        pipe.send(len(batches) * EVENT_BLOCKS / (time.monotonic() - began))
        pipe.recv()


def _check_load(service: Kvfold, blocks_a_second: float, scores_while_saving: int) -> None:
    """The waits mean nothing unless the process had all that to do, and kept up with it."""
    time.sleep(0.5)
    held = sum(pod["blocks"]["GPU"] for pod in json.loads(service.call("/kv/v1/pods"))["pods"])
    sent = (PODS * GROWING_PROMPTS + 1) * PROMPT_BLOCKS
    if held != sent or blocks_a_second < 0.98 * BLOCKS_A_SECOND:
        raise WrongAnswer(f"it holds {held} blocks, sent at {blocks_a_second:.0f} a second")
    if scores_while_saving < 2:
        raise WrongAnswer("no snapshot was written meanwhile")


def _p99(values: list[float]) -> float:
    return statistics.quantiles(values, n=100, method="inclusive")[-1]
