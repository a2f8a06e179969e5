"""`kvfold replay` as a process, start-up included, on a log of the indexer's workload."""

import re
import subprocess
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from kvfold.decoder.log_file import LogFile
from kvfold.decoder.records import BatchRecord, Observed, PodRecord, QueryRecord, Record
from tests.servers import KVFOLD

from .churn import POD_PROMPTS, PODS, PROMPT_BLOCKS, PROMPT_TOKENS, Churn
from .measure import Row, WrongAnswer

TURNS = 96
BLOCKS = PODS * PROMPT_BLOCKS * (POD_PROMPTS + 2 * TURNS)  # stored and removed


def _records() -> Iterator[Record]:
    """With one block a removal, as vLLM sends, and a query for each turn."""
    churn, sent = Churn(), Counter[int]()
    yield from (PodRecord(str(pod), "m") for pod in range(PODS))
    for number, batches in enumerate([*churn.fill(), *[None] * TURNS]):
        for pod, payload in batches or churn.turn(per_removal=1):
            yield BatchRecord(str(pod), sent[pod], payload, time.time(), 0)
            sent[pod] += 1
        if not batches:
            observed = {"0": Observed(PROMPT_TOKENS)}
            yield QueryRecord("m", [*churn.held[0][-1].tokens, 0], number, observed=observed)


def _rate(log: Path) -> float:
    began = time.perf_counter()
    done = subprocess.run([*KVFOLD, "replay", log, "--check"], capture_output=True, text=True)
    took = time.perf_counter() - began
    counts = re.findall(r"(\d+) blocks stored, (\d+) removed", done.stdout)
    if done.returncode or sum(int(each) for pair in counts for each in pair) != BLOCKS:
        raise WrongAnswer(done.stderr or done.stdout)
    return BLOCKS / took / 1e6


def rows(rounds: int) -> Iterator[Row]:
    for name in ("log.jsonl", "log.jsonl.zst", "log.jsonl.gz"):
        with TemporaryDirectory() as folder:
            file = LogFile(Path(folder) / name)
            file.append(_records())
            file.close()
            rates = [_rate(file.path) for _ in range(rounds)]
        yield Row(f"replay: million blocks a second, {name}", rates, must=1, more_is_better=True)
