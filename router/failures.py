"""The ways in which a pod fails a request, and how a reply shows them. No I/O and no clock."""

import json
import re
from typing import Any, Literal, NamedTuple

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
# Inside a JSON string, their quotes would be escaped.
_ERROR = re.compile(rb'"error"\s*:\s*[{"]|"(?:type|object)"\s*:\s*"(?:error|response\.failed)"')
_ABORT = re.compile(rb'"finish_reason"\s*:\s*(?:\{\s*"type"\s*:\s*)?"(?:abort|error)"')
_PREAMBLE = re.compile(
    rb'"role"\s*:\s*"assistant"\s*(?:,\s*"content"\s*:\s*(?:""|null)|\})'
    rb'|"type"\s*:\s*"(?:message_start|response\.created|response\.in_progress)"'
)


class Failure(NamedTuple):
    kind: Kind
    cause: str  # for the operator; it never quotes a request or a reply


def failure_of(status: int, how: str = "it answered") -> Failure | None:
    """None for a success, and for a refusal that every pod would give."""
    kind = _BY_STATUS.get(status, "error" if status >= 500 else None)
    return Failure(kind, f"{how} {status}") if kind else None


def failure_in(body: bytes, *, is_stream: bool) -> Failure | None:
    """What went wrong in spite of the status 200, going by some part of the reply's body."""
    if b'"abort"' not in body and b'error"' not in body and b'failed"' not in body:
        return None
    if _ABORT.search(body):
        return Failure("aborted", "its engine aborted the request")
    for line in body.splitlines() if is_stream else ():
        if line.startswith(b"data:") and _ERROR.search(line) and (status := _status_in(line[5:])):
            how = "a stream ended in the error"
            return failure_of(status, how) or Failure("bad_request", f"{how} {status}")
    return None


def is_preamble(stream: bytes) -> bool:
    """Whether this start of a stream leaves open if a token or an error will follow."""
    if not stream.endswith((b"\n\n", b"\r\n\r\n")):
        return True
    return bool(_PREAMBLE.search(stream, max(0, stream.rfind(b"\ndata:"))))


def _status_in(data: bytes) -> int | None:
    try:
        event: Any = json.loads(data)
        error = event.get("error")
    except (ValueError, AttributeError, RecursionError):
        return None
    if not error and (event.get("type") or event.get("object")) not in ("error", "response.failed"):
        return None
    details = error if isinstance(error, dict) else event
    code = details.get("code")
    if type(code) is int and 400 <= code < 600:
        return code
    return _STATUS_BY_TYPE.get(str(details.get("type")), 500)
