"""A trace through one router and a fleet of timed pods, event by event. It is deterministic."""

import heapq
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean

from ...decoder.log import LogError
from ...router.scheduling.scheduler import TICK_S
from .baselines import RULES, Kvfold, Peer, Sends
from .pod_model import Cache, Job, Step, TimedPod, blocks_needed
from .trace import BLOCK_TOKENS, Request

EVENT_LAG_S = 0.02
SEND_S = 3e-3  # from the gateway to the pod's queue
SEND_TOKEN_S = 0.1e-6


@dataclass(frozen=True)
class Setup:
    pods: int = 8
    cache_tokens: int = 460_800  # on each pod
    tier_tokens: int = 0  # in each CPU tier
    pods_per_tier: int = 1
    speed: float = 1.0
    warmup: float = 0.2  # the share of requests that is not measured
    seed: int = 0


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


def simulate(
    trace: Sequence[Request],
    policy: str,
    setup: Setup,
    on_finish: Callable[[], None] = lambda: None,
) -> Result:
    for request in trace:
        if (needed := blocks_needed(request) * BLOCK_TOKENS) > setup.cache_tokens:
            raise LogError(
                f"{request.place}: a request needs {needed} tokens of cache,"
                f" and --cache-tokens is {setup.cache_tokens}"
            )
    jobs = [Job(request._replace(arrival=request.arrival / setup.speed)) for request in trace]
    _Run(policy, setup, on_finish).play(jobs)
    return _measure(policy, jobs[int(setup.warmup * len(jobs)) :])


def _measure(policy: str, jobs: Sequence[Job]) -> Result:
    ttfts = sorted(job.first_token_at - job.request.arrival for job in jobs)
    p50, p99 = (ttfts[math.ceil(share * len(ttfts)) - 1] for share in (0.5, 0.99))
    tpots = [
        (job.finished_at - job.first_token_at) / (job.request.output_tokens - 1)
        for job in jobs
        if job.request.output_tokens > 1
    ]
    hit_ratio = sum(job.cached for job in jobs) / sum(job.request.prompt_tokens for job in jobs)
    figures = hit_ratio, fmean(ttfts), p50, p99, ttfts[-1], fmean(tpots or [0])
    return Result(policy, len(jobs), *(round(figure, 6) for figure in figures))


class _Run:
    def __init__(self, policy: str, setup: Setup, on_finish: Callable[[], None]) -> None:
        tier_blocks = setup.tier_tokens // BLOCK_TOKENS
        tiers = [Cache(tier_blocks) if tier_blocks else None for _ in range(setup.pods)]
        pods = [
            TimedPod(setup.cache_tokens // BLOCK_TOKENS, tiers[i // setup.pods_per_tier])
            for i in range(setup.pods)
        ]
        self._router = Peer(pods, RULES[policy], setup.seed) if policy in RULES else Kvfold(pods)
        self._on_finish = on_finish
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._now = 0.0
        self._ticking = False

    def play(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            self._at(job.request.arrival, partial(self._arrive, job))
        polled = 0.0
        while self._events:
            self._now, _, event = heapq.heappop(self._events)
            if (due := self._now - self._now % self._router.poll_s) > polled:
                polled = due  # nothing has changed since then
                self._router.poll(polled)
            event()

    def _at(self, time: float, event: Callable[[], None]) -> None:
        heapq.heappush(self._events, (time, next(self._order), event))

    def _arrive(self, job: Job) -> None:
        self._send(self._router.submit(job, self._now))

    def _tick(self) -> None:
        self._ticking = False
        self._send(self._router.dispatch(self._now))

    def _send(self, sends: Sends) -> None:
        for job, pod in sends:
            delay = SEND_S + SEND_TOKEN_S * job.request.prompt_tokens
            self._at(self._now + delay, partial(self._enqueue, job, pod))
        if self._router.is_holding and not self._ticking:
            self._ticking = True
            self._at(self._now + TICK_S, self._tick)

    def _enqueue(self, job: Job, pod: TimedPod) -> None:
        pod.waiting.append(job)
        if not pod.step:
            self._await_end(pod, pod.begin(self._now))
        elif pod.step.count > 1:
            pod.interrupt(pod.step, self._now)
            self._await_end(pod, pod.step)

    def _await_end(self, pod: TimedPod, step: Step | None) -> None:
        if step:
            self._at(pod.ends_at(step, step.count), partial(self._end, pod, step))

    def _end(self, pod: TimedPod, step: Step) -> None:
        if pod.step is not step:  # it was cut short
            return
        pod.end(step, self._now)
        if step.events:
            self._at(self._now + EVENT_LAG_S, partial(_announce, step))
        for job in step.first_tokens:
            self._router.first_token(job, pod, self._now)
        for job in step.finished:
            self._router.finish(job, pod, self._now)
            self._on_finish()
        self._await_end(pod, pod.begin(self._now))
        if step.first_tokens or step.finished:
            self._send(self._router.dispatch(self._now))


def _announce(step: Step) -> None:
    for cache, removed, stored in step.events:
        cache.announced.difference_update(removed)
        cache.announced.update(stored)
