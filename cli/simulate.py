"""`kvfold simulate`."""

import json
import math
import re
import sys
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

from typer import Argument, BadParameter, Option

from .progress import reading

if TYPE_CHECKING:
    from ..replay.simulator.figures import Result
    from ..replay.simulator.simulation import Setup
    from ..replay.simulator.trace import Trace

MAX_PODS = 10_000
SPEEDS = 0.001, 1_000_000
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
_SIZE = re.compile(r"(\d{1,3}(?:[,_]\d{3}){1,5}|\d{0,18}\.?\d{1,9}) ?(x|[kmg]i?|)", re.IGNORECASE)


class _Size(NamedTuple):
    flag: str
    amount: float
    is_relative: bool  # to the recorded size

    def tokens(self, recorded: int) -> int:
        if self.is_relative and not recorded:
            raise _not(self.flag, f"{self.amount:g}x", "a size, since none was recorded")
        return round(self.amount * (recorded if self.is_relative else 1))


def simulate(
    files: Annotated[
        list[Path] | None,
        Argument(
            metavar="FILE",
            help="A recording's logs in order, or a trace of Mooncake's, Bailian's or"
            " kv-cache-tester's, or a folder of them. Left out, traffic is generated.",
        ),
    ] = None,
    pods: Annotated[
        int | None,
        Option(min=1, max=MAX_PODS, help="Pods in the fleet.", show_default="as recorded, or 8"),
    ] = None,
    cache_tokens: Annotated[
        str | None,
        Option(
            metavar="SIZE",
            help="Each pod's GPU cache, such as 512k, 2M, or 2x the recorded one.",
            show_default="as recorded, or 460800",
        ),
    ] = None,
    tier_tokens: Annotated[
        str | None,
        Option(
            metavar="SIZE",
            help="Each CPU tier's size, in the same units; 0 is no tier.",
            show_default="as recorded, or 0",
        ),
    ] = None,
    pods_per_tier: Annotated[
        int | None,
        Option(min=1, help="Pods that share one CPU tier.", show_default="as recorded, or 1"),
    ] = None,
    speed: Annotated[float, Option(help="Play the traffic this many times as fast.")] = 1.0,
    max_concurrency: Annotated[
        int | None,
        Option(
            min=0,
            help="Requests that clients have open at once; 0 is no limit.",
            show_default="a recorded load test's, or 0",
        ),
    ] = None,
    policy: Annotated[
        list[str] | None,
        Option(
            help="kvfold, round-robin, least-loaded, llm-d, smg, lmetric, min-ttft or as-recorded."
            " Repeat it for several.",
            show_default="kvfold if it routed the recording, or all",
        ),
    ] = None,
    warmup: Annotated[
        float | None,
        Option(
            help="The share of requests that is not measured.",
            show_default="0 of a recording, or 0.2",
        ),
    ] = None,
    model: Annotated[str | None, Option(help="Simulate this one, of several models.")] = None,
    time_unit: Annotated[
        str | None, Option(metavar="s|ms|us", help="Of a trace's timestamps, if it does not tell.")
    ] = None,
    block_size: Annotated[
        int | None,
        Option(min=1, max=2**20, help="Tokens for each hash id, if a trace does not tell."),
    ] = None,
    seed: Annotated[int, Option(help="For arrival times, ties and generated traffic.")] = 0,
    as_json: Annotated[bool, Option("--json", help="Print a line of JSON a policy.")] = False,
) -> None:
    """Play a recording or a trace on a simulated fleet, to see what more cache or pods gain."""
    from ..replay.simulator.baselines import AS_RECORDED, POLICIES
    from ..replay.simulator.figures import of_recording
    from ..replay.simulator.files import files_in, read_files
    from ..replay.simulator.formats import UNITS_PER_S, Options
    from ..replay.simulator.generated import generate_trace
    from ..replay.simulator.pod_model import tokens_needed
    from ..replay.simulator.recording import Recording
    from ..replay.simulator.simulation import Setup
    from ..replay.simulator.summary import not_reproduced, summary

    known = *POLICIES, AS_RECORDED
    for name in policy or ():
        _require(name in known, "--policy", name, f"one of {', '.join(known)}")
    _require(SPEEDS[0] <= speed <= SPEEDS[1], "--speed", speed, "from {} to {}".format(*SPEEDS))
    _require(warmup is None or 0 <= warmup < 1, "--warmup", warmup, "at least 0 and under 1")
    _require(time_unit in (None, *UNITS_PER_S), "--time-unit", time_unit, "s, ms or us")
    for flag, value in {
        "--model": model,
        "--time-unit": time_unit,
        "--block-size": block_size,
    }.items():
        _require(bool(files) or value is None, flag, value, "of use without a file")
    cache = None if cache_tokens is None else _size("--cache-tokens", cache_tokens)
    tier = None if tier_tokens is None else _size("--tier-tokens", tier_tokens)

    if files:
        with reading(files := files_in(files), "Reading") as on_read:
            trace = read_files(files, Options(model, time_unit, block_size, seed), on_read)
    else:
        trace = generate_trace(seed)
    recording = trace if isinstance(trace, Recording) else None
    recorded = recording.setup if recording else None
    largest = max(map(tokens_needed, trace.requests))
    usual = recorded or Setup(cache_tokens=max(Setup.cache_tokens, largest))
    clients = math.ceil(usual.max_concurrency * speed)
    setup = replace(
        usual,
        pods=pods or usual.pods,
        cache_tokens=cache.tokens(usual.cache_tokens if recorded else 0)
        if cache
        else usual.cache_tokens,
        tier_tokens=tier.tokens(usual.tier_tokens) if tier else usual.tier_tokens,
        pods_per_tier=pods_per_tier or usual.pods_per_tier,
        speed=speed,
        warmup=usual.warmup if warmup is None else warmup,
        seed=seed,
        max_concurrency=clients if max_concurrency is None else max_concurrency,
    )
    possible = [*([AS_RECORDED] if recorded and recorded.pods == setup.pods else ()), *POLICIES]
    names = policy or (["kvfold"] if recording and recording.is_routed else possible)
    _require({*names} <= {*possible}, "--policy", AS_RECORDED, "possible without the recorded pods")

    measured = trace.requests[setup.unmeasured(len(trace.requests)) :]
    figures = of_recording(measured) if recording else None
    results = (_run(trace, name, setup) for name in dict.fromkeys(names))
    if not as_json:
        print(*summary(trace, setup, list(results), figures), sep="\n")
        return
    about = {
        "simulated": True,
        "traffic": "recording" if recording else "trace" if files else "generated",
        "block_size": trace.requests[0].block_size,
        **_fleet(setup),
        **({"recorded": asdict(figures) | _fleet(recorded)} if figures and recorded else {}),
    }
    printed = []
    for result in results:
        print(json.dumps(asdict(result) | about), flush=True)
        printed.append(result)
    for note in (*trace.notes, *not_reproduced(trace, setup, printed, figures)) if files else ():
        print("kvfold:", note, file=sys.stderr)


def _run(trace: "Trace", policy: str, setup: "Setup") -> "Result":
    from rich.console import Console
    from rich.progress import Progress

    from ..replay.simulator import simulation

    stderr = Console(stderr=True)
    with Progress(console=stderr, transient=True, disable=not stderr.is_terminal) as bar:
        advance = partial(bar.advance, bar.add_task(policy, total=len(trace.requests)))
        return simulation.simulate(trace.requests, policy, setup, advance)


def _fleet(setup: "Setup") -> dict[str, int]:
    names = "pods", "cache_tokens", "tier_tokens", "max_concurrency"
    return {name: getattr(setup, name) for name in names}


def _size(flag: str, text: str) -> _Size:
    if not (found := _SIZE.fullmatch(text.strip())):
        raise _not(flag, text, "a number of tokens, such as 460800, 512k, 2M or 2x")
    amount, unit = float(found[1].replace(",", "")), found[2].lower()
    return _Size(flag, amount * _UNITS.get(unit, 1), unit == "x")


def _require(holds: bool, flag: str, value: object, expected: str) -> None:
    if not holds:
        raise _not(flag, value, expected)


def _not(flag: str, value: object, expected: str) -> BadParameter:
    return BadParameter(f"{value!r} is not {expected}", param_hint=f"'{flag}'")
