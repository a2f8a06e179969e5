"""The tokens that a request has used: as the pod says, or else as far as kvfold has seen."""

import re

from ..telemetry.decisions import Decision
from .intake import BYTES_PER_TOKEN
from .response_reader import ResponseReader
from .transport import ProxiedRequest

OPENING_EVENTS = {"chat": 1, "messages": 2, "responses": 4}  # of a stream, before any token
_LAST_EVENT = re.compile(
    rb"^(data: \[DONE]|event: (message_stop|response\.(completed|incomplete)))", re.MULTILINE
)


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
    if said.prompt_tokens is not None and not _is_unfinished(request, reader, was_abandoned):
        # With `continuous_usage_stats`, a stream that was cut short has only a running count.
        is_final = reader.usage.has_final_usage() or _LAST_EVENT.search(reader.last_bytes())
        decision.usage = "reported" if is_final else "estimated"
        decision.prompt_tokens, decision.output_tokens = said.prompt_tokens, said.output_tokens or 0
    else:
        decision.usage, decision.output_tokens = "estimated", _guessed_output(request, reader)
    # A decode pod's count includes what was transferred to it.
    stated = None if reader.stage == "decode" else said.cached_tokens
    known = (stated, decision.delivered_tokens, decision.predicted_tokens)
    decision.cached_tokens = next(each for each in known if each is not None)
    if len(routing.prompts) > 1:  # vLLM sums their tokens, but gives the hit of only one
        decision.cached_tokens = max(decision.cached_tokens, decision.predicted_tokens)


def _is_unfinished(request: ProxiedRequest, reader: ResponseReader, was_abandoned: bool) -> bool:
    """Such a response has no usage yet. What looks like one is echoed from the client's tools."""
    if request.routing.api != "responses":
        return False
    if not request.routing.streams:
        return request.in_background
    return was_abandoned and not _LAST_EVENT.search(reader.last_bytes())


def _guessed_output(request: ProxiedRequest, reader: ResponseReader) -> int:
    routing, most = request.routing, request.routing.reply_tokens
    if request.in_background and most:
        return most
    if routing.streams:
        return max(0, reader.usage.events - OPENING_EVENTS.get(routing.api or "", 0))
    by_size = len(reader.last_bytes()) // BYTES_PER_TOKEN
    return by_size if most is None else min(by_size, most * routing.choices)


def tokens_used(decision: Decision) -> int:
    return decision.prompt_tokens + (decision.output_tokens or 0) if decision.usage else 0
