"""Finding `usage` in a reply as it passes, whole or streamed, without parsing the rest."""

import re
from typing import NamedTuple

# Inside a JSON string, their quotes would be escaped.
MARKERS = (b'"prompt_tokens"', b'"cached_tokens"')
KEPT_BYTES = 512  # on either side of the last one; a usage object is shorter

_PROMPT_TOKENS = re.compile(rb'"prompt_tokens"\s*:\s*(\d{1,10})\s*[,}]')
_CACHED_TOKENS = re.compile(rb'"cached_tokens"\s*:\s*(\d{1,10})\s*[,}]')
_REST_OF_OBJECT = re.compile(rb"(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}")
_START_OF_USAGE = re.compile(rb'"usage"\s*:\s*\{')


class Usage(NamedTuple):
    """What a successful reply said. What it did not say is None."""

    prompt_tokens: int | None = None
    cached_tokens: int | None = None


class UsageReader:
    def __init__(self) -> None:
        self._succeeded = False
        self._is_whole = False
        self._tail = b""
        self._around = b""  # the last marker
        self._wanted = 0  # bytes that `_around` still lacks

    def feed(self, status: int, chunk: bytes) -> None:
        self._succeeded = 200 <= status < 300
        if self._wanted:
            self._around += chunk[: self._wanted]
            self._wanted = max(0, self._wanted - len(chunk))
        seen = self._tail + chunk
        at = max(seen.rfind(each, max(0, len(self._tail) - len(each) + 1)) for each in MARKERS)
        if at >= 0:
            self._around = seen[max(0, at - KEPT_BYTES) : at + KEPT_BYTES]
            self._wanted = max(0, at + KEPT_BYTES - len(seen))
        self._tail = seen[-KEPT_BYTES:]

    def end(self) -> None:
        """The reply has come to its proper end."""
        self._is_whole = True

    def usage(self) -> Usage | None:
        """None if the pod sent an error, or nothing."""
        if not self._succeeded:
            return None
        starts = [found.end() for found in _START_OF_USAGE.finditer(self._around)]
        whole = _REST_OF_OBJECT.match(self._around, starts[-1]) if starts else None
        if not whole:
            return Usage()
        counts = (pattern.search(whole[0]) for pattern in (_PROMPT_TOKENS, _CACHED_TOKENS))
        usage = Usage(*(int(count[1]) if count else None for count in counts))
        # Only a stream's last usage has `cached_tokens`, so an earlier one has not left out a zero.
        return usage if self._is_whole or usage.cached_tokens is not None else Usage()
