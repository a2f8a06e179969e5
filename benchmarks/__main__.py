"""kvfold beside its peers. A wrong answer or a missed "must" gives exit status 1.

Each part is a module whose `rows(rounds)` yields `measure.Row`s. All run in a network namespace
that has only loopback, since some peers listen on every interface.
"""

import argparse
import importlib
import os
import resource
import sys

from tests.servers import keep_to_loopback

from .measure import WrongAnswer

PARTS = (
    "index",
    "fold",
    "replay",
    "report",
    "tier",
    "service",
    "gateway",
    "workers",
    "burst",
    "growth",
    "idle",
    "limits",
    "scaling",
)


def main() -> None:
    parser = argparse.ArgumentParser("benchmarks", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    keep_to_loopback()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    print(f"Median (range) of {options.rounds} rounds, on {os.cpu_count()} cores", flush=True)
    all_met = True
    for part in options.parts:
        try:
            for row in importlib.import_module(f"benchmarks.{part}").rows(options.rounds):
                print(row, flush=True)
                all_met &= row.reaches(row.must)
        except WrongAnswer as error:
            sys.exit(f"{part}: wrong answer: {error}")
    sys.exit(0 if all_met else 1)


if __name__ == "__main__":
    main()
