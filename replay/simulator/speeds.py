"""How fast a recording's pods were, as factors on the model's own times.

Medians keep a stall or a queue from moving the fit.
"""

import itertools
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import median
from typing import NamedTuple

from .pod_model import Speeds, prefill_s, step_s
from .trace import Request

MIN_SAMPLES = 8
MIN_FACTOR = 1e-3


class _Sample(NamedTuple):
    """A request's times on its pod, beside the model's."""

    first_s: float | None
    total_s: float
    is_alone: bool  # no other prefill came between it and its first token
    prefill_s: float  # its own
    stalls_s: float  # the prefills that came while it ran
    step_s: float
    steps: int  # after its first token


def fit_speeds(requests: Sequence[Request]) -> Speeds | None:
    """Return None if too few of them were timed."""
    by_pod = defaultdict(list)
    for request in requests:
        if request.served and request.served.total_s is not None:
            by_pod[request.served.pod].append(request)
    samples = [sample for served in by_pod.values() for sample in _samples(served)]
    if len(samples) < MIN_SAMPLES:
        return None
    streams = [each for each in samples if each.first_s is not None]
    if len(streams) < MIN_SAMPLES:
        return _fit_totals(samples)
    alone = [each for each in streams if each.is_alone]
    points = [(s.prefill_s, s.first_s or 0) for s in (alone if alone[MIN_SAMPLES:] else streams)]
    prefill = _slope(points)
    paces = [
        (s.total_s - (s.first_s or 0) - prefill * s.stalls_s) / (s.steps * s.step_s)
        for s in streams
        if s.steps
    ]
    decode = max(median(paces), MIN_FACTOR) if paces else 1.0
    step = decode * median(each.step_s for each in streams)  # which a first token takes too
    rest = median(first - prefill * work for work, first in points) - step
    return Speeds(prefill, decode, max(rest, 0.0))


def _fit_totals(samples: Sequence[_Sample]) -> Speeds:
    """Divided by the time of its steps, a request's time is a line in its share of prefill."""
    times = [(s.prefill_s + s.stalls_s, s.total_s, (s.steps + 1) * s.step_s) for s in samples]
    points = [(work / steps, total / steps) for work, total, steps in times]
    prefill = _slope(points)
    return Speeds(prefill, max(median(y - prefill * x for x, y in points), MIN_FACTOR))


def _slope(points: list[tuple[float, float]]) -> float:
    """Return the median slope between the lower and the upper half, as in Theil's method."""
    points = sorted(points)
    pairs = zip(points, points[len(points) // 2 :], strict=False)
    slopes = [(y2 - y1) / (x2 - x1) for (x1, y1), (x2, y2) in pairs if x2 > 1.2 * x1]
    most = median([y / x for x, y in points if x] or [1.0])  # if prefill took all of the time
    return max(min(median(slopes) if slopes else 1.0, most), MIN_FACTOR)


def _samples(requests: list[Request]) -> Iterator[_Sample]:
    """Yield a sample for each of one pod's requests."""
    timed = sorted(
        ((r.arrival + r.served.hold_s, r, r.served) for r in requests if r.served),
        key=lambda each: each[0],
    )
    sent = [at for at, _, _ in timed]
    ends = sorted(r.arrival + (served.total_s or 0) for _, r, served in timed)
    works = [prefill_s(served.hit_tokens, r.prompt_tokens) for _, r, served in timed]
    sums, prefilled_at = [0.0, *itertools.accumulate(works)], 0.0
    for number, (at, request, served) in enumerate(timed):
        total = (served.total_s or 0) - served.hold_s
        first = None if served.ttft_s is None else max(served.ttft_s - served.hold_s, 0)
        begun = max(bisect_right(sent, at + (first or 0)), number + 1)
        is_alone = prefilled_at <= at and begun == number + 1
        prefilled_at = max(prefilled_at, at + (first or 0))
        stalls = sums[max(bisect_left(sent, at + total), begun)] - sums[begun]
        middle = at + total / 2
        batch = max(bisect_right(sent, middle) - bisect_left(ends, middle), 1)
        step = step_s(batch, batch * request.prompt_tokens)
        steps = request.output_tokens - 1
        yield _Sample(first, total, is_alone, works[number], stalls, step, steps)
