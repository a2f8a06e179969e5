"""What one pod's reply shows in passing: its first token, its id and its usage."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from ..decoder.records import Routed
from . import proxy
from .audit import Audit
from .homes import Home
from .policy import Offer, Ticket
from .routing import Routing
from .upstream import Headers
from .usage import UsageReader, shows_a_token


class _Source(Protocol):
    status: int  # 0 until it is known


@dataclass
class Status:
    status: int = 0


_NO_REPLY = Status()


class Witness:
    """Made as soon as the request is booked, before the index moves on, and closed once."""

    def __init__(self, routing: Routing, ticket: Ticket, offer: Offer) -> None:
        gateway, job, target = routing.gateway, routing.job, offer.target
        self._gateway, self._job, self._decision = gateway, job, routing.decision
        self._ticket, self._pod = ticket, target.owner
        self._health = self._pod.health
        self.source: _Source = _NO_REPLY
        self.usage = UsageReader()
        self.rank_header = self._pod.rank_header(target.dp_rank)
        self._is_routine = False  # only its usage is still looked for
        self._watch_for_id: Callable[[bytes], bool] | None = None
        if job.api == "responses" and not self._pod.only_prefills:
            home = Home(target.name, target.dp_rank)
            self._watch_for_id = gateway.homes.watcher(home, job.chosen_id)
        prompts = job.rendering.prompts
        # After a hand-over, `cached_tokens` counts what was transferred.
        self._reports_hit = job.reports_hit and not job.handed_over
        hit = offer.hit_tokens if len(prompts) == 1 and not job.handed_over else None
        self._audit = (self._pod.audits.get(target.dp_rank) if job.api else None) or Audit("")
        # Earlier releases of vLLM choose the rank of a response themselves.
        may_stray = job.api == "responses" and self.rank_header is not None
        predicted = hit if self._reports_hit and not may_stray else None
        self._case = self._audit.open(job.body, prompts, ticket.prompt_tokens, predicted, job.api)
        self._query_ids: list[str] = []
        if gateway.monitor.recorder:
            about = self._decision.id, target.model, prompts
            routed = Routed(target.name, target.dp_rank, hit)
            self._query_ids = gateway.monitor.record_queries(*about, routed)

    def headers(self) -> Headers:
        """That kvfold adds to the reply."""
        decision = self._decision
        headers = [
            (b"x-kvfold-pod", proxy.quoted(self._pod.name, ":/[]@")),
            (b"x-kvfold-hit-tokens", b"%d" % decision.predicted_tokens),
            (b"x-kvfold-request-id", decision.id.encode()),
        ]
        if self._job.handed_over:
            headers.append((b"x-kvfold-prefill-pod", proxy.quoted(decision.prefill_pod, ":/[]@")))
        return headers

    def on_chunk(self, chunk: bytes) -> None:
        self._health.was_heard = True
        self.usage.feed(self.source.status, chunk)
        if self._is_routine:
            return
        self._on_body()
        if self.source.status >= 300:
            return
        if self._watch_for_id and self._watch_for_id(chunk):
            self._watch_for_id = None
        if self._job.streams and self._decision.ttft_s is None and not self._pod.only_prefills:
            if shows_a_token(chunk, self._job.api):
                self._decision.ttft_s = time.monotonic() - self._job.received_at
                self._gateway.dispatcher.first_token(self._ticket)
        else:
            self._is_routine = self._watch_for_id is None

    def close(self) -> None:
        decision, rendering, usage = self._decision, self._job.rendering, self.usage.usage()
        cached = self._audit.close(self._case, usage, time.monotonic())
        cached = cached if self._reports_hit and len(rendering.prompts) < 2 else None
        decision.status = self.source.status or None
        if not self._job.handed_over:
            decision.delivered_tokens = cached
        if usage and usage.prompt_tokens and self._reports_hit:
            decision.prompt_tokens = usage.prompt_tokens
            self._gateway.renderer.confirm(rendering, usage.prompt_tokens)
        if self._query_ids:
            self._gateway.monitor.record_results(self._query_ids, decision, usage, cached)

    def _on_body(self) -> None:
        """Some of the body has come."""
