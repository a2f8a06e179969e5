"""Asking a pod for a stream's usage, and keeping it from a client that did not ask."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from ..net.bodies import is_true

# The other APIs' streams always end with their usage.
ON_REQUEST = ("/v1/chat/completions", "/v1/completions", "/inference/v1/generate")
MAX_KEPT_BYTES = 1 << 16  # of an unfinished event; one with only a usage is far shorter

_EVENT_END = re.compile(rb"(?<=\n\n)|(?<=\r\n\r\n)")
_MARKER = b'"prompt_tokens"'
_FINISHED, _FINGERPRINT, _END = b'"finish_reason":"', b'"system_fingerprint"', b"}\n\n"


class _Chunk(msgspec.Struct):
    choices: list[msgspec.Raw] = []
    usage: dict[str, msgspec.Raw] | None = None
    error: object = None
    system_fingerprint: object = None


def asking_for_usage(path: str, fields: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the `stream_options` that add a usage, or None if the request needs none added."""
    options = fields.get("stream_options")
    if path not in ON_REQUEST or not isinstance(options, dict | None):
        return None
    if not is_true(fields.get("stream")) or is_true((options or {}).get("include_usage")):
        return None
    # Without `include_usage`, `continuous_usage_stats` had no effect.
    others = {
        key: value for key, value in (options or {}).items() if key != "continuous_usage_stats"
    }
    return others | {"include_usage": True}


class UsageRemover:
    """Takes the event that has only a usage out of one stream, however that is cut into chunks.

    Asked for a usage, vLLM moves `system_fingerprint` there from the events that finish a choice.
    So such an event waits for the next one, and gets it back if that is the usage.
    """

    def __init__(self) -> None:
        self._kept = b""
        self._finishing = b""

    def edit(self, chunk: bytes, is_last: bool) -> bytes:
        is_plain = chunk[-2:] == b"\n\n" and _MARKER not in chunk and _FINISHED not in chunk
        if is_plain and not (self._kept or self._finishing):
            return chunk
        *events, self._kept = _EVENT_END.split(self._kept + chunk)
        if is_last or len(self._kept) > MAX_KEPT_BYTES:
            events, self._kept = [*events, self._kept], b""
        passed = []
        for event in events:
            waiting, self._finishing = self._finishing, b""
            if usage := _only_usage(event):
                passed.append(_with_fingerprint(waiting, usage.system_fingerprint))
            elif _FINISHED in event and event.endswith(_END) and _FINGERPRINT not in event:
                self._finishing = event
                passed.append(waiting)
            else:
                passed += waiting, event
        return b"".join(passed)


def _only_usage(event: bytes) -> _Chunk | None:
    if _MARKER not in event or not (event := event.lstrip()).startswith(b"data:"):
        return None
    try:
        chunk = msgspec.json.decode(event[len(b"data:") :], type=_Chunk)
    except (msgspec.DecodeError, RecursionError):
        return None
    return chunk if chunk.usage and not (chunk.choices or chunk.error) else None


def _with_fingerprint(event: bytes, fingerprint: object) -> bytes:
    if not (event and isinstance(fingerprint, str)):
        return event
    field = b",%b:%b" % (_FINGERPRINT, msgspec.json.encode(fingerprint))
    return event.removesuffix(_END) + field + _END
