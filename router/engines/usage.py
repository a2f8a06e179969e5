"""Finding `usage` and the first token in a reply as it passes, without parsing the rest."""

import re
from typing import NamedTuple

# Inside a JSON string, their quotes would be escaped.
MARKERS = (b'"prompt_tokens"', b'"input_tokens"', b'"cached_tokens"')
KEPT_BYTES = 512  # on either side of the last one; a usage object is shorter

_ENDING = b'_tokens"'  # of each of them
_COUNT = re.compile(rb'"(\w+)_tokens"\s*:\s*(\d{1,10})\s*(?=[,}])')
_REST_OF_OBJECT = re.compile(rb"(?:[^{}]++|\{(?:[^{}]++|\{[^{}]*+\})*+\})*+\}")
_START_OF_USAGE = re.compile(rb'"usage"\s*:\s*\{')


class Usage(NamedTuple):
    """What a successful reply said. What it did not say is None."""

    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    stream_events: int = 0  # only if it had no usage; there is about one for each token


class UsageReader:
    def __init__(self) -> None:
        self._succeeded = False
        self._is_whole = False
        self._is_between_events = False  # of a stream; no usage spans two
        self.events = 0
        self._tail = b""
        self._around = b""  # the last marker
        self._wanted = 0  # bytes that `_around` still lacks

    def feed(self, status: int, chunk: bytes) -> None:
        self.events += chunk.count(b"\n\n")
        if self._is_between_events and chunk[-2:] == b"\n\n" and not chunk.partition(_ENDING)[1]:
            return  # as for most chunks; `endswith` and `find` would take longer
        self._succeeded = 200 <= status < 300
        if self._wanted:
            self._around += chunk[: self._wanted]
            self._wanted = max(0, self._wanted - len(chunk))
        seen = self._tail + chunk
        if seen.find(_ENDING, -len(chunk) - len(_ENDING)) >= 0:
            self._keep_last_marker(seen)
        self._tail = seen[-KEPT_BYTES:]
        self._is_between_events = seen.endswith(b"}\n\n") and b"data:" in seen and not self._wanted

    def _keep_last_marker(self, seen: bytes) -> None:
        at = max([seen.rfind(each, max(0, len(self._tail) - len(each) + 1)) for each in MARKERS])
        if at >= 0:
            self._around = seen[max(0, at - KEPT_BYTES) : at + KEPT_BYTES]
            self._wanted = max(0, at + KEPT_BYTES - len(seen))

    def end(self) -> None:
        """The reply has come to its proper end."""
        self._is_whole = True

    def usage(self) -> Usage | None:
        """The reply's usage, or None if the pod sent an error or nothing."""
        if not self._succeeded:
            return None
        if not (usage := self._last_usage()):
            return Usage(stream_events=self.events)
        # Only a stream's last usage has `cached_tokens`, so an earlier one has not left out a zero.
        return usage if self._is_whole or usage.cached_tokens is not None else Usage()

    def so_far(self) -> Usage:
        """What a reply has said, even one that was cut short. A first event's zero is left out."""
        usage = self._last_usage()
        if usage and usage.prompt_tokens is not None and (self._is_whole or usage.output_tokens):
            return usage
        return Usage()

    def has_final_usage(self) -> bool:
        usage = self.usage()
        return usage is not None and usage.prompt_tokens is not None

    def _last_usage(self) -> Usage | None:
        starts = [found.end() for found in _START_OF_USAGE.finditer(self._around)]
        whole = _REST_OF_OBJECT.match(self._around, starts[-1]) if starts else None
        return _usage({name: int(n) for name, n in _COUNT.findall(whole[0])}) if whole else None


def _usage(counts: dict[bytes, int]) -> Usage:
    """In /v1/messages, `input_tokens` leaves out what was read from the cache or written to it."""
    cached = counts.get(b"cached", counts.get(b"cache_read_input"))
    if b"input" not in counts:
        return Usage(counts.get(b"prompt"), cached, counts.get(b"completion"))
    parts = (b"input", b"cache_read_input", b"cache_creation_input")
    return Usage(sum(counts.get(part, 0) for part in parts), cached, counts.get(b"output"))


def shows_a_token(chunk: bytes, api: str | None) -> bool:
    """Whether the chunk has output, unlike a keep-alive or a response's first two events."""
    if api == "responses":
        return b"response.output_" in chunk
    return not chunk.startswith(b":") or b"data:" in chunk
