"""The set of pods, and which of them serve a model."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable
from typing import NamedTuple

import aiohttp

from ..config import PodConfig
from ..indexer import Keeper, PrefixIndex, Subscriber
from .errors import ApiError
from .pod import Pod
from .policy import Target

FIRST_PROBE_WAIT_S = 1.0


class Candidates(NamedTuple):
    """The pods that know a request's `model`, and the adapter that it names, if any."""

    pods: list[Pod]
    lora_name: str | None


class Fleet:
    def __init__(
        self,
        index: PrefixIndex,
        session: aiohttp.ClientSession,
        on_described: Callable[[Pod], None],
        keeper: Keeper | None = None,
    ) -> None:
        self.pods: dict[str, Pod] = {}
        self._index = index
        self._session = session
        self._on_described = on_described
        self._subscriber = Subscriber(index)
        self._keeper = keeper
        if keeper:
            keeper.start(self._subscriber)
        self._watchers: dict[str, asyncio.Task[None]] = {}

    def add(self, config: PodConfig) -> Pod:
        if config.name in self.pods:
            raise ApiError(409, f"there is already a pod named {config.name!r}; delete it first")
        pod = self.pods[config.name] = Pod(config, self._index, self._subscriber, self._keeper)
        if config.url:
            watching = pod.watch(self._session, config.url, self._on_described)
            self._watchers[pod.name] = asyncio.create_task(watching)
        else:
            self._on_described(pod)
            pod.probed.set()
        return pod

    def remove(self, name: str) -> None:
        """Requests in flight there carry on."""
        if name not in self.pods:
            raise ApiError(404, f"there is no pod named {name!r}")
        if watcher := self._watchers.pop(name, None):
            watcher.cancel()
        self.pods.pop(name).close()

    async def close(self) -> None:
        for watcher in self._watchers.values():
            watcher.cancel()
        await asyncio.gather(*self._watchers.values(), return_exceptions=True)
        if self._keeper:
            await asyncio.to_thread(self._keeper.close)
        self._subscriber.close()

    def serving(self, name: object) -> Candidates:
        """`name` is a body's `model`. As with vLLM, it may be left out where there is but one."""
        if not isinstance(name, str | None):
            raise ApiError(400, "`model` must be a string")
        models = sorted({pod.model for pod in self.pods.values() if pod.model}) if not name else []
        if len(models) > 1:
            raise ApiError(400, f"`model` is needed, as there are several: {', '.join(models)}")
        name = name or next(iter(models), "")
        pods = [pod for pod in self.pods.values() if name in pod.cards]
        if pods:
            return Candidates(pods, name if pods[0].cards[name].parent else None)
        if not any(pod.healthy for pod in self.pods.values()):
            raise no_healthy_pod()
        unknown = sum(pod.model is None for pod in self.pods.values())
        note = f"; {unknown} of the pods have yet to say what they serve" if unknown else ""
        raise ApiError(404, f"no pod serves the model {name[:200]!r}{note}", "model_not_found")

    def is_current(self, pod: Pod) -> bool:
        return self.pods.get(pod.name) is pod


def no_healthy_pod() -> ApiError:
    return ApiError(503, "no healthy pod can take this; GET /kv/v1/pods says why", "no_healthy_pod")


def targets_of(pods: Iterable[Pod]) -> dict[Target, Pod]:
    return {target: pod for pod in pods for target in pod.targets.values()}


async def await_first_probes(pods: Iterable[Pod]) -> None:
    """Briefly, so that a pod which is up is usable at once, and one that hangs delays nobody."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(FIRST_PROBE_WAIT_S):
            for pod in list(pods):
                await pod.probed.wait()
