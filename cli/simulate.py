"""`kvfold simulate`."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

if TYPE_CHECKING:
    from ..replay.simulator.simulation import Result

MAX_PODS = 10_000
SPEEDS = 0.001, 1_000_000


def simulate(
    trace: Annotated[
        Path | None,
        Argument(help="In Mooncake's format: plain, .gz or .zst. Left out, one is generated."),
    ] = None,
    pods: Annotated[int, Option(min=1, max=MAX_PODS, help="Pods in the fleet.")] = 8,
    cache_tokens: Annotated[int, Option(min=1, help="Each pod's GPU cache.")] = 460_800,
    tier_tokens: Annotated[int, Option(min=0, help="Each CPU tier's size; 0 is no tier.")] = 0,
    pods_per_tier: Annotated[int, Option(min=1, help="Pods that share one CPU tier.")] = 1,
    speed: Annotated[float, Option(help="Play the trace this many times as fast.")] = 1.0,
    policy: Annotated[
        list[str] | None,
        Option(
            help="kvfold, round-robin, least-loaded, llm-d, smg, lmetric or min-ttft."
            " Repeat it for several. Left out, all run."
        ),
    ] = None,
    warmup: Annotated[float, Option(help="The share of requests that is not measured.")] = 0.2,
    seed: Annotated[int, Option(help="For arrival times, ties and the generated trace.")] = 0,
    as_json: Annotated[bool, Option("--json", help="Print a line of JSON a policy.")] = False,
) -> None:
    """Play a request trace through routing policies, on a simulated fleet."""
    from rich.console import Console
    from rich.progress import Progress

    from ..replay.simulator import simulation
    from ..replay.simulator.baselines import POLICIES
    from ..replay.simulator.trace import generate_trace, read_trace

    names = list(dict.fromkeys(policy or POLICIES))
    for name in names:
        _require(name in POLICIES, "--policy", name, f"one of {', '.join(POLICIES)}")
    _require(SPEEDS[0] <= speed <= SPEEDS[1], "--speed", speed, "from {} to {}".format(*SPEEDS))
    _require(0 <= warmup < 1, "--warmup", warmup, "at least 0 and under 1")

    requests = read_trace(trace, seed) if trace else generate_trace(seed)
    setup = simulation.Setup(pods, cache_tokens, tier_tokens, pods_per_tier, speed, warmup, seed)
    results = []
    for name in names:
        stderr = Console(stderr=True)
        with Progress(console=stderr, transient=True, disable=not stderr.is_terminal) as bar:
            advance = partial(bar.advance, bar.add_task(name, total=len(requests)))
            results.append(simulation.simulate(requests, name, setup, advance))
        if as_json:
            print(json.dumps({**asdict(results[-1]), "simulated": True}), flush=True)
    if not as_json:
        tier = f", a CPU tier of {tier_tokens:,} for every {pods_per_tier}" if tier_tokens else ""
        print(f"Simulated: {pods} pods, {cache_tokens:,} cached tokens each{tier}.")
        print(f"{results[0].requests:,} of {len(requests):,} requests measured.\n")
        print(_table(results))


def _require(holds: bool, flag: str, value: object, expected: str) -> None:
    if not holds:
        raise BadParameter(f"{value!r} is not {expected}", param_hint=f"'{flag}'")


def _table(results: Sequence["Result"]) -> str:
    titles = "hit ratio", "TTFT mean", "TTFT p50", "TTFT p99", "TPOT mean"
    lines = [f"{'policy':<12}" + "".join(f"{title:>13}" for title in titles)]
    for r in results:
        ttfts = "".join(f"{1000 * s:>10,.0f} ms" for s in (r.ttft_mean, r.ttft_p50, r.ttft_p99))
        lines.append(f"{r.policy:<12}{r.hit_ratio:>13.1%}{ttfts}{1000 * r.tpot_mean:>10.1f} ms")
    return "\n".join(lines)
