"""What the parts of `make bench` share: their rows, their rounds, and the processes measured."""

import contextlib
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import TypeVar
from unittest.mock import patch

T = TypeVar("T")

PEERS = Path(__file__).parent.parent / ".peers"  # an environment for each, made by the Makefile
START_TIMEOUT_S = 90


class WrongAnswer(Exception):
    """The figures of a run with one mean nothing."""


@dataclass(frozen=True)
class Row:
    """One measure, a value a round. With `theirs`, `must` and `aim` are of the rounds' ratios."""

    label: str
    ours: Sequence[float]
    theirs: Sequence[float] = ()
    must: float | None = None
    aim: float | None = None
    more_is_better: bool = False

    @property
    def judged(self) -> Sequence[float]:
        if not self.theirs:
            return self.ours
        return [ours / theirs for ours, theirs in zip(self.ours, self.theirs, strict=True)]

    def reaches(self, bar: float | None) -> bool:
        median = statistics.median(self.judged)
        return bar is None or (median >= bar if self.more_is_better else median <= bar)

    def __str__(self) -> str:
        text = f"{self.label:68} {_spread(self.ours):>24}"
        if self.theirs:
            text += f" against {_spread(self.theirs):>24}  ratio {_spread(self.judged)}"
        for name, bar in {"must": self.must, "aim": self.aim}.items():
            if bar is not None:
                text += f"  {name} {bar:g}: {'met' if self.reaches(bar) else 'MISSED'}"
        return text


def _spread(values: Sequence[float]) -> str:
    middle, least, most = (float(f"{f(values):.3g}") for f in (statistics.median, min, max))
    return f"{middle:g} ({least:g} to {most:g})"


def interleaved(rounds: int, runs: Mapping[str, Callable[[], T]]) -> dict[str, list[T]]:
    """Each run once a round, and a different one first each time."""
    names, results = list(runs), {name: list[T]() for name in runs}
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            results[name].append(runs[name]())
    return results


def interval_of_median(values: list[float]) -> tuple[float, float] | None:
    """It holds the true median with a chance of 95% or more. That takes six values."""
    count, ordered = len(values), sorted(values)
    for skipped in reversed(range(count // 2)):
        if sum(math.comb(count, below) for below in range(skipped + 1)) <= 0.025 * 2**count:
            return ordered[skipped], ordered[-1 - skipped]
    return None


def run_and_judge(run: Callable[[Path], list[Row]]) -> None:
    """Run it in a temporary folder and print its rows. Exit with 1 if it fails or misses a must."""
    with TemporaryDirectory() as folder:
        try:
            rows = run(Path(folder))
        except WrongAnswer as error:
            sys.exit(str(error))
    print(*rows, sep="\n")
    if interval := interval_of_median(list(rows[0].judged)):
        print("The first row's ratio is {:.3f} to {:.3f}, with 95% confidence".format(*interval))
    sys.exit(0 if all(row.reaches(row.must) for row in rows) else 1)


def cpu_seconds(pid: int) -> float:
    """Of all its threads, in the kernel too. The clock is the one of clock_getcpuclockid(3)."""
    return time.clock_gettime(~pid << 3 | 2)


def resident_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def key_kept_in(folder: Path | str) -> contextlib.AbstractContextManager[object]:
    """A gateway started in this block keeps its admin key there, and not in the user's home."""
    return patch.dict(os.environ, XDG_STATE_HOME=str(folder))


@contextlib.contextmanager
def running(command: Sequence[str | Path], is_up: Callable[[], bool]) -> Iterator[int]:
    """The id of a process, once `is_up` says so. That may raise OSError until then."""
    with TemporaryFile() as log, TemporaryDirectory() as state:
        with key_kept_in(state):
            process = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + START_TIMEOUT_S
            while process.poll() is None and time.monotonic() < deadline:
                with contextlib.suppress(OSError):
                    if is_up():
                        break
                time.sleep(0.1)
            else:
                log.seek(0)
                raise RuntimeError(f"{command[0]} did not come up:\n{log.read()[-4000:].decode()}")
            yield process.pid
        finally:
            process.kill()
            process.wait()
