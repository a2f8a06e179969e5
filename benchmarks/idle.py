"""What a large fleet costs the gateway: with no traffic, and for each request."""

import time
from collections.abc import Iterator

from .gateway import LOADS, PODS, SMALL, Bench
from .measure import Row, cpu_seconds

MANY_PODS = 1000
SETTLE_S = 10
ROUND_S = 5


def rows(rounds: int) -> Iterator[Row]:
    with Bench() as bench:
        many = bench.kvfold(bench.pods(MANY_PODS), [SMALL])
        time.sleep(SETTLE_S)
        shares = []
        for _ in range(rounds):
            before = cpu_seconds(many.pid)
            time.sleep(ROUND_S)
            shares.append(100 * (cpu_seconds(many.pid) - before) / ROUND_S)
        yield Row(f"Idle gateway with {MANY_PODS} pods, % of a core", shares, must=10)

        routers = {"many": many, "few": bench.kvfold(bench.pods(PODS), [SMALL])}
        costs = bench.costs(routers, LOADS[0], rounds)
        label = f"Gateway CPU per {LOADS[0].label}, us, {MANY_PODS} pods against {PODS}"
        yield Row(label, costs["many"], costs["few"])
