"""kvfold's own `Router` and `Fleet`, over simulated pods."""

import asyncio
from array import array
from collections.abc import Sequence
from typing import Any

from ...config import PodConfig, Settings
from ...decoder.tier_rates import POOL, Rate, TierRates
from ...indexer import Prompt
from ...indexer.service.indexer import Indexer
from ...router.fleet.fleet import Fleet
from ...router.routing.messages import Outcome, Route, RouteRequest
from ...router.routing.router import Router
from ...router.scheduling import constants
from .pod_model import TIER_LOAD_S, Job, TimedPod
from .trace import Request

MODEL = "simulated"


class Kvfold:
    poll_s = 1.0

    def __init__(self, pods: Sequence[TimedPod]) -> None:
        settings = Settings(max_held_requests=2**31)  # a trace cannot retry
        indexer = Indexer(settings)
        indexer.lookup = self._lookup  # type: ignore[assignment]  # the index would need every token
        fleet, self._pods = Fleet(indexer), pods
        self._engines = []
        for number in map(str, range(len(pods))):
            config = PodConfig(name=number, url=f"http://pod-{number}", model=MODEL, events="pod:1")
            (pod := fleet.add(config)).health.set_up(True)
            self._engines.append(pod.engines[0])
        self._router = Router(settings, fleet, indexer, asyncio.get_running_loop().time)
        self._requests: dict[int, Request] = {}  # by the identity of their prompts
        self._open: dict[Job, tuple[RouteRequest, Route]] = {}

    async def acquire(self, job: Job) -> TimedPod:
        prompt = Prompt(_tokens(job.request))
        self._requests[id(prompt)] = job.request
        request = RouteRequest(model=MODEL, api="completions", prompts=[prompt], streams=True)
        self._open[job] = request, (route := await self._router.acquire(request))
        return self._pods[int(route.pod)]

    def first_token(self, job: Job, pod: TimedPod) -> None:
        self._router.first_token(self._open[job][1])

    def release(self, job: Job, pod: TimedPod) -> None:
        request, route = self._open.pop(job)
        self._router.release(route, Outcome(is_sound=True, has_token=True))
        self._router.close(request)
        del self._requests[id(request.prompts[0])]

    def poll(self, now: float) -> None:
        for engine, pod in zip(self._engines, self._pods, strict=True):
            engine.observe(pod.load(), now + constants.READING_TTL_S)
            engine.tier = TierRates({POOL: Rate(1 / TIER_LOAD_S)}) if pod.tier else None

    def _lookup(self, model: str, prompt: Prompt) -> list[Any]:
        request, pairs = self._requests[id(prompt)], zip(self._engines, self._pods, strict=True)
        return [pod.announced_hit(request, engine.cache) for engine, pod in pairs]


def _tokens(request: Request) -> Sequence[int]:
    """Each block's number over and over. The partial block is shared with no other request."""
    blocks, size = [*request.blocks, hash(request.arrival)], request.block_size
    tokens = array("I", b"".join([(block % 2**32).to_bytes(4) * size for block in blocks]))
    del tokens[request.prompt_tokens :]
    return tokens
