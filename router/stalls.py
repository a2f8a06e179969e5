"""Testing an engine that has fallen silent, and acting on the result."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable

from .discovery import Inquiry, NoAnswer, OwnTrouble, PodError
from .eligibility import engine_of
from .failures import Failure
from .pod import Pod
from .policy import Target
from .progress import Test

log = logging.getLogger(__name__)

TEST_S = 8.0  # for an engine to pass a test
STALLED = Failure("stalled", "its engine made no progress")


class Stalls:
    """One pod's. `blame` counts a failure towards a target's ejection."""

    def __init__(
        self, pod: Pod, inquiry: Callable[[], Inquiry], blame: Callable[[Target, Failure], None]
    ) -> None:
        self._pod, self._inquiry, self._blame = pod, inquiry, blame
        self.tests: dict[int, asyncio.Task[None]] = {}  # under way, by rank

    def tick(self, now: float) -> bool:
        """Starts the tests that are due, and says whether any engine is in doubt."""
        pod, is_in_doubt = self._pod, False
        for rank, target in pod.targets.items():
            engine = pod.engines[rank]
            was_stalled = engine.progress.is_stalled
            test = engine.progress.tick(now, target.speed)
            is_in_doubt |= engine.progress.is_in_doubt(now)
            if engine.progress.is_stalled:  # another pod may have come since the verdict
                engine.progress.move_requests(STALLED)
            elif was_stalled:
                log.info("pod %s: its engine runs again", pod.name)
                pod.on_change()
            if test and pod.healthy and not engine.is_asleep and rank not in self.tests:
                self.tests[rank] = asyncio.create_task(self._test(target, test))
        return is_in_doubt

    async def _test(self, target: Target, test: Test) -> None:
        try:
            with contextlib.suppress(OwnTrouble):
                self._conclude(target, test, await self._passes(target, test))
        finally:
            del self.tests[target.dp_rank]

    async def _passes(self, target: Target, test: Test) -> bool | None:
        """None if the pod cannot be tested, as when it refuses kvfold's key."""
        inquiry, rank = self._inquiry(), self._pod.rank_header(target.dp_rank)
        try:
            if test == "one_token" and await inquiry.makes_a_token(target.model, rank, TEST_S):
                return True
            status = await inquiry.health_generate(TEST_S)
        except NoAnswer:
            return False
        except OwnTrouble:
            raise
        except PodError:  # its health checks will show that
            return None
        return {200: True, 503: False}.get(status)

    def _conclude(self, target: Target, test: Test, passes: bool | None) -> None:
        engine, now = engine_of(target), time.monotonic()
        progress = engine.progress
        if progress.has_advanced or not progress.is_in_doubt(now):
            return
        if passes is False:
            if not (progress.is_stalled or engine.is_asleep):
                log.warning("pod %s: its engine has stalled", self._pod.name)
                progress.is_stalled = True
                engine.outcomes.note(STALLED, now)
                self._pod.on_change()
        elif test == "health_generate":
            progress.excuse(now)
        else:
            for _ in range(0 if passes else min(progress.abandoned, 10)):  # the only evidence
                engine.outcomes.note(STALLED, now)
                self._blame(target, STALLED)
            progress.has_advanced = True
