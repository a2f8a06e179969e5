"""A trace through one router and a fleet of timed pods, event by event. It is deterministic."""

import asyncio
import math
import selectors
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

from ...decoder.log import LogError
from .baselines import RULES, Peer
from .figures import Result, of_jobs
from .gateway import Kvfold
from .groups import Layout
from .hybrid_pod import HybridPod
from .pod_model import Cache, Job, Speeds, Step, TimedPod, tokens_needed
from .trace import Request

EVENT_LAG_S = 0.02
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
    speeds: Speeds = Speeds()  # noqa: RUF009 (it is a tuple)
    max_concurrency: int = 0  # requests that the clients have open at once; 0 is no limit
    layouts: tuple[Layout, ...] = ((),)  # which the pods take in turn

    def unmeasured(self, requests: int) -> int:
        return int(self.warmup * requests)


def simulate(
    trace: Sequence[Request],
    policy: str,
    setup: Setup,
    on_finish: Callable[[], None] = lambda: None,
) -> Result:
    for request in trace:
        if (needed := tokens_needed(request)) > setup.cache_tokens:
            raise LogError(
                f"{request.place}: a request needs {needed} tokens of cache,"
                f" and --cache-tokens is {setup.cache_tokens}"
            )
    jobs = [Job(request._replace(arrival=request.arrival / setup.speed)) for request in trace]
    with asyncio.Runner(loop_factory=_SimulatedLoop) as runner:
        runner.run(_play(jobs, policy, setup, on_finish))
    return of_jobs(policy, jobs[setup.unmeasured(len(jobs)) :])


class _SimulatedLoop(asyncio.SelectorEventLoop):
    """An event loop whose clock jumps to the next timer, where another would wait for it."""

    def __init__(self) -> None:
        self._now = 0.0
        self.on_jump: Callable[[float], None] = lambda _: None
        selector = selectors.SelectSelector()
        selector.select = self._jump  # type: ignore[assignment]
        super().__init__(selector)

    def time(self) -> float:
        return self._now

    def _jump(self, seconds: float | None) -> list[object]:
        assert seconds is not None, "a request waits for nothing"
        self._now = math.nextafter(self._now + seconds, math.inf)  # or rounding could stop time
        self.on_jump(self._now)
        return []


async def _play(jobs: list[Job], policy: str, setup: Setup, on_finish: Callable[[], None]) -> None:
    run = _Run(policy, setup, [job.request for job in jobs])
    replies: dict[int | None, asyncio.Task[None]] = {}  # by `reply_id`
    clients = asyncio.Semaphore(setup.max_concurrency or len(jobs))

    def finish(_: object) -> None:
        clients.release()
        on_finish()

    async with asyncio.TaskGroup() as tasks:
        for job in sorted(jobs, key=lambda job: job.request.arrival):
            await asyncio.sleep(job.request.arrival - run.loop.time())
            await clients.acquire()
            if setup.max_concurrency:
                job.request = job.request._replace(arrival=run.loop.time())
            task = tasks.create_task(run.serve(job, replies.pop(job.request.follows, None)))
            task.add_done_callback(finish)
            if job.request.reply_id is not None:
                replies[job.request.reply_id] = task


class _Run:
    def __init__(self, policy: str, setup: Setup, requests: Sequence[Request]) -> None:
        size, self._send_s = requests[0].block_size, setup.speeds.send_s
        tier_blocks = setup.tier_tokens // size
        tiers = [Cache(tier_blocks) if tier_blocks else None for _ in range(setup.pods)]
        pods = [_pod(setup, i, size, tiers[i // setup.pods_per_tier]) for i in range(setup.pods)]
        _warm(pods, requests)
        self._router = Peer(pods, RULES[policy], setup.seed) if policy in RULES else Kvfold(pods)
        self._finished: dict[Job, asyncio.Future[None]] = {}
        self._polled = 0.0
        self.loop = cast(_SimulatedLoop, asyncio.get_running_loop())
        self.loop.on_jump = self._poll

    async def serve(self, job: Job, reply: asyncio.Task[None] | None) -> None:
        if reply and not reply.done():  # a client cannot repeat a reply before it has it
            await reply
            job.request = job.request._replace(arrival=self.loop.time())
        pod = await self._router.acquire(job)
        await asyncio.sleep(self._send_s + SEND_TOKEN_S * job.request.prompt_tokens)
        pod.waiting.append(job)
        if not pod.step:
            self._await_end(pod, pod.begin(self.loop.time()))
        elif pod.step.count > 1:
            pod.interrupt(pod.step, self.loop.time())
            self._await_end(pod, pod.step)
        self._finished[job] = self.loop.create_future()
        await self._finished[job]

    def _poll(self, now: float) -> None:
        if (due := now - now % self._router.poll_s) > self._polled:
            self._polled = due  # nothing has changed since then
            self._router.poll(due)

    def _await_end(self, pod: TimedPod, step: Step | None) -> None:
        if step:
            self.loop.call_at(pod.ends_at(step, step.count), self._end, pod, step)

    def _end(self, pod: TimedPod, step: Step) -> None:
        if pod.step is not step:  # it was cut short
            return
        pod.end(step, self.loop.time())
        if step.events:
            self.loop.call_later(EVENT_LAG_S, step.announce)
        for job in step.first_tokens:
            self._router.first_token(job, pod)
        for job in step.finished:
            self._router.release(job, pod)
            self._finished.pop(job).set_result(None)
        self._await_end(pod, pod.begin(self.loop.time()))


def _pod(setup: Setup, number: int, block_size: int, tier: Cache | None) -> TimedPod:
    given = setup.cache_tokens, block_size, tier, setup.speeds
    layout = setup.layouts[number % len(setup.layouts)]
    return HybridPod(*given, layout) if layout else TimedPod(*given)


def _warm(pods: Sequence[TimedPod], requests: Sequence[Request]) -> None:
    """Cache what was there before the trace began, on the pod that hit it, or else in turn."""
    for number, request in enumerate(request for request in requests if request.warm_blocks):
        pod = pods[(request.served.pod if request.served else number) % len(pods)]
        pod.warm(request.blocks[: request.warm_blocks])
