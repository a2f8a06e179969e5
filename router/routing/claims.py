"""A tenant's request and its outcome, in the terms of the fair queue."""

from ..engines.usage import Usage
from ..scheduling.claim import Claim, Used
from ..scheduling.scheduler import QueuedRequest
from .messages import Outcome, RouteRequest


def add_claim(queued: QueuedRequest, request: RouteRequest, *, is_retry: bool) -> None:
    """Requests that go by load wait their turn too, or a tenant could flood through them."""
    is_decode, prompts = request.stage == "decode", max(1, len(request.prompts))
    queued.claim = Claim(
        request.tenant,
        request.weight,
        queued.prefixes,
        queued.prompt_tokens,
        0 if request.stage == "prefill" else request.reply_tokens,
        request.choices * prompts,
        prompts,
        is_prefilled=is_decode,
    )
    queued.may_wait = not (is_retry or is_decode)
    if request.api is None and request.reply_tokens == 0:
        queued.streams = True  # as a first token would, an embedding marks the prefill's end


def used_by(outcome: Outcome, hit: int | None) -> Used:
    """A refused attempt has no usage, and so pays its estimate: room was kept free for it."""
    usage = outcome.usage or Usage()
    cached = usage.cached_tokens if hit is None else hit
    output = (usage.stream_events or None) if usage.output_tokens is None else usage.output_tokens
    return Used(usage.prompt_tokens, cached, output)
