"""One request's choice of pods, whoever then carries its bytes."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..engines.failures import Failure
from ..fleet.eligibility import eligible
from ..fleet.fleet import no_healthy_pod
from ..fleet.pod import Pod
from ..net.errors import ApiError
from ..proxy.request import Job
from ..scheduling.scheduler import Candidate, QueuedRequest, Target
from ..telemetry.decisions import Decision, Why
from ..telemetry.telemetry import warn
from .attempts import Attempts

if TYPE_CHECKING:
    from ..app.gateway import Gateway

CLIENT_LEFT = 499  # as nginx logs it


class Routing:
    """A block, at whose end the request is counted."""

    def __init__(self, gateway: "Gateway", decision: Decision) -> None:
        self.gateway, self.decision = gateway, decision
        self.job = Job()
        self.attempts = Attempts()
        self.is_allowed: Callable[[Pod], bool] | None = None

    def __enter__(self) -> "Routing":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        decision = self.decision
        if isinstance(error, ApiError):
            decision.status, decision.error = error.status, error.code
            error.request_id = decision.id
        elif isinstance(error, Exception):
            decision.status, decision.error = 500, "internal"
        if self.attempts.failed and decision.status:
            self.attempts.none_served()
        decision.status = decision.status or CLIENT_LEFT
        if decision.model is None and self.job.model:  # it may have been held, to no avail
            pods = self.gateway.fleet.roster(self.job.model).pods
            decision.model = pods[0].model if pods else None
        self.gateway.monitor.conclude(decision, could_hit=self.job.api is not None)

    def ticket(self, targets: Callable[[], list[Target]] | None = None) -> QueuedRequest:
        """After a hand-over, it goes by load alone."""
        job = self.job
        if job.handed_over:
            return QueuedRequest((), self.targets, self.decision.prompt_tokens, may_wait=False)
        prompts, length = job.rendering.prompts, job.guessed_tokens
        if job.skips_cache and prompts:
            length = sum(len(prompt.tokens) for prompt in prompts)
            prompts = ()
        return QueuedRequest(
            prompts,
            targets or self.targets,
            guessed_tokens=length,
            conversation=job.rendering.conversation,
            priority=job.priority,
            streams=job.streams,
            may_wait=job.api is not None and not self.attempts.tried,
        )

    async def book(self, ticket: QueuedRequest) -> Candidate:
        """However this ends, `finish` must follow."""
        if (offer := await self.gateway.dispatcher.book(ticket)) is None:
            raise no_healthy_pod()
        decision, target = self.decision, offer.target
        decision.model, decision.pod, decision.dp_rank = target.model, target.name, target.dp_rank
        if self.job.handed_over:
            self.gateway.dispatcher.first_token(ticket)  # it has no prefill to do
        else:
            self._explain(ticket, offer)
        return offer

    def finish(self, ticket: QueuedRequest) -> None:
        self.decision.hold_s += ticket.held_s
        self.gateway.dispatcher.finish(ticket)

    def targets(self) -> list[Target]:
        job, tried = self.job, self.attempts.tried
        is_limited = job.home or tried or job.pods or job.refusing or self.is_allowed
        if job.model is not None and not is_limited:
            roster = self.gateway.fleet.roster(job.model)
            if job.context <= roster.least_context:
                return roster.eligible
        return self._targets_after(tried)

    def may_retry(self, target: Target, failure: Failure) -> bool:
        """Whether the request would get another attempt if it failed there like that."""
        if self.job.is_body_dropped or not self.attempts.may_retry(target, failure):
            return False
        if failure.kind == "not_found" and self.job.model is None:  # such as a stored response
            return False
        return self.has_other(target, failure)

    def has_other(self, target: Target, failure: Failure) -> bool:
        """Whether any target could take the request after that failure."""
        return bool(self._targets_after([*self.attempts.tried, (target, failure)]))

    def retry(self, target: Target, failure: Failure) -> bool:
        """Note a failure that the client has yet to see. True if another attempt follows."""
        if failure.kind in ("error", "aborted") and self.job.handed_over:
            failure = Failure("handover", f"after a hand-over, {failure.cause}")
        is_retried = self.may_retry(target, failure)
        self.attempts.add(target, failure, is_retried=is_retried)
        if not is_retried and failure.kind == "busy" and not self.job.is_body_dropped:
            is_retried = self.attempts.wait_for_room(self.gateway.settings.max_hold_s)
        if is_retried:
            if failure.kind == "not_found":
                target.owner.describe_again()
            self.gateway.monitor.metrics.retries[failure.kind] += 1
            if failure.kind in ("no_reply", "stalled"):  # these leave no line in the pod's own log
                warn(self.decision, f"pod {target.name}: {failure.cause}; trying again")
            if failure.kind not in ("unreachable", "busy"):  # that pod may have taken the blocks
                self.job.handed_over = None
        return is_retried

    def blame(self, target: Target, failure: Failure, *, is_proven: bool) -> None:
        """A pod that refuses one client's key loses only the requests with that key."""
        if failure.kind == "key" and self.job.refusing is not None:
            self.job.refusing.add(target.owner)
        else:
            self.gateway.fleet.blame(target, failure, is_proven=is_proven)

    def _targets_after(self, tried: list[tuple[Target, Failure]]) -> list[Target]:
        job, home = self.job, self.job.home
        pods = [
            pod
            for pod in filter(self.is_allowed, self.gateway.fleet.usable(job.model))
            if not pod.only_prefills and (home is None or pod.name == home.pod)
            if job.pods is None or pod in job.pods
        ]
        if job.refusing:
            pods = [pod for pod in pods if pod not in job.refusing] or pods
        for target, failure in tried:
            if failure.kind == "bad_request":
                pods = [pod for pod in pods if pod.max_model_len > target.owner.max_model_len]
        now, context = time.monotonic(), job.context
        if not tried:
            targets = eligible(pods, now, context)
            at_home = [each for each in targets if each.dp_rank == home.dp_rank] if home else []
            return at_home or targets
        # The same pod again, if need be: it may only have closed an idle connection.
        failed = {target.owner for target, failure in tried if failure.kind != "handover"}
        barred = {target for target, why in tried if why.kind not in ("no_reply", "handover")}
        context = min(context, max((pod.max_model_len for pod in pods), default=0))
        for some in ([pod for pod in pods if pod not in failed], pods):
            targets = eligible(some, now, context, is_retry=True)
            if left := [t for t in targets if t not in barred and t.owner.max_model_len >= context]:
                return left
        return []

    def _explain(self, ticket: QueuedRequest, offer: Candidate) -> None:
        decision, job = self.decision, self.job
        if decision.routing_s is None:
            decision.routing_s = time.monotonic() - job.received_at - ticket.held_s
        decision.prompt_tokens, decision.cost = ticket.prompt_tokens, offer.cost
        decision.available_tokens = decision.predicted_tokens = offer.hit_tokens
        decision.available_on = None
        for target in ticket.targets() if ticket.longest_hit > offer.hit_tokens else ():
            hit = ticket.hits.get(target.cache)
            if hit and hit.hit_tokens > decision.available_tokens:
                decision.available_tokens, decision.available_on = hit.hit_tokens, target.name
        decision.reason = self._reason(offer)
        decision.fallback = job.rendering.error.reason if job.rendering.error else None

    def _reason(self, offer: Candidate) -> Why:
        if self.attempts.tried:
            return "retry"
        if self.job.home:
            return "home"
        rendering = self.job.rendering
        if not rendering.prompts:
            return "conversation" if rendering.conversation else "no_tokens"
        if rendering.conversation and offer.target.cache is None:
            return "conversation"
        return self.decision.reason_by_hits()
