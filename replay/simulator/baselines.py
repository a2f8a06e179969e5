"""Models of other routers' rules, to compare kvfold with. docs/simulate.md gives each rule."""

import random
from bisect import bisect_left
from collections.abc import Callable, Sequence

from .pod_model import Job, TimedPod, prefill_s
from .trace import Request

SMG_IMBALANCE = 64, 1.5  # between request counts: their difference, and their ratio


class Peer:
    """Sends each request at once to the pod that costs least by its rule, with ties at random."""

    poll_s = 0.05

    def __init__(self, pods: Sequence[TimedPod], rule: "Rule", seed: int) -> None:
        self._rule = rule
        self._rng = random.Random(seed)
        self.pods = pods
        self.sent = 0
        self.loads = {pod: pod.load() for pod in pods}
        self.in_flight: dict[TimedPod, set[Job]] = {pod: set() for pod in pods}
        self._prefilling: dict[TimedPod, dict[Job, int]] = {pod: {} for pod in pods}

    async def acquire(self, job: Job) -> TimedPod:
        costs = dict(zip(self.pods, self._rule(self, job.request), strict=True))
        least = min(costs.values())
        pod = self._rng.choice([pod for pod, cost in costs.items() if cost == least])
        self._prefilling[pod][job] = self.expected_hit(job.request, pod)
        self.in_flight[pod].add(job)
        self.sent += 1
        return pod

    def first_token(self, job: Job, pod: TimedPod) -> None:
        del self._prefilling[pod][job]

    def release(self, job: Job, pod: TimedPod) -> None:
        self.in_flight[pod].remove(job)

    def poll(self, now: float) -> None:
        self.loads = {pod: pod.load() for pod in self.pods}

    def expected_hit(self, request: Request, pod: TimedPod) -> int:
        """Counting the prompts in flight there as cached."""
        coming = (_shared_tokens(request, job.request) for job in self._prefilling[pod])
        return max([round(pod.announced_hit(request).score), *coming])

    def prefills(self, request: Request, pod: TimedPod) -> list[tuple[int, int]]:
        """The token ranges left to prefill there, by the pod's true progress, and the request's."""
        queued = self._prefilling[pod].items()
        ranges = [(job.computed or hit, job.request.prompt_tokens) for job, hit in queued]
        return [*ranges, (self.expected_hit(request, pod), request.prompt_tokens)]


def _shared_tokens(request: Request, other: Request) -> int:
    """Return the request's hit on a cache of the other's prompt."""
    ours, theirs, size = request.blocks, other.blocks, request.block_size
    most = min((request.prompt_tokens - 1) // size, len(theirs))
    return size * bisect_left(range(most), True, key=lambda at: ours[at] != theirs[at])


def _as_recorded(peer: Peer, request: Request) -> list[float]:
    served_by = request.served.pod if request.served else 0
    return [(i - served_by) % len(peer.pods) for i in range(len(peer.pods))]


def _round_robin(peer: Peer, request: Request) -> list[float]:
    return [(i - peer.sent) % len(peer.pods) for i in range(len(peer.pods))]


def _least_loaded(peer: Peer, request: Request) -> list[float]:
    return [len(jobs) for jobs in peer.in_flight.values()]


def _llm_d(peer: Peer, request: Request) -> list[float]:
    queues = [load.waiting for load in peer.loads.values()]
    spread = max(queues) - min(queues) or 1
    whole = max(len(request.blocks), 1) * request.block_size
    return [
        load.waiting / spread
        + (load.used_share or 0)
        - 2 * pod.announced_hit(request).score / whole
        for pod, load in peer.loads.items()
    ]


def _smg(peer: Peer, request: Request) -> list[float]:
    counts, (difference, ratio) = _least_loaded(peer, request), SMG_IMBALANCE
    if max(counts) - min(counts) > difference and max(counts) > ratio * min(counts):
        return counts
    tie_breaks = (count / (max(counts) + 1) for count in counts)
    return [
        tie - pod.announced_hit(request).score
        for pod, tie in zip(peer.pods, tie_breaks, strict=True)
    ]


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
POLICIES = ("kvfold", *RULES)  # for any traffic
AS_RECORDED = "as-recorded"
RULES[AS_RECORDED] = _as_recorded
