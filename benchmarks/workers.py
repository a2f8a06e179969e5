"""What two workers cost: their main process beside SMG, and all three beside a single process."""

from collections.abc import Iterator

from .gateway import LARGE, LOADS, PODS, SMALL, Bench
from .measure import Row

MAIN_MUST = 0.25  # for the first load
ALL_MUST = 1.25


def rows(rounds: int) -> Iterator[Row]:
    with Bench() as bench:
        urls = bench.pods(PODS)
        routers = {
            "SMG": bench.peer("SMG", urls),
            "one": bench.kvfold(urls, [SMALL, LARGE]),
            "two": bench.kvfold(urls, [SMALL, LARGE], workers=2),
        }
        for load in LOADS:
            spent = bench.costs_by_process(routers, load, rounds)
            smg, one, two = ([sum(each) for each in spent[name]] for name in routers)
            main, is_first = [each[0] for each in spent["two"]], load is LOADS[0]
            label = f"CPU per {load.label}, us: "
            yield Row(
                label + "main process against SMG", main, smg, MAIN_MUST if is_first else None
            )
            yield Row(label + "with two workers against one", two, one, ALL_MUST)
