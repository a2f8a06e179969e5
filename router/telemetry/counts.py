"""What a gateway keeps of all its requests, for the dashboard and the metrics."""

import time
from collections.abc import Sequence

from ...config import Settings
from ...indexer import Prompt
from .decisions import Decision, DecisionLog
from .kept_prompts import KeptPrompts
from .metrics import RequestMetrics
from .token_classes import SeenPrompts


class Counts:
    def __init__(self, settings: Settings) -> None:
        self.log = DecisionLog()
        self.open = self.log.open
        self.metrics = RequestMetrics()
        self.prompts = KeptPrompts()
        self._seen = SeenPrompts()
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        self._counts_usage = settings.counts_usage()

    def note_prompts(self, number: int, model: str, prompts: Sequence[Prompt], step: int) -> int:
        """Remember a request's prompts. Return how many of their tokens an earlier one had."""
        self.prompts.add(number, prompts[0])
        return self._seen.note(model, prompts, step)

    def add(self, decision: Decision, could_hit: bool) -> None:
        """Count a finished request. Hit rates take it if it `could_hit` and was served."""
        status, log = decision.outcome(), self.log
        is_counted = could_hit and status is not None and 200 <= status < 300
        self.open.pop(decision.number, None)
        log.decisions.append(decision)
        self.metrics.count(decision, status, is_counted)
        if is_counted:
            log.add_served(decision, time.time())
        elif status and status >= 400:
            log.add_error(status, time.time())
        if self._counts_usage:
            self.metrics.usage.count(decision)

    def count_retry(self, kind: str) -> None:
        self.metrics.retries[kind] += 1
