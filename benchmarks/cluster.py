"""What a deployment costs: by the size of its fleet, and for each optional part.

The gateway is that of benchmarks/gateway.py, with its mock pods. Envoy's and Valkey's own CPU is
not counted.
"""

import argparse
import sys
import time
from collections.abc import Iterator
from itertools import chain, pairwise

from kvfold.cli.process import allow_many_files
from tests.cluster.parts import envoy, valkey_server
from tests.ports import free_ports

from .gateway import LOADS, PODS, SMALL, Bench
from .measure import Row, WrongAnswer, cpu_seconds, resident_bytes

FLEETS = (10, 100, 1000)
SETTLE_S, ROUND_S = 10, 3
CHAT, CHUNK = LOADS[0]._replace(requests=1500), LOADS[2]


def fleets(rounds: int) -> Iterator[Row]:
    with Bench() as bench:
        store = bench.enter_context(valkey_server(bench.folder))
        routers = {
            str(pods): bench.kvfold(bench.pods(pods), [SMALL], valkey=f"{store.url}/{number}")
            for number, pods in enumerate(FLEETS)
        }
        time.sleep(SETTLE_S)
        spent = [{pods: cpu_seconds(router.pid) for pods, router in routers.items()}]
        for _ in range(rounds):
            time.sleep(ROUND_S)
            spent.append({pods: cpu_seconds(router.pid) for pods, router in routers.items()})
        for pods, costs in bench.costs(routers, CHAT, rounds).items():
            shares = [100 * (b[pods] - a[pods]) / ROUND_S for a, b in pairwise(spent)]
            yield Row(f"{pods} pods: % of a core, idle", shares)
            yield Row(f"{pods} pods: CPU us a {CHAT.label}", costs)
            yield Row(f"{pods} pods: MB", [resident_bytes(routers[pods].pid) / 1e6])


def parts(rounds: int) -> Iterator[Row]:
    with Bench() as bench:
        urls, store = bench.pods(PODS), bench.enter_context(valkey_server(bench.folder))
        routers = {
            "plain": bench.kvfold(urls, [SMALL]),
            "--record": bench.kvfold(urls, [SMALL], record=str(bench.folder / "log.zst")),
            "--valkey": bench.kvfold(urls, [SMALL], valkey=store.url),
        }
        for mode in ("NONE", "FULL_DUPLEX_STREAMED"):
            (port,) = free_ports(1)
            picker = bench.kvfold(urls, [SMALL], picker_port=port)
            proxy = bench.enter_context(envoy(bench.folder, port, response_body_mode=mode))
            routers[f"picker, {mode}"] = picker._replace(port=proxy.port)
        for load in (CHAT, CHUNK):
            costs = bench.costs(routers, load, rounds)
            plain = costs.pop("plain")
            for name, ours in costs.items():
                yield Row(f"CPU us a {load.label}: {name}, against plain", ours, plain)


def main() -> None:
    parser = argparse.ArgumentParser("benchmarks.cluster", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 100), metavar="N")
    rounds = parser.parse_args().rounds
    allow_many_files()
    try:
        for row in chain(fleets(rounds), parts(rounds)):
            print(row, flush=True)
    except WrongAnswer as error:
        sys.exit(f"wrong answer: {error}")


if __name__ == "__main__":
    main()
