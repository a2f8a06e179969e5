"""kvfold's policy against the comparison policies, on four traces, with a tier and without.

Prints Markdown. A missed target gives exit status 1. docs/routing.md describes the traces.
"""

import argparse
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple
from unittest.mock import patch

from kvfold.replay.simulator.figures import Result
from kvfold.replay.simulator.files import read_files
from kvfold.replay.simulator.formats import Options
from kvfold.replay.simulator.simulation import Setup, simulate
from kvfold.replay.simulator.trace import Request
from kvfold.router.scheduling import constants

TRACES = "conversation", "coding_agent", "hot_prefix", "hot_prefix_2"
TIERED = Setup(tier_tokens=1_843_200, pods_per_tier=2)  # twice the two pods' own caches
PEERS = "llm-d", "smg", "lmetric", "min-ttft"
FIGURES = "ttft_mean", "ttft_p50", "ttft_p99", "ttft_max", "tpot_mean", "hit_ratio"
OF_PRODUCTS = "ttft_mean / llm-d or smg"
MIN_HITS = 0.95


class Suite(NamedTuple):
    setups: dict[str, tuple[Setup, Sequence[float]]]  # each with a speed for each trace
    max_means: dict[str, float]  # of the ratios
    max_cell: float  # any one cell's ratio for the mean time to first token


SUITES = {
    "plain": Suite(  # at about 75% of what the best comparison policy can carry
        {
            "tight": (Setup(), (2.6, 0.74, 2.5, 3.1)),
            "roomy": (Setup(cache_tokens=1_843_200), (3.1, 1.6, 2.6, 3.5)),
        },
        {"ttft_mean": 0.95, "ttft_p99": 1.1},
        1.1,
    ),
    "tier": Suite(
        {"usual": (TIERED, (2.6, 0.74, 2.5, 3.1)), "busy": (TIERED, (3.23, 1.45, 3.3, 4.19))},
        {OF_PRODUCTS: 0.75, "ttft_mean": 0.9, "ttft_p99": 1.0, "ttft_max": 1.25},
        1.05,
    ),
}
NEVER = 10**9
ABLATIONS = {
    "holding": {"STEP_WORK": NEVER},
    "shortest first": {"AGEING": NEVER},
    "bound on long prompts' wait": {"LONG_WORK": NEVER},
    "recompute": {"RECOMPUTE_WEIGHT": 0},
    "sharing": {"STALL_WEIGHT": 0, "DECODE_WEIGHT": 0},
    "second count of the backlog": {"SHORT_BACKLOG": NEVER},
    "wait on a full pod": {"FULL_WEIGHT": 0},
    "copies for busy prefixes": {"HOT_REQUESTS": NEVER},
    "copies for new conversations": {"BRANCHES_PER_COPY": NEVER},
    "turnover": {"SHORT_PROMPT": 0},
}
Ratios = dict[str, float]


def ratios(ours: Result, peers: Sequence[Result]) -> Ratios:
    """Each figure over the best that any peer has for it."""
    best = {
        name: (max if name == "hit_ratio" else min)(getattr(peer, name) for peer in peers)
        for name in FIGURES
    }
    products = min(peer.ttft_mean for peer in peers if peer.policy in ("llm-d", "smg"))
    of_best = {name: getattr(ours, name) / figure for name, figure in best.items()}
    return of_best | {OF_PRODUCTS: ours.ttft_mean / products}


def row(label: str, cells: Iterable[object]) -> None:
    print("|", " | ".join(map(str, [label, *cells])), "|", flush=True)


def summarize(label: str, table: Sequence[Ratios]) -> Ratios:
    means = {name: geometric_mean(each[name] for each in table) for name in table[0]}
    row(label, (f"{mean:.2f}" for mean in means.values()))
    return means


def run(suite: Suite, traces: Sequence[Sequence[Request]], args: argparse.Namespace) -> list[str]:
    """Print the suite's tables, and return the targets that it misses."""
    cells, table = [], {}
    row("Cell", ["Policy", *FIGURES, "CPU s"])
    for label, (base, speeds) in suite.setups.items():
        for name, trace, speed in zip(TRACES, traces, speeds, strict=True):
            setup, results = replace(base, seed=args.seed, speed=speed * args.load), []
            for policy in "kvfold", *PEERS:
                started = time.process_time()
                results.append(simulate(trace, policy, setup))
                figures = (f"{getattr(results[-1], figure):.3f}" for figure in FIGURES)
                row(f"{name}, {label}", [policy, *figures, round(time.process_time() - started)])
            cells.append((trace, setup, results[1:]))
            table[f"{name}, {label}"] = ratios(results[0], results[1:])

    print()
    row("kvfold / best", [*FIGURES, OF_PRODUCTS])
    for label, each in table.items():
        summarize(label, [each])
    means = summarize("geometric mean", list(table.values()))
    for term, values in ABLATIONS.items() if args.ablate else ():
        for name, value in values.items():
            patch.object(constants, name, value).start()
        summarize(f"no {term}", [ratios(simulate(t, "kvfold", s), peers) for t, s, peers in cells])
        patch.stopall()
    print()
    return [
        *(name for name, most in suite.max_means.items() if means[name] > most),
        *(label for label, each in table.items() if each["ttft_mean"] > suite.max_cell),
        *(["hit_ratio"] if means["hit_ratio"] < MIN_HITS else []),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, help="the folder that has NAME_trace.jsonl.gz")
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--load", type=float, default=1.0, help="multiplies every speed")
    parser.add_argument("--ablate", action="store_true", help="also run without each term")
    args = parser.parse_args()
    paths = [args.traces / f"{name}_trace.jsonl.gz" for name in TRACES]
    if missing := [str(path) for path in paths if not path.is_file()]:
        parser.error(f"not found: {', '.join(missing)}")

    traces = [read_files([path], Options(seed=args.seed)).requests for path in paths]
    missed = [f"{name}: {each}" for name in args.suites for each in run(SUITES[name], traces, args)]
    for each in missed:
        print("Missed:", each)
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
