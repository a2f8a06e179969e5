"""One request's choice of pods, whoever then carries its bytes."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from .activity import Decision, Why
from .errors import ApiError
from .fleet import no_healthy_pod, preferred_targets
from .job import Job
from .pod import Pod
from .policy import Offer, Target, Ticket

if TYPE_CHECKING:
    from .gateway import Gateway

CLIENT_LEFT = 499  # as nginx logs it


class Routing:
    """A block, at whose end the request is counted."""

    def __init__(self, gateway: "Gateway", decision: Decision) -> None:
        self.gateway, self.decision = gateway, decision
        self.job = Job()
        self.silent: list[Pod] = []
        self.unreachable: list[Pod] = []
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
        decision.status = decision.status or CLIENT_LEFT
        if decision.model is None and self.job.model:  # it may have been held, to no avail
            pods = self.gateway.fleet.roster(self.job.model).pods
            decision.model = pods[0].model if pods else None
        self.gateway.monitor.conclude(decision, could_hit=self.job.api is not None)

    def ticket(self, targets: Callable[[], list[Target]] | None = None) -> Ticket:
        """After a hand-over, it goes by load alone."""
        job = self.job
        if job.handed_over:
            return Ticket((), self.targets, self.decision.prompt_tokens, may_wait=False)
        prompts, length = job.rendering.prompts, job.guessed_tokens
        if job.skips_cache and prompts:
            length = sum(len(prompt.tokens) for prompt in prompts)
            prompts = ()
        return Ticket(
            prompts,
            targets or self.targets,
            guessed_tokens=length,
            conversation=job.rendering.conversation,
            priority=job.priority,
            streams=job.streams,
            may_wait=job.api is not None and not (self.silent or self.unreachable),
        )

    async def book(self, ticket: Ticket) -> Offer:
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

    def finish(self, ticket: Ticket) -> None:
        self.decision.hold_s += ticket.held_s
        self.gateway.dispatcher.finish(ticket)

    def targets(self) -> list[Target]:
        model, home, fleet = self.job.model, self.job.home, self.gateway.fleet
        if model is not None and not (home or self.silent or self.unreachable or self.is_allowed):
            return fleet.roster(model).preferred
        pods = [
            pod
            for pod in filter(self.is_allowed, fleet.usable(model))
            if pod not in self.unreachable and (home is None or pod.name == home.pod)
            if not pod.only_prefills
        ]
        # A silent pod again, if need be: it may only have closed an idle connection.
        pods = [pod for pod in pods if pod not in self.silent] or pods
        targets = preferred_targets(pods, time.monotonic())
        at_home = [target for target in targets if target.dp_rank == home.dp_rank] if home else []
        return at_home or targets

    def _explain(self, ticket: Ticket, offer: Offer) -> None:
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
        decision.reason = self._reason()
        decision.fallback = job.rendering.error.reason if job.rendering.error else None

    def _reason(self) -> Why:
        if self.silent or self.unreachable:
            return "retry"
        if self.job.home:
            return "home"
        if not self.job.rendering.prompts:
            return "conversation" if self.job.rendering.conversation else "no_tokens"
        return self.decision.reason_by_hits()
