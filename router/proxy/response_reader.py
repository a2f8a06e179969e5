"""What one pod's reply shows in passing: its first token, its id, its usage and its failure."""

import time
from collections import deque
from collections.abc import Callable

from ...decoder.records import Routed
from ...indexer.service.accuracy import AccuracyCheck
from ..engines.failures import MAYBE_THE_CLIENTS, Failure, failure_in
from ..engines.usage import UsageReader, shows_a_token
from ..fleet.eligibility import engine_of
from ..fleet.progress import NO_PROGRESS, UNKNOWN_WORK, UNLIMITED_REPLY_TOKENS
from ..fleet.response_owners import Owner
from ..net import relay
from ..net.buffers import FREE_BYTES
from ..net.upstream import Headers
from ..routing.router import Routing
from ..scheduling.scheduler import Candidate, QueuedRequest
from ..telemetry.telemetry import warn

LAST_CHUNKS = 4  # only a usage and [DONE] follow the error that ends a stream
OF_UNKNOWN_LENGTH = ("multimodal", "previous_response", "too_large", "unsupported")
COMMENT = ord(":")  # starts a stream's keep-alive, which is no sign of progress


class Witness:
    """Made as soon as the request is booked, before the index moves on, and closed once."""

    def __init__(self, routing: Routing, ticket: QueuedRequest, offer: Candidate) -> None:
        gateway, job, target = routing.gateway, routing.job, offer.target
        self._gateway, self._job, self._decision = gateway, job, routing.decision
        self._routing, self._ticket, self._target, self._pod = routing, ticket, target, target.owner
        self._health, self._engine = self._pod.health, engine_of(target)
        self.status = 0  # until the reply begins for the client
        self.was_abandoned = False  # by its client
        self.usage = UsageReader()
        self.rank_header = self._pod.rank_header(target.dp_rank)
        self._is_routine = False  # only its usage is still looked for
        self._has_failed = False
        self._last_chunks: deque[bytes] = deque(maxlen=LAST_CHUNKS)

        self.sent_at, self.work, self.has_token = time.monotonic(), offer.cost.prefill, False
        if job.rendering.error and job.rendering.error.reason in OF_UNKNOWN_LENGTH:
            self.work = UNKNOWN_WORK
        tokens = UNLIMITED_REPLY_TOKENS if job.reply_tokens is None else job.reply_tokens
        # A response's stream shows nothing of hidden reasoning, or of a tool call in the making.
        self.unseen_tokens = 0 if job.streams and job.api not in (None, "responses") else tokens
        self._cached, self._progress = offer.hit_tokens, self._engine.progress
        self._engine.outcomes.attempted()
        if job.uses_engine:
            self._progress.open.add(self)

        self._watch_for_id: Callable[[bytes], bool] | None = None
        if job.api == "responses" and not self._pod.only_prefills:
            home = Owner(target.name, target.dp_rank)
            self._watch_for_id = gateway.homes.watcher(home, job.chosen_id)
        prompts = job.rendering.prompts
        # After a hand-over, `cached_tokens` counts what was transferred.
        self._reports_hit = job.reports_hit and not job.handed_over
        self._was_handed_over = bool(job.handed_over)
        hit = offer.hit_tokens if len(prompts) == 1 and not job.handed_over else None
        self._audit = (self._pod.audits.get(target.dp_rank) if job.api else None) or AccuracyCheck(
            ""
        )
        # Earlier releases of vLLM choose the rank of a response themselves.
        may_stray = job.api == "responses" and self.rank_header is not None
        predicted = hit if self._reports_hit and not may_stray else None
        sample = job.body[:: 1 + len(job.body) // FREE_BYTES]  # a large body may be dropped
        self._case = self._audit.open(sample, prompts, ticket.prompt_tokens, predicted, job.path)
        self._query_ids: list[str] = []
        if gateway.monitor.recorder:
            about = self._decision.id, target.model, prompts
            routed = Routed(target.name, target.dp_rank, hit)
            self._query_ids = gateway.monitor.record_queries(*about, routed)

    def begin(self, status: int, failure: Failure | None = None) -> None:
        """This is the reply that the client gets. Any `failure` of it has been noted."""
        self.status, self._has_failed = status, failure is not None
        if status == 404:  # perhaps for an adapter that it has unloaded
            self._pod.describe_again()
        if failure and status < 300:
            self._decision.error = _error_in_stream(failure)
        elif status < 300 and self._routing.attempts.failed and not self._pod.only_prefills:
            for target, earlier in self._routing.attempts.served_by(self._target):
                self._routing.blame(target, earlier, is_proven=True)

    def fail(self, failure: Failure, error: str | None = None) -> None:
        """Count a failure for which no other pod can be tried. `error` is for the decision."""
        self._decision.error = error or self._decision.error
        if not self._has_failed:
            self._has_failed = True
            warn(self._decision, f"pod {self._pod.name}: {failure.cause}")
            self._engine.outcomes.note(failure, time.monotonic())
            self._engine.outcomes.failed()
            self._routing.blame(self._target, failure, is_proven=False)

    def headers(self) -> Headers:
        """That kvfold adds to the reply. A refusal says nothing of what others have asked."""
        decision = self._decision
        headers = [(b"x-kvfold-request-id", decision.id.encode())]
        if self.status in (401, 403) or self._job.is_preflight:
            return headers
        headers.append((b"x-kvfold-pod", relay.quoted(self._pod.name, ":/[]@")))
        if self.status < 300 and not self._has_failed:
            headers.append((b"x-kvfold-hit-tokens", b"%d" % decision.predicted_tokens))
        if self._was_handed_over:
            headers.append((b"x-kvfold-prefill-pod", relay.quoted(decision.prefill_pod, ":/[]@")))
        return headers

    def on_chunk(self, chunk: bytes) -> None:
        self._health.was_heard = True
        self.usage.feed(self.status, chunk)
        self._last_chunks.append(chunk)
        if self._is_routine:
            if chunk and chunk[0] != COMMENT:
                self._progress.has_advanced = True
            return
        self._on_body()
        if self.status >= 300 or self._has_failed or not self._job.uses_engine:
            return
        if self._watch_for_id and self._watch_for_id(chunk):
            self._watch_for_id = None
        if not self.has_token:
            streams = self._job.streams and not self._pod.only_prefills
            if not chunk or (streams and not shows_a_token(chunk, self._job.api)):
                return
            self.has_token, self._progress.has_advanced = True, True
            if streams and self._decision.ttft_s is None:
                self._decision.ttft_s = time.monotonic() - self._job.received_at
                self._gateway.dispatcher.first_token(self._ticket)
        self._is_routine = self._watch_for_id is None

    def prefill_has_advanced(self) -> bool:
        before, cache, ticket = self._cached, self._target.cache, self._ticket
        if cache and ticket.prompts:
            ticket.look_up(self._gateway.index, [self._target])
            self._cached = max(before, ticket.hits[cache].hit_tokens if cache in ticket.hits else 0)
        return self._cached > before

    def move(self, failure: Failure, *, may_fail: bool = True) -> None:
        """Only the one who carries a request's bytes can move it."""

    def close(self) -> None:
        self._judge()
        decision, rendering = self._decision, self._job.rendering
        usage = None if self._has_failed else self.usage.usage()
        cached = self._audit.close(self._case, usage, time.monotonic())
        cached = cached if self._reports_hit and len(rendering.prompts) < 2 else None
        decision.status = self.status or None
        if not self._was_handed_over:
            decision.delivered_tokens = cached
        if usage and usage.prompt_tokens and self._reports_hit:
            decision.prompt_tokens = usage.prompt_tokens
            self._gateway.renderer.confirm(rendering, usage.prompt_tokens)
        if self._query_ids:
            self._gateway.monitor.record_results(self._query_ids, decision, usage, cached)

    def _judge(self) -> None:
        self._progress.open.discard(self)
        if self._has_failed or self.status >= 300 or not self._job.uses_engine:
            return
        if failure := failure_in(b"".join(self._last_chunks), is_stream=self._job.streams):
            if failure.kind in MAYBE_THE_CLIENTS:
                self._has_failed, self._decision.error = True, _error_in_stream(failure)
            else:
                self.fail(failure, _error_in_stream(failure))
        elif self.has_token:
            self._engine.outcomes.served()
        elif self.was_abandoned and self._progress.abandon(self, time.monotonic()):
            self.fail(NO_PROGRESS)

    def _on_body(self) -> None:
        """Some of the body has come."""


def _error_in_stream(failure: Failure) -> str:
    return "refused_in_stream" if failure.kind in MAYBE_THE_CLIENTS else "failed_in_stream"
