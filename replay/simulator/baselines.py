"""The routers that a simulation compares: kvfold's own `Scheduler`, and models of others' rules.

All see the same exact index, with the same lag. docs/routing.md gives each rule.
"""

import random
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

from ...config import MediumWeights
from ...indexer import PodCache, PrefixIndex, Prompt
from ...router.scheduling.scheduler import Load, QueuedRequest, Scheduler, Target
from .pod_model import Job, TimedPod, hit_tokens, prefill_s
from .trace import BLOCK_TOKENS, Request

CPU_WEIGHT = MediumWeights().CPU
SMG_IMBALANCE = 64, 1.5  # between request counts: their difference, and their ratio

Sends = list[tuple[Job, TimedPod]]


class _Hit(NamedTuple):
    pod: TimedPod
    hit_tokens: int
    score: float
    by_medium: dict[str, int]


def _hit(request: Request, pod: TimedPod) -> _Hit:
    gpu = hit_tokens(request, pod.gpu.announced)
    cpu = max(0, hit_tokens(request, pod.tier.announced) - gpu) if pod.tier else 0
    return _Hit(pod, gpu + cpu, gpu + CPU_WEIGHT * cpu, {"GPU": gpu, "CPU": cpu})


def _tokens(request: Request) -> Sequence[int]:
    """Each block's number over and over. The partial block is shared with no other request."""
    blocks = [*request.blocks, hash(request.arrival) % 2**32]
    tokens = array("I", b"".join([block.to_bytes(4) * BLOCK_TOKENS for block in blocks]))
    del tokens[request.prompt_tokens :]
    return tokens


class Kvfold:
    """Makes the gateway's calls, and stands in for the index, which would need every token."""

    poll_s = 1.0

    def __init__(self, pods: Sequence[TimedPod]) -> None:
        self.policy = Scheduler(cast(PrefixIndex, self), max_held=2**31)  # a trace cannot retry
        self._pods = {Target(f"{i}", 0, "", cast(PodCache, p)): p for i, p in enumerate(pods)}
        self._tickets: dict[Job, QueuedRequest] = {}
        self._jobs: dict[int, Job] = {}  # by the identity of their prompts

    @property
    def is_holding(self) -> bool:
        return bool(self.policy.held)

    def score(self, model: str, prompt: Prompt) -> list[_Hit]:
        return [_hit(self._jobs[id(prompt)].request, pod) for pod in self._pods.values()]

    def submit(self, job: Job, now: float) -> Sends:
        prompt = Prompt(_tokens(job.request))
        self._jobs[id(prompt)] = job
        self._tickets[job] = QueuedRequest([prompt], self._pods.keys, streams=True)
        return self._sends(self.policy.submit(self._tickets[job], now))

    def dispatch(self, now: float) -> Sends:
        return self._sends(self.policy.dispatch(now))

    def first_token(self, job: Job, pod: TimedPod, now: float) -> None:
        self.policy.first_token(self._tickets[job], now)

    def finish(self, job: Job, pod: TimedPod, now: float) -> None:
        ticket = self._tickets.pop(job)
        del self._jobs[id(ticket.prompts[0])]
        self.policy.finish(ticket, now)

    def poll(self, now: float) -> None:
        for target, pod in self._pods.items():
            self.policy.observe(target, _load(pod), now)

    def _sends(self, tickets: list[QueuedRequest]) -> Sends:
        return [
            (self._jobs[id(t.prompts[0])], self._pods[t.offer.target]) for t in tickets if t.offer
        ]


class Peer:
    """Sends each request at once to the pod that its rule prices lowest, with ties at random."""

    poll_s = 0.05
    is_holding = False

    def __init__(self, pods: Sequence[TimedPod], rule: "Rule", seed: int) -> None:
        self._rule = rule
        self._rng = random.Random(seed)
        self.pods = pods
        self.sent = 0
        self.loads = {pod: _load(pod) for pod in pods}
        self.in_flight: dict[TimedPod, set[Job]] = {pod: set() for pod in pods}
        self._prefilling: dict[TimedPod, dict[Job, int]] = {pod: {} for pod in pods}

    def submit(self, job: Job, now: float) -> Sends:
        prices = dict(zip(self.pods, self._rule(self, job.request), strict=True))
        least = min(prices.values())
        pod = self._rng.choice([pod for pod, price in prices.items() if price == least])
        self._prefilling[pod][job] = self.expected_hit(job.request, pod)
        self.in_flight[pod].add(job)
        self.sent += 1
        return [(job, pod)]

    def dispatch(self, now: float) -> Sends:
        return []

    def first_token(self, job: Job, pod: TimedPod, now: float) -> None:
        del self._prefilling[pod][job]

    def finish(self, job: Job, pod: TimedPod, now: float) -> None:
        self.in_flight[pod].remove(job)

    def poll(self, now: float) -> None:
        self.loads = {pod: _load(pod) for pod in self.pods}

    def expected_hit(self, request: Request, pod: TimedPod) -> int:
        """Counting the prompts in flight there as cached."""
        coming = (hit_tokens(request, set(job.request.blocks)) for job in self._prefilling[pod])
        return max([round(_hit(request, pod).score), *coming])

    def prefills(self, request: Request, pod: TimedPod) -> list[tuple[int, int]]:
        """The token ranges left to prefill there, by the pod's true progress, and the request's."""
        queued = self._prefilling[pod].items()
        ranges = [(job.computed or hit, job.request.prompt_tokens) for job, hit in queued]
        return [*ranges, (self.expected_hit(request, pod), request.prompt_tokens)]


def _load(pod: TimedPod) -> Load:
    capacity = pod.gpu.capacity
    return Load(pod.requests, len(pod.waiting), pod.used_blocks / capacity, capacity * BLOCK_TOKENS)


def _round_robin(peer: Peer, request: Request) -> list[float]:
    return [(i - peer.sent) % len(peer.pods) for i in range(len(peer.pods))]


def _least_loaded(peer: Peer, request: Request) -> list[float]:
    return [len(jobs) for jobs in peer.in_flight.values()]


def _llm_d(peer: Peer, request: Request) -> list[float]:
    queues = [load.waiting for load in peer.loads.values()]
    spread = max(queues) - min(queues) or 1
    whole = max(len(request.blocks), 1) * BLOCK_TOKENS
    return [
        load.waiting / spread + (load.used_share or 0) - 2 * _hit(request, pod).score / whole
        for pod, load in peer.loads.items()
    ]


def _smg(peer: Peer, request: Request) -> list[float]:
    counts, (difference, ratio) = _least_loaded(peer, request), SMG_IMBALANCE
    if max(counts) - min(counts) > difference and max(counts) > ratio * min(counts):
        return counts
    tie_breaks = (count / (max(counts) + 1) for count in counts)
    return [tie - _hit(request, pod).score for pod, tie in zip(peer.pods, tie_breaks, strict=True)]


def _lmetric(peer: Peer, request: Request) -> list[float]:
    return [
        sum(end - start for start, end in peer.prefills(request, pod)) * (len(jobs) + 1)
        for pod, jobs in peer.in_flight.items()
    ]


def _min_ttft(peer: Peer, request: Request) -> list[float]:
    return [sum(prefill_s(*span) for span in peer.prefills(request, pod)) for pod in peer.pods]


Rule = Callable[[Peer, Request], list[float]]
RULES: dict[str, Rule] = {
    "round-robin": _round_robin,
    "least-loaded": _least_loaded,
    "llm-d": _llm_d,
    "smg": _smg,
    "lmetric": _lmetric,
    "min-ttft": _min_ttft,
}
POLICIES = ("kvfold", *RULES)
