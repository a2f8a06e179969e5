"""What two workers cost: their main process beside SMG, and all three beside a single process."""

from collections.abc import Iterator

from .gateway import LARGE, LOADS, PODS, SMALL, Bench, Load
from .measure import Row

MAIN_MUST = 0.25  # for the first load
ALL_MUST = 1.25
# For the sizing guide: what a stream costs the main process, apart from its length.
SHORT_STREAM = Load("streamed 2 KB chat of 4 chunks", SMALL, 3000, 16, chunks=4)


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
        del routers["SMG"]
        spent = bench.costs_by_process(routers, SHORT_STREAM, rounds)
        main = [each[0] * SHORT_STREAM.chunks for each in spent["two"]]
        one = [each[0] * SHORT_STREAM.chunks for each in spent["one"]]
        yield Row(f"CPU per {SHORT_STREAM.label}, us: main process against a single one", main, one)
