"""What a simulation found, as text."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..log.times import describe_span
from .baselines import AS_RECORDED
from .figures import Recorded, Result
from .pod_model import prefill_s, step_s
from .recording import Recording
from .simulation import Setup
from .trace import Trace

TYPICAL_TOKENS = 1000  # of the prompt whose prefill stands for the pods' speed
TOLERANCE = 0.03  # between a recorded hit ratio and its reproduction


def summary(
    trace: Trace, setup: Setup, results: Sequence[Result], recorded: Recorded | None
) -> Iterator[str]:
    requests = trace.requests
    yield f"Simulated: {_fleet(setup)}."
    if isinstance(trace, Recording) and recorded:
        router = "kvfold" if trace.is_routed else "another router"
        yield f"Recorded: {_fleet(trace.setup)}, behind {router}."
        prefill = 1000 * setup.speeds.prefill * prefill_s(0, TYPICAL_TOKENS)
        step = 1000 * setup.speeds.decode * step_s(1, TYPICAL_TOKENS)
        yield (
            f"A simulated pod takes {prefill:,.1f} ms to prefill {TYPICAL_TOKENS:,} tokens,"
            f" and {step:,.1f} ms for a step."
        )
    span, size = describe_span(requests[-1].arrival / setup.speed), requests[0].block_size
    yield (
        f"{results[0].requests:,} of {len(requests):,} requests measured."
        f" All arrive over {span}, and a block has {size:,} tokens."
    )
    if most := setup.max_concurrency:
        yield f"At most {most:,} requests are open at once. --max-concurrency 0 lifts that."
    yield from trace.notes
    if recorded and (predicted := recorded.requests - recorded.reported_requests):
        yield f"For {predicted:,} of the recorded hits, a prediction stands for the engine's count."
    if recorded and 0 < recorded.timed_requests < recorded.requests:
        yield f"Only streams have recorded times: {recorded.timed_requests:,} of the requests."
    yield from not_reproduced(trace, setup, results, recorded)
    yield ""
    titles = "hit ratio", "TTFT mean", "TTFT p50", "TTFT p99", "TPOT mean"
    yield f"{'policy':<12}" + "".join(f"{title:>13}" for title in titles)
    if recorded:
        yield _row("(recorded)", recorded)
    yield from (_row(result.policy, result) for result in results)


def not_reproduced(
    trace: Trace, setup: Setup, results: Sequence[Result], recorded: Recorded | None
) -> Iterator[str]:
    """Yield a warning if the recorded fleet and router were simulated, and the hits differ."""
    if not (isinstance(trace, Recording) and recorded):
        return
    is_same = replace(setup, seed=0, warmup=0) == trace.setup
    policies = {AS_RECORDED, "kvfold"} if trace.is_routed else {AS_RECORDED}
    gaps = (abs(r.hit_ratio - recorded.hit_ratio) for r in results if r.policy in policies)
    if is_same and (gap := max(gaps, default=0)) > TOLERANCE:
        yield (
            f"The simulated hit ratio is {100 * gap:.1f} points from the recorded one."
            " Something in this run is not simulated, so other answers will be off too."
        )


def _fleet(setup: Setup) -> str:
    pods = f"{setup.pods} pods" if setup.pods > 1 else "1 pod"
    tier = f", a CPU tier of {setup.tier_tokens:,} for every {setup.pods_per_tier}"
    return f"{pods}, {setup.cache_tokens:,} cached tokens each{tier if setup.tier_tokens else ''}"


def _row(name: str, r: Result | Recorded) -> str:
    ttfts = "".join(_ms(seconds, 0) for seconds in (r.ttft_mean, r.ttft_p50, r.ttft_p99))
    return f"{name:<12}{r.hit_ratio:>13.1%}{ttfts}{_ms(r.tpot_mean, 1)}"


def _ms(seconds: float | None, decimals: int) -> str:
    return f"{'-':>13}" if seconds is None else f"{1000 * seconds:>10,.{decimals}f} ms"
