"""The fold across ranks beside LMCache's native one, both called from this process."""

import ctypes
import importlib.util
import os
import random
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType

from kvfold.cext import fold

from .measure import PEERS, Row, WrongAnswer, interleaved

CHUNKS = 512
WINDOWS = [0, 4, 1]  # full attention, a window, mamba
CASES = 64
PASSES = 200  # over the cases, in each round
TORCH_LIBRARIES = ["libc10.so", "libtorch.so", "libtorch_cpu.so", "libtorch_python.so"]


def _lmcache() -> ModuleType:
    """Only its native module. That is linked to torch but calls none of it, so stubs will do."""
    with TemporaryDirectory() as folder:
        for name in TORCH_LIBRARIES:
            stub, flags = Path(folder, name), ["-shared", f"-Wl,-soname,{name}", "-xc", os.devnull]
            subprocess.run(["cc", *flags, "-o", stub], check=True)
            ctypes.CDLL(str(stub))
    (path,) = PEERS.glob("lmcache/lib/*/site-packages/lmcache/lmcache_native.*.so")
    spec = importlib.util.spec_from_file_location("lmcache_native", path)
    assert spec
    assert spec.loader
    sys.setdlopenflags(os.RTLD_LAZY)  # it names a string routine that older libstdc++ lacks
    module = importlib.util.module_from_spec(spec)
    sys.setdlopenflags(os.RTLD_NOW)
    spec.loader.exec_module(module)
    return module


def _with_gaps(dice: random.Random) -> list[bool]:
    """Full attention has a prefix, and the other groups lack a tenth of their chunks."""
    held = dice.randint(CHUNKS // 2, CHUNKS)
    return [j < held for j in range(CHUNKS)] + [dice.random() < 0.9 for _ in range(2 * CHUNKS)]


class Folder:
    def __init__(self, module: ModuleType, cases: Sequence[Sequence[bool]]) -> None:
        self._fold = module.fold
        self._bitmaps = [module.Bitmap(len(case)) for case in cases]
        for bitmap, case in zip(self._bitmaps, cases, strict=True):
            for bit in filter(case.__getitem__, range(len(case))):
                bitmap.set(bit)

    def answers(self) -> list[list[bool]]:
        folded = (self._fold(bitmap, CHUNKS, 1, WINDOWS) for bitmap in self._bitmaps)
        return [[served.test(j) for j in range(CHUNKS)] for served in folded]

    def time(self) -> float:
        """CPU microseconds a fold."""
        call, bitmaps = self._fold, self._bitmaps * PASSES
        started = time.process_time()
        for bitmap in bitmaps:
            call(bitmap, CHUNKS, 1, WINDOWS)
        return (time.process_time() - started) / len(bitmaps) * 1e6


def rows(rounds: int) -> Iterator[Row]:
    dice, lmcache = random.Random(0), _lmcache()
    for name, case in {
        "all held": lambda: [True] * (len(WINDOWS) * CHUNKS),
        "with gaps": partial(_with_gaps, dice),
    }.items():
        cases = [case() for _ in range(CASES)]
        # Our bits go group by group, and LMCache's chunk by chunk.
        by_chunks = [[bit for j in range(CHUNKS) for bit in each[j::CHUNKS]] for each in cases]
        ours, theirs = Folder(fold, cases), Folder(lmcache, by_chunks)
        if ours.answers() != theirs.answers():
            raise WrongAnswer(f"the two folds differ, {name}")
        got = interleaved(rounds, {"ours": ours.time, "theirs": theirs.time})
        label = f"LMCache: us a fold of 512 chunks and 3 groups, {name}"
        yield Row(label, got["ours"], got["theirs"], must=0.5, aim=0.1)
