"""One request's failed attempts: whether it gets another, and whose fault they were.

A failure counts against a pod once another pod has served the same request. So a request that
fails everywhere, or a key that is wrong everywhere, ejects nothing.
"""

import asyncio
import random
import time

from ..engines.failures import DISPLACING, MAYBE_THE_CLIENTS, NOT_A_FAULT, REFUSALS, Failure
from ..fleet.eligibility import engine_of
from ..scheduling.scheduler import Target

MAX_ATTEMPTS = 3  # that reach a pod
MAX_HARMFUL = 2  # of those, that a pod worked on: it may be the request that brings pods down
BUSY_PAUSE_S = (0.2, 1.5)  # before a displaced request is offered to busy pods again


class Attempts:
    def __init__(self) -> None:
        self.tried: list[tuple[Target, Failure]] = []  # those that were followed by another
        self.failed: list[tuple[Target, Failure]] = []  # all whose fault is still open
        self.prefilled_on: Target | None = None
        self.pause_s = 0.0  # before the next attempt
        self._displaced_at = float("-inf")

    def may_retry(self, target: Target, failure: Failure) -> bool:
        if failure.kind == "unreachable":  # that pod is now down, so this cannot go on for long
            return True
        kinds = [each.kind for _, each in self.tried if each.kind != "unreachable"] + [failure.kind]
        harmful = sum(kind not in REFUSALS for kind in kinds)
        has_attempts = len(kinds) < MAX_ATTEMPTS and harmful < MAX_HARMFUL
        return has_attempts and engine_of(target).outcomes.may_retry(failure.kind)

    def add(self, target: Target, failure: Failure, *, is_retried: bool) -> None:
        engine_of(target).outcomes.failed()
        if failure.kind not in MAYBE_THE_CLIENTS:
            engine_of(target).outcomes.note(failure, time.monotonic())
        self.failed.append((target, failure))
        if is_retried:
            self.tried.append((target, failure))
            if failure.kind in DISPLACING:
                self._displaced_at = time.monotonic()
        prefiller = self.prefilled_on
        if failure.kind == "handover" and prefiller and prefiller is not target:
            self.add(prefiller, failure, is_retried=False)  # either end may be at fault

    def wait_for_room(self, most_s: float) -> bool:
        """After the last busy pod: True if it was displaced that recently, and so tries again."""
        if time.monotonic() >= self._displaced_at + most_s:
            return False
        self.tried = [each for each in self.tried if each[1].kind != "busy"]
        self.failed = [each for each in self.failed if each[1].kind != "busy"]
        self.pause_s = random.uniform(*BUSY_PAUSE_S)
        return True

    async def pause(self) -> None:
        if pause_s := self.pause_s:
            self.pause_s = 0.0
            await asyncio.sleep(pause_s)

    def served_by(self, serving: Target) -> list[tuple[Target, Failure]]:
        """Gives the failures that are now shown to be their pods' fault."""
        failed, self.failed = self.failed, []
        for target, failure in failed:
            if failure.kind in MAYBE_THE_CLIENTS:
                engine_of(target).outcomes.note(failure, time.monotonic())
        return [
            (target, failure)
            for target, failure in failed
            if target is not serving or failure.kind == "handover"
            if failure.kind not in NOT_A_FAULT
        ]

    def none_served(self) -> None:
        """A client's invalid requests must not use up the retries of others."""
        for target, failure in self.tried:
            if failure.kind not in NOT_A_FAULT:
                engine_of(target).outcomes.wasted_retry(failure.kind)
