"""kvfold's policy against the best comparison policy, simulated on four traces and two cache sizes.

Prints Markdown. A missed target gives exit status 1. docs/routing.md describes the traces.
"""

import argparse
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean
from unittest.mock import patch

from kvfold.replay.simulator.figures import Result
from kvfold.replay.simulator.files import read_files
from kvfold.replay.simulator.formats import Options
from kvfold.replay.simulator.simulation import Setup, simulate
from kvfold.router.scheduling import constants

CACHES = {"tight": 460_800, "roomy": 1_843_200}
SPEEDS = {  # for each cache: about 75% of what the best comparison policy can carry
    "conversation": (2.6, 3.1),
    "coding_agent": (0.74, 1.6),
    "hot_prefix": (2.5, 2.6),
    "hot_prefix_2": (3.1, 3.5),
}
PEERS = "llm-d", "smg", "lmetric", "min-ttft"
FIGURES = "ttft_mean", "ttft_p50", "ttft_p99", "ttft_max", "tpot_mean", "hit_ratio"
MAX_MEAN, MAX_P99, MIN_HITS = 1.0, 1.1, 0.95
NEVER = 10**9
ABLATIONS = {
    "holding": {"STEP_WORK": NEVER},
    "shortest first": {"AGEING": NEVER},
    "recompute": {"RECOMPUTE_WEIGHT": 0},
    "sharing": {"STALL_WEIGHT": 0, "DECODE_WEIGHT": 0},
    "memory": {"MEMORY_WEIGHT": 0},
    "copies for busy prefixes": {"HOT_REQUESTS": NEVER},
    "copies for new conversations": {"BRANCHES_PER_COPY": NEVER},
}


def ratios(ours: Result, peers: Sequence[Result]) -> list[float]:
    """Each figure over the best that any peer has for it."""
    return [
        getattr(ours, name) / (max if name == "hit_ratio" else min)(getattr(p, name) for p in peers)
        for name in FIGURES
    ]


def row(label: str, cells: Iterable[object]) -> None:
    print("|", " | ".join(map(str, [label, *cells])), "|", flush=True)


def summarize(label: str, table: Sequence[Sequence[float]]) -> list[float]:
    means = [geometric_mean(column) for column in zip(*table, strict=True)]
    row(label, (f"{mean:.2f}" for mean in means))
    return means


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, help="the folder that has NAME_trace.jsonl.gz")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--load", type=float, default=1.0, help="multiplies every speed")
    parser.add_argument("--ablate", action="store_true", help="also run without each term")
    args = parser.parse_args()
    paths = {name: args.traces / f"{name}_trace.jsonl.gz" for name in SPEEDS}
    if missing := [str(path) for path in paths.values() if not path.is_file()]:
        parser.error(f"not found: {', '.join(missing)}")

    cells, table, base = [], {}, Setup(seed=args.seed)
    row("Cell", ["Policy", *FIGURES, "CPU s"])
    for name, speeds in SPEEDS.items():
        trace = read_files([paths[name]], Options(seed=args.seed)).requests
        for (size, tokens), speed in zip(CACHES.items(), speeds, strict=True):
            setup, results = replace(base, cache_tokens=tokens, speed=speed * args.load), []
            for policy in "kvfold", *PEERS:
                started = time.process_time()
                results.append(simulate(trace, policy, setup))
                figures = (f"{getattr(results[-1], figure):.3f}" for figure in FIGURES)
                row(f"{name}, {size}", [policy, *figures, round(time.process_time() - started)])
            cells.append((trace, setup, results[1:]))
            table[f"{name}, {size}"] = ratios(results[0], results[1:])

    print()
    row("kvfold / best", FIGURES)
    for label, figures in table.items():
        summarize(label, [figures])
    mean, _, p99, _, _, hits = summarize("geometric mean", list(table.values()))
    for term, values in ABLATIONS.items() if args.ablate else ():
        for name, value in values.items():
            patch.object(constants, name, value).start()
        summarize(f"no {term}", [ratios(simulate(t, "kvfold", s), peers) for t, s, peers in cells])
        patch.stopall()
    return int(mean > MAX_MEAN or p99 > MAX_P99 or hits < MIN_HITS)


if __name__ == "__main__":
    sys.exit(main())
