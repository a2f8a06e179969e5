"""Testing an engine that has fallen silent, and acting on the result."""

import asyncio
import logging
import time
from collections.abc import Callable

from ..engines.client import EngineClient, NoAnswer, PodError
from ..engines.failures import Failure
from ..scheduling.scheduler import Target
from .eligibility import engine_of
from .pod import Pod

log = logging.getLogger(__name__)

TEST_S = 8.0  # for an engine to pass a test
STALLED = Failure("stalled", "its engine made no progress")


class Stalls:
    """One pod's."""

    def __init__(self, pod: Pod, inquiry: Callable[[], EngineClient]) -> None:
        self._pod, self._inquiry = pod, inquiry
        self.tests: dict[int, asyncio.Task[None]] = {}  # under way, by rank

    def tick(self, now: float) -> bool:
        """Starts the tests that are due, and says whether any engine is in doubt."""
        pod, is_in_doubt = self._pod, False
        for rank, target in pod.targets.items():
            engine = pod.engines[rank]
            progress = engine.progress
            was_silent, was_stalled = progress.is_silent, progress.is_stalled
            is_due = progress.tick(now, target.speed)
            is_in_doubt |= progress.is_in_doubt(now)
            if (was_silent, was_stalled) != (progress.is_silent, progress.is_stalled):
                pod.on_change()
            if progress.is_stalled and not was_stalled:
                log.warning("pod %s: its engine has stalled", pod.name)
                engine.outcomes.note(STALLED, now)
            elif was_stalled and not progress.is_stalled:
                log.info("pod %s: its engine runs again", pod.name)
            if progress.is_stalled:  # another pod may have come since the verdict
                progress.move_requests(STALLED, now)
            elif progress.open:
                progress.move_stuck_streams(now)
            if is_due and pod.healthy and not engine.is_asleep and rank not in self.tests:
                self.tests[rank] = asyncio.create_task(self._test(target))
        return is_in_doubt

    async def _test(self, target: Target) -> None:
        engine = engine_of(target)
        try:
            if not await self._fails(target):
                engine.progress.has_advanced = True
            elif not engine.is_asleep:
                engine.progress.fail_test(time.monotonic())
                self._pod.on_change()
        except PodError:  # its health checks will show that, unless it is kvfold's own trouble
            pass
        finally:
            del self.tests[target.dp_rank]

    async def _fails(self, target: Target) -> bool:
        """False too if the pod cannot be tested, as when it refuses kvfold's key."""
        inquiry, rank = self._inquiry(), self._pod.rank_header(target.dp_rank)
        try:
            if await inquiry.runs_its_model(target.model, rank, TEST_S):
                return False
            has_hung = False
        except NoAnswer:
            has_hung = True
        try:  # unlike a request, this does not wait in the engine's queue
            return {200: False, 503: True}.get(await inquiry.health_generate(TEST_S), has_hung)
        except NoAnswer:
            return True
