"""One request's failed attempts: whether it gets another, and whose fault they were.

A failure counts against a pod once another pod has served the same request. So a request that
fails everywhere, or a key that is wrong everywhere, ejects nothing.
"""

import time
from collections.abc import Callable

from .eligibility import engine_of
from .failures import MAYBE_THE_CLIENTS, NOT_A_FAULT, REFUSALS, Failure
from .policy import Target

MOST_ATTEMPTS = 3  # that reach a pod
MOST_HARMFUL = 2  # of those, that a pod worked on: it may be the request that brings pods down


class Attempts:
    def __init__(self, blame: Callable[[Target, Failure], None]) -> None:
        self.tried: list[tuple[Target, Failure]] = []  # those that were followed by another
        self.failed: list[tuple[Target, Failure]] = []  # all whose fault is still open
        self.prefilled_on: Target | None = None
        self._blame = blame

    def may_retry(self, target: Target, failure: Failure) -> bool:
        if failure.kind == "unreachable":  # that pod is now down, so this cannot go on for long
            return True
        kinds = [each.kind for _, each in self.tried if each.kind != "unreachable"] + [failure.kind]
        harmful = sum(kind not in REFUSALS for kind in kinds)
        has_attempts = len(kinds) < MOST_ATTEMPTS and harmful < MOST_HARMFUL
        return has_attempts and engine_of(target).outcomes.may_retry(failure.kind)

    def add(self, target: Target, failure: Failure, *, is_retried: bool) -> None:
        if failure.kind not in MAYBE_THE_CLIENTS:
            engine_of(target).outcomes.note(failure, time.monotonic())
        self.failed.append((target, failure))
        if is_retried:
            self.tried.append((target, failure))
        prefiller = self.prefilled_on
        if failure.kind == "handover" and prefiller and prefiller is not target:
            self.add(prefiller, failure, is_retried=False)  # either end may be at fault

    def served_by(self, serving: Target) -> None:
        for target, failure in self.failed:
            if failure.kind in MAYBE_THE_CLIENTS:
                engine_of(target).outcomes.note(failure, time.monotonic())
            is_shown_up = target is not serving or failure.kind == "handover"
            if is_shown_up and failure.kind not in NOT_A_FAULT:
                self._blame(target, failure)
        self.failed.clear()

    def none_served(self) -> None:
        for target, failure in self.tried:
            engine_of(target).outcomes.wasted_retry(failure.kind)
