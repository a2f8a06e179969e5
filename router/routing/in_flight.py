"""One attempt while an engine has it, as the engine's health checks and the index see it."""

import time
from collections.abc import Callable
from functools import cached_property

from ...cext.cost.load import work
from ...indexer.service.accuracy import Prediction, Query
from ...indexer.service.indexer import Indexer, Reply
from ..engines.failures import Failure
from ..fleet.pod import Engine
from ..fleet.progress import NO_PROGRESS, UNKNOWN_WORK, UNLIMITED_REPLY_TOKENS
from ..scheduling.constants import ATTENTION_TOKENS
from ..scheduling.costs import Candidate
from ..scheduling.scheduler import QueuedRequest
from ..telemetry.telemetry import warn
from .attempts import Attempts
from .claims import used_by
from .messages import Abort, Outcome
from .queue import Queue

FROZEN = Failure("stalled", "it is frozen")


class InFlight:
    """Create it right after the choice, so that it keeps the prediction as the index made it."""

    def __init__(
        self,
        attempts: Attempts,
        queue: Queue,
        queued: QueuedRequest,
        chosen: Candidate,
        indexer: Indexer,
        on_abort: Callable[[Abort], None],
    ) -> None:
        request = attempts.request
        engine: Engine = chosen.target
        pod = engine.pod
        self.attempts, self.queue, self.queued = attempts, queue, queued
        self.engine, self.health, self.progress = engine, pod.health, engine.progress
        self.rank_header = pod.rank_header(engine.dp_rank)
        self._indexer, self._on_abort, self._followed = indexer, on_abort, engine.followed
        self._chosen, self._cached = chosen, chosen.hit_tokens
        self.sent_at, self.has_token = time.monotonic(), False

        engine.failure_stats.attempted()
        self.health.aborts.add(self._abort_as_frozen)
        if request.uses_engine:
            self.progress.open.add(self)
        self._prediction: Prediction | None = None
        if request.api:
            self._prediction = indexer.expect(self._followed, self._query(), request.request_id)

    # `Progress` reads these two only of a request that is late.

    @cached_property
    def work(self) -> float:
        if self.attempts.request.may_be_longer:
            return UNKNOWN_WORK
        if_load_fails = work(self.queued.gpu_hit, self._chosen.hit_tokens, ATTENTION_TOKENS)
        return self._chosen.cost.prefill + if_load_fails

    @cached_property
    def unseen_tokens(self) -> int:
        request = self.attempts.request
        # A response's stream shows nothing of hidden reasoning, or of a tool call in the making.
        if request.streams and request.api not in (None, "responses"):
            return 0
        return UNLIMITED_REPLY_TOKENS if request.reply_tokens is None else request.reply_tokens

    def prefill_has_advanced(self) -> bool:
        before = self._cached
        if self.engine.cache and self.queued.prompts:
            self._cached = max(before, self.queued.cached_so_far(self._indexer.lookup))
        return self._cached > before

    def move(self, failure: Failure, *, may_fail: bool = True) -> None:
        may_move = self.attempts.has_other if may_fail else self.attempts.may_retry
        if self.attempts.request.stage == "prefill" or may_move(self.engine, failure):
            self._on_abort(Abort(self.attempts.request.number, failure, not may_fail))

    def fail(self, failure: Failure) -> None:
        self.engine.failure_stats.note(failure, time.monotonic())
        self.engine.failure_stats.failed()
        self.attempts.blame(self.engine, failure, is_proven=False)

    def end(self, outcome: Outcome) -> None:
        try:
            hit = self._report(outcome)
            if self.queued.claim:
                self.queue.settle(self.queued, used_by(outcome, hit))
        finally:
            self.queue.finish(self.queued)

    def _report(self, outcome: Outcome) -> int | None:
        """Return the engine's hit, if it is known."""
        request, usage, now = self.attempts.request, outcome.usage, time.monotonic()
        self.health.aborts.discard(self._abort_as_frozen)
        self.progress.open.discard(self)
        if outcome.is_sound and request.uses_engine:
            if outcome.has_token:
                self.engine.failure_stats.served()
            elif outcome.was_abandoned and self.progress.abandon(self, now):
                said, usage = f"pod {self.engine.name}: {NO_PROGRESS.cause}", None
                warn(request.request_id, request.trace_id, said)
                self.fail(NO_PROGRESS)
        if not self._prediction:
            return None
        counts, reply = usage and usage[:2], None
        if self._prediction.record_ids:
            reply = Reply(self.queued.queued_s, outcome.ttft_s, *(usage[2:] if usage else ()))
        return self._indexer.report(self._followed, self._prediction, counts, now, reply)

    def _query(self) -> Query:
        request = self.attempts.request
        prompts, is_decode = request.prompts, request.stage == "decode"
        # After a prefill elsewhere, `cached_tokens` counts what was transferred.
        reports_hit = request.reports_hit and not is_decode and len(prompts) < 2
        # Earlier releases of vLLM choose the rank of a response themselves.
        rank_may_differ = request.api == "responses" and self.rank_header is not None
        hit = self._cached if reports_hit and prompts and not rank_may_differ else None
        length, name = self.queued.prompt_tokens, request.conversation
        return Query(prompts, length, hit, reports_hit, request.path, name, is_decode)

    def _abort_as_frozen(self) -> None:
        self._on_abort(Abort(self.attempts.request.number, FROZEN))
