"""The objects in a file of JSON, whether they are on a line each, in an array or indented."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator

import msgspec

from ...decoder.lines import MAX_LINE_BYTES, LogError

_UNREADABLE = (msgspec.DecodeError, ValueError, RecursionError)
_BETWEEN = re.compile(r"[\s,\[\]]*")


def json_values(name: str, lines: Iterator[tuple[str, bytes]]) -> Iterator[tuple[str, object]]:
    """Yield each with its place, for messages."""
    for number, (place, line) in enumerate(lines):
        if line.startswith(b"[") or not (number or line.endswith(b"}")):
            yield from _in_text(name, itertools.chain([line], (line for _, line in lines)))
            return
        try:
            value = msgspec.json.decode(line)
        except _UNREADABLE as error:
            raise LogError(f"{place}: {error}") from None
        yield place, value


def _in_text(name: str, lines: Iterable[bytes]) -> Iterator[tuple[str, object]]:
    joined = bytearray()
    for line in lines:
        joined += line + b"\n"
        if len(joined) > MAX_LINE_BYTES:
            raise LogError(f"{name}: over {MAX_LINE_BYTES} bytes, give one object on each line")
    text, at, decode = joined.decode(errors="replace"), 0, json.JSONDecoder().raw_decode
    if text.startswith("[") and not text.endswith("]\n"):
        raise LogError(f"{name}: the array is cut short")
    for number in itertools.count(1):
        if not (gap := _BETWEEN.match(text, at)) or gap.end() == len(text):
            return
        try:
            value, at = decode(text, gap.end())
        except _UNREADABLE as error:
            raise LogError(f"{name}, object {number}: {getattr(error, 'msg', error)}") from None
        yield f"{name}, object {number}", value
