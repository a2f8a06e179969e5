"""The ways in which a pod fails a request, and how a reply shows them. No I/O and no clock."""

import json
import re
from typing import Literal, NamedTuple

from ...cext.net.scanning import has_any

Kind = Literal[
    "unreachable",  # no connection could be made
    "busy",  # 429 or 503
    "asleep",
    "key",  # 401 or 403
    "not_found",  # it lacks an adapter or a route that other pods may have
    "bad_request",  # 400, which a pod with a longer context may not give
    "error",  # any other 5xx
    "aborted",
    "no_reply",
    "broke_off",
    "timeout",
    "stalled",
    "handover",  # it could not use a prefill pod's blocks
]
# The pod did no work, so the request cannot have harmed it.
REFUSALS = frozenset({"unreachable", "busy", "asleep", "key", "not_found", "bad_request"})
# These befall all of an engine's requests together, and other pods may lack room for so many.
ENGINE_WIDE = frozenset({"asleep", "aborted", "stalled"})
# These are the client's own fault, unless another pod then serves the request.
MAYBE_THE_CLIENTS = frozenset({"key", "not_found", "bad_request"})
# These say what a pod offers, and nothing of how well it serves the rest.
NOT_A_FAULT = frozenset({"asleep", "not_found", "bad_request"})

_BY_STATUS: dict[int, Kind] = {
    400: "bad_request",
    401: "key",
    403: "key",
    404: "not_found",
    429: "busy",
    501: "not_found",
    503: "busy",
}
# An error inside a stream of /v1/messages has a type, and no code.
_STATUS_BY_TYPE = {
    "invalid_request_error": 400,
    "BadRequestError": 400,
    "rate_limit_error": 429,
    "overloaded_error": 503,
}
# Only a reply or an event that has one of these is parsed.
_SIGNS = (
    b'"abort"',
    b'error"',
    b'failed"',
    b'"cancelled"',
    b'"output_tokens":0',
    b'"delta":{"stop_reason":null',
    b'"type":"message","role"',
)
_PREAMBLE = re.compile(
    rb'"role"\s*:\s*"assistant"\s*(?:,\s*"content"\s*:\s*(?:""|null)|\})'
    rb'|"type"\s*:\s*"(?:message_start|response\.created|response\.in_progress)"'
)


class Failure(NamedTuple):
    kind: Kind
    cause: str  # for the operator; it never quotes a request or a reply


def failure_of(status: int, how: str = "it answered") -> Failure | None:
    """The failure that a status means, or None if it is a success or the client's own fault."""
    kind = _BY_STATUS.get(status, "error" if status >= 500 else None)
    return Failure(kind, f"{how} {status}") if kind else None


def failure_in(body: bytes, *, is_stream: bool) -> Failure | None:
    """What went wrong in spite of the status 200, going by a whole body or some of a stream."""
    if not has_any(body, _SIGNS):
        return None
    for text in body.splitlines() if is_stream else [body]:
        if not has_any(text, _SIGNS):
            continue
        try:
            event = json.loads(text.removeprefix(b"data:"))
            if _is_abort(event):
                return Failure("aborted", "its engine aborted the request")
        except (ValueError, RecursionError):
            continue
        if text.startswith(b"data:") and (status := _status_in(event)):
            how = "a stream ended in the error"
            return failure_of(status, how) or Failure("bad_request", f"{how} {status}")
    return None


def is_preamble(stream: bytes) -> bool:
    """Whether this start of a stream leaves open if a token or an error will follow.

    A keep-alive comment ends a preamble, since it is of use only if the client gets it.
    """
    if not stream.endswith((b"\n\n", b"\r\n\r\n")):
        return True
    last = stream[max(0, stream.rfind(b"\ndata:")) :]
    return bool(_PREAMBLE.search(last)) and b"\n:" not in last


def _is_abort(event: object) -> bool:
    """Whether it shows an abort. vLLM marks some only by a missing stop reason or output."""
    match event:
        case {"object": "response", "background": True}:  # which its client may cancel
            return False
        case {"choices": [*parts]} | [*parts]:
            return any(map(_is_abort, parts))
        case {"response": part} | {"meta_info": part}:
            return _is_abort(part)
        case {"type": "message", "usage": _, **rest}:
            return rest.get("stop_reason") is None
        case (
            {"finish_reason": "abort" | "error" | {"type": "abort"}}
            | {"type": "message_delta", "delta": {"stop_reason": None}}
            | {"object": "response", "status": "cancelled"}
            | {"object": "response", "status": "completed", "usage": {"output_tokens": 0}}
        ):
            return True
    return False


def _status_in(event: object) -> int | None:
    if not isinstance(event, dict):
        return None
    error = event.get("error")
    if not error and (event.get("type") or event.get("object")) not in ("error", "response.failed"):
        return None
    details = error if isinstance(error, dict) else event
    code = details.get("code")
    if type(code) is int and 400 <= code < 600:
        return code
    return _STATUS_BY_TYPE.get(str(details.get("type")), 500)
