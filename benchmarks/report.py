"""`kvfold report`: its time and memory on a million requests, and its curve beside a peer's.

The long log is generated once and takes some minutes to read, so it has one round.
"""

import json
import os
import random
import subprocess
import time
from array import array
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from kvfold.decoder import records
from kvfold.decoder.log import read_log
from kvfold.decoder.log_file import LogFile
from tests.samples import DATA
from tests.servers import KVFOLD
from tests.wire import BLOCK, batch, removed, stored

from .measure import PEERS, Row, WrongAnswer

REQUESTS = 1_000_000
PODS, POD_BLOCKS = 8, 30_000
OPEN_CHATS, TURNS = 1000, 4
SYSTEM_PROMPTS, SYSTEM_BLOCKS, QUESTION_BLOCKS, REPLY_BLOCKS = 20, 32, 16, 4
PEERS_LRU = """
import json, sys
from kvcache_sim import plan, policies, trace
plan = plan.build_execution_plan(trace.parse_trace_file(sys.argv[1]), warmup_fraction=0.5)
blocks = (size // plan.block_size for size in json.loads(sys.argv[2]))
found = (policies.simulate_trie_policy(plan, each, optimal=False) for each in blocks)
print(json.dumps([r.hitTokens if r.measurementMode == "fixed_window" else None for r in found]))
"""


@dataclass
class _Chat:
    tokens: "array[int]"
    last_hash: int
    turns: int = 0


@dataclass
class _Pod:
    """It keeps the system prompts, and evicts other blocks in the order that it stored them."""

    name: str
    seq: int = 0
    cached: deque[range] = field(default_factory=deque)
    blocks: int = 0


class _Traffic:
    def __init__(self) -> None:
        self.hit_tokens, self._now, self._hashes = 0, 2e9, 0
        self._random, self._pods = random.Random(0), [_Pod(str(n)) for n in range(PODS)]
        self._text = array("I", (self._random.randrange(100_000) for _ in range(1 << 20)))

    def log(self, requests: int) -> Iterator[records.Record]:
        yield records.StartRecord("0" * 16, self._now)
        yield from (records.PodRecord(pod.name, "m", dp_rank=0) for pod in self._pods)
        systems = [_Chat(array("I"), 0) for _ in range(SYSTEM_PROMPTS * PODS)]
        for number, system in enumerate(systems):
            text = self._words(SYSTEM_BLOCKS)
            yield self._store(self._pods[number % PODS], system, text, stays=True)
        chats: dict[int, _Chat] = {}
        for number in range(requests):
            pod = self._pods[(slot := number % OPEN_CHATS) % PODS]
            if slot not in chats or chats[slot].turns == TURNS:
                system = systems[self._random.randrange(SYSTEM_PROMPTS) * PODS + slot % PODS]
                chats[slot] = _Chat(system.tokens[:], system.last_hash)
            yield from self._turn(pod, chats[slot], str(number))

    def _turn(self, pod: _Pod, chat: _Chat, name: str) -> Iterator[records.Record]:
        hit, question = len(chat.tokens), self._words(QUESTION_BLOCKS)
        question[0], question[1] = divmod(int(name), 100_000)  # so that none is asked twice
        self._now, chat.turns = self._now + 0.02, chat.turns + 1
        self.hit_tokens += hit
        prompt, routed = chat.tokens + question, records.Routed(pod.name, 0, hit)
        yield records.QueryRecord("m", prompt, name, routed=routed, t=self._now)
        yield self._store(pod, chat, question)
        yield from (self._store(pod, chat, self._words(1)) for _ in range(REPLY_BLOCKS))
        observed = {pod.name: records.Observed(hit)}
        yield records.ResultRecord(name, observed, len(prompt), t=self._now)

    def _words(self, blocks: int) -> "array[int]":
        start = self._random.randrange(len(self._text) - blocks * BLOCK)
        return self._text[start : start + blocks * BLOCK]

    def _store(
        self, pod: _Pod, chat: _Chat, tokens: "array[int]", *, stays: bool = False
    ) -> records.Record:
        hashes = range(self._hashes + 1, self._hashes + 1 + len(tokens) // BLOCK)
        events = [stored(hashes, tokens, chat.last_hash or None)]
        self._hashes = chat.last_hash = hashes[-1]
        chat.tokens += tokens
        if not stays:
            pod.cached.append(hashes)
            pod.blocks += len(hashes)
        while pod.blocks > POD_BLOCKS:
            pod.blocks -= len(oldest := pod.cached.popleft())
            events += (removed([each]) for each in reversed(oldest))
        pod.seq += 1
        return records.BatchRecord(pod.name, pod.seq - 1, batch(*events), self._now, 0)


def _report(*arguments: object) -> tuple[dict, float, int]:
    """Return its findings, its seconds and its peak memory."""
    began, command = time.perf_counter(), [*KVFOLD, "report", "--json", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise WrongAnswer("kvfold report has failed")
    return json.loads(printed), time.perf_counter() - began, usage.ru_maxrss * 1024


def largest_difference(log: Path, folder: Path) -> float:
    """In points of hit ratio. The peer measures the later half, so the earlier is taken away."""
    whole, *_ = _report(log, "--trace", trace := folder / "trace.jsonl")
    early = folder / "early.jsonl"
    _write_first(log, whole["requests"] // 2, early)
    half, *_ = _report(early)
    hits = [
        {p["cache_tokens"]: p["without_replies"] * r["prompt_tokens"] for p in r["curve"]}
        for r in (whole, half)
    ]
    sizes = [size for size in hits[0] if size in hits[1] and size >= 1024]
    command = [PEERS / "kvcache-simulator/bin/python", "-c", PEERS_LRU, trace, json.dumps(sizes)]
    theirs = zip(sizes, json.loads(subprocess.check_output(command)), strict=True)
    apart = [abs(hits[0][size] - hits[1][size] - hit) for size, hit in theirs if hit is not None]
    return 100 * max(apart) / (whole["prompt_tokens"] - half["prompt_tokens"])


def _write_first(log: Path, requests: int, to: Path) -> None:
    kept, file = [], LogFile(to, keep=0)
    for _, record in read_log(log):
        requests -= isinstance(record, records.QueryRecord)
        if requests >= 0 or not isinstance(record, records.QueryRecord):
            kept.append(record)
    file.append(kept)
    file.close()


def rows(rounds: int) -> Iterator[Row]:
    with TemporaryDirectory() as folder:
        captures = sorted(DATA.glob("captures/*.gz"))
        apart = max(largest_difference(log, Path(folder)) for log in captures)
        yield Row("report: points from kvcache-simulator's LRU, at most", [apart], must=1)
        traffic, file = _Traffic(), LogFile(Path(folder, "log.jsonl.zst"))
        file.append(traffic.log(REQUESTS))
        file.close()
        found, seconds, peak = _report(file.path, "-o", Path(folder, "report.html"))
    if (found["requests"], found["hit"], found["evicted"]) != (REQUESTS, traffic.hit_tokens, 0):
        raise WrongAnswer(f"it counted {found['hit']} hit and {found['evicted']} evicted tokens")
    about = f"{REQUESTS:,} requests of {found['prompt_tokens'] // REQUESTS:,} tokens"
    yield Row(f"report: minutes for {about}", [seconds / 60], must=10)
    yield Row("report: its peak memory, GB", [peak / 1e9], must=2)
