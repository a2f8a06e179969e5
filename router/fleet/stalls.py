"""Testing an engine that has fallen silent, and acting on the result."""

import asyncio
import logging
import time
from collections.abc import Callable

from ..engines.client import EngineClient, NoAnswer, PodError
from ..engines.failures import Failure
from .pod import Engine, Pod

log = logging.getLogger(__name__)

TEST_S = 8.0  # for an engine to pass a test
STALLED = Failure("stalled", "its engine made no progress")


class Stalls:
    """Watches the engines of one pod."""

    def __init__(self, pod: Pod, client: Callable[[], EngineClient]) -> None:
        self._pod, self._client = pod, client
        self.tests: dict[int, asyncio.Task[None]] = {}  # under way, by rank

    def tick(self, now: float) -> bool:
        """Start the tests that are due, and return whether any engine is suspect."""
        pod, is_suspect = self._pod, False
        for rank, engine in pod.engines.items():
            progress = engine.progress
            was_silent, was_stalled = progress.is_silent, progress.is_stalled
            is_due = progress.tick(now, engine.speed)
            is_suspect |= progress.is_suspect(now)
            if (was_silent, was_stalled) != (progress.is_silent, progress.is_stalled):
                pod.on_change()
            if progress.is_stalled and not was_stalled:
                log.warning("pod %s: its engine has stalled", pod.name)
                engine.failure_stats.note(STALLED, now)
            elif was_stalled and not progress.is_stalled:
                log.info("pod %s: its engine runs again", pod.name)
            if progress.is_stalled:  # another pod may have come since the verdict
                progress.move_requests(STALLED, now)
            elif progress.open:
                progress.move_stuck_streams(now)
            if is_due and pod.healthy and not engine.is_asleep and rank not in self.tests:
                self.tests[rank] = asyncio.create_task(self._test(engine))
        return is_suspect

    async def _test(self, engine: Engine) -> None:
        try:
            if not await self._fails(engine):
                engine.progress.has_advanced = True
            elif not engine.is_asleep:
                engine.progress.fail_test(time.monotonic())
                self._pod.on_change()
        except PodError:  # its health checks will show that, unless it is kvfold's own trouble
            pass
        finally:
            del self.tests[engine.dp_rank]

    async def _fails(self, engine: Engine) -> bool:
        """Whether it fails the test. One that cannot be tested, as for lack of a key, passes."""
        client, rank = self._client(), self._pod.rank_header(engine.dp_rank)
        try:
            if await client.runs_its_model(engine.model, rank, TEST_S):
                return False
            has_hung = False
        except NoAnswer:
            has_hung = True
        try:  # unlike a request, this does not wait in the engine's queue
            return {200: False, 503: True}.get(await client.health_generate(TEST_S), has_hung)
        except NoAnswer:
            return True
