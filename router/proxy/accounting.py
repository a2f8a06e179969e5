"""The tokens that a request has used: as the pod says, or else as far as kvfold has seen."""

from ..telemetry.decisions import Decision
from .response_reader import ResponseReader
from .transport import ProxiedRequest

OPENING_EVENTS = {"chat": 1, "messages": 2, "responses": 4}  # of a stream, before any token


def note_usage(request: ProxiedRequest, reader: ResponseReader, *, was_abandoned: bool) -> None:
    """Put an ended attempt's usage in the request's record. One that a pod refused used nothing."""
    decision, routing = request.decision, request.routing
    was_served = reader.status // 100 == 2 and (reader.has_token or not reader.has_failed)
    was_served |= was_abandoned and not reader.status
    if not (was_served and (routing.uses_engine or request.in_background)):
        return
    if reader.stage == "prefill" and not was_abandoned:  # the decode pod counts the same prompt
        return
    said = reader.usage.so_far()
    # Such a reply has no usage yet. What looks like one is the client's own, echoed in its tools.
    goes_on = request.in_background and (was_abandoned or not routing.streams)
    if said.prompt_tokens is not None and not goes_on:
        # With `continuous_usage_stats`, a stream that was cut short has only a running count.
        decision.usage = "reported" if reader.usage.has_final_usage() else "estimated"
        decision.prompt_tokens, decision.output_tokens = said.prompt_tokens, said.output_tokens or 0
    else:
        seen = max(0, said.stream_events - OPENING_EVENTS.get(routing.api or "", 0))
        most = routing.reply_tokens if request.in_background else None
        decision.usage, decision.output_tokens = "estimated", most or seen
    # A decode pod's count includes what was transferred to it.
    stated = None if reader.stage == "decode" else said.cached_tokens
    known = (stated, decision.delivered_tokens, decision.predicted_tokens)
    decision.cached_tokens = next(each for each in known if each is not None)
    if len(routing.prompts) > 1:  # vLLM sums their tokens, but gives the hit of only one
        decision.cached_tokens = max(decision.cached_tokens, decision.predicted_tokens)


def tokens_used(decision: Decision) -> int:
    return decision.prompt_tokens + (decision.output_tokens or 0) if decision.usage else 0
