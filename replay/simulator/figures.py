"""The figures of a run, simulated or recorded."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from .pod_model import Job
from .trace import Request


@dataclass(frozen=True)
class Result:
    """The hit ratio is in tokens, by the pods' own count. Times are in seconds."""

    policy: str
    requests: int
    hit_ratio: float
    ttft_mean: float
    ttft_p50: float
    ttft_p99: float
    ttft_max: float
    tpot_mean: float


@dataclass(frozen=True)
class Recorded:
    """The same figures in a recording. Only its streams have times."""

    requests: int
    reported_requests: int  # whose hit is the engine's count; the others' is the prediction
    timed_requests: int
    hit_ratio: float
    ttft_mean: float | None = None
    ttft_p50: float | None = None
    ttft_p99: float | None = None
    ttft_max: float | None = None
    tpot_mean: float | None = None


def of_jobs(policy: str, jobs: Sequence[Job]) -> Result:
    tpots = [
        (job.finished_at - job.first_token_at) / (job.request.output_tokens - 1)
        for job in jobs
        if job.request.output_tokens > 1
    ]
    hit_ratio = sum(job.cached for job in jobs) / sum(job.request.prompt_tokens for job in jobs)
    ttfts = _spread([job.first_token_at - job.request.arrival for job in jobs])
    figures = hit_ratio, *ttfts, fmean(tpots or [0])
    return Result(policy, len(jobs), *(round(figure, 6) for figure in figures))


def of_recording(requests: Sequence[Request]) -> Recorded:
    served = [request.served for request in requests if request.served]
    hit_ratio = sum(s.hit_tokens for s in served) / sum(r.prompt_tokens for r in requests)
    ttfts = [s.ttft_s for s in served if s.ttft_s is not None]
    tpots = [
        max(s.total_s - s.ttft_s, 0) / (s.output_tokens - 1)
        for s in served
        if s.ttft_s is not None and s.total_s and s.output_tokens and s.output_tokens > 1
    ]
    times = [*(_spread(ttfts) if ttfts else ()), *([fmean(tpots)] if tpots else ())]
    counts = len(served), sum(s.is_reported for s in served), len(ttfts)
    return Recorded(*counts, round(hit_ratio, 6), *(round(seconds, 6) for seconds in times))


def _spread(times: list[float]) -> tuple[float, float, float, float]:
    """Return the mean, the median, the 99th percentile and the largest."""
    times = sorted(times)
    p50, p99 = (times[math.ceil(share * len(times)) - 1] for share in (0.5, 0.99))
    return fmean(times), p50, p99, times[-1]
