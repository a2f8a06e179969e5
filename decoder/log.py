"""Reads event logs, as they were written and as people have saved them."""

import base64
import codecs
import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import get_args

import msgspec

from ..cext.wire.base64 import decode_base64
from .lines import BLANK, CutShort, LogError, read_lines
from .records import VERSION, BatchRecord, Header, Record, TierBatchRecord

__all__ = ["LogError", "parse_log", "read_log"]

log = logging.getLogger(__name__)

_DECODER: msgspec.json.Decoder[Record | Header] = msgspec.json.Decoder(Record | Header)
_KINDS = {kind.__struct_config__.tag for kind in (*get_args(Record), Header)}
_BATCHES = BatchRecord, TierBatchRecord
_UNREADABLE = (msgspec.DecodeError, ValueError, RecursionError)
_START_OF_A_LOG = re.compile(rb'(?:\xef\xbb\xbf)?\{\s*"(?:kind":\s*"(?:header|pod)"|format":)')
_BETWEEN = re.compile(b"(?:[%b]|%b)*+" % (BLANK, codecs.BOM_UTF8))
MAX_CUTS = 100  # in one line; finding each takes a pass over it
_PAYLOAD = b'"payload":"'
_PAYLOAD_WITHIN = 1024  # bytes of a line's start
_MARK = os.urandom(12)  # stands for a payload, and is in no log
_MARK_IN_BASE64 = base64.b64encode(_MARK)
_Placed = tuple[str, Record]


class _Kind(msgspec.Struct):
    kind: str


def read_log(path: Path, on_read: Callable[[int], object] = int) -> Iterator[_Placed]:
    """Yield each record with its place, for messages. Unknown kinds and fields are skipped."""
    return parse_log(read_lines(path, on_read))


def parse_log(lines: Iterable[tuple[str, bytes]]) -> Iterator[_Placed]:
    """A log's last line may be cut short, also where another log follows."""
    cut: CutShort | None = None
    try:
        for place, line in lines:
            try:
                record = _decode(line)
            except _UNREADABLE:
                parts: Iterable[Record | Header | CutShort] = _read_irregular(place, line)
            else:
                if not (cut or isinstance(record, Header)):
                    yield place, record
                    continue
                parts = [record]
            for part in parts:
                if cut and not isinstance(part, Header):
                    raise LogError(cut)
                cut = _warn_if_cut(cut)
                if isinstance(part, CutShort):
                    cut = part
                elif not isinstance(part, Header):
                    yield place, part
                elif part.version != VERSION:
                    versions = f"version {part.version}, and this kvfold reads {VERSION}"
                    raise LogError(f"{place}: the log is of {versions}")
    except CutShort as error:
        cut = error
    _warn_if_cut(cut)


def _decode(line: bytes) -> Record | Header:
    """A payload is most of its line, so it is taken out and decoded by faster code."""
    start = line.find(_PAYLOAD, 0, _PAYLOAD_WITHIN) + len(_PAYLOAD)
    stop = line.find(b'"', start)
    if start >= len(_PAYLOAD) and (payload := decode_base64(line, start, stop)):
        record = _DECODER.decode(line[:start] + _MARK_IN_BASE64 + line[stop:])
        # Without the mark, that text was some other field's.
        if isinstance(record, _BATCHES) and record.payload == _MARK:
            record.payload = payload
            return record
    return _DECODER.decode(line)


def _warn_if_cut(cut: CutShort | None) -> CutShort | None:
    if cut:
        log.warning("%s; the log is read up to there", cut)
    return None


def _read_irregular(place: str, line: bytes) -> Iterator[Record | Header | CutShort]:
    """Yield the records of a line that is cut, of an unknown kind, or that `cat` has joined."""
    text, at, cuts = line.decode("latin-1"), 0, 0  # so that characters are bytes
    while (gap := _BETWEEN.match(line, at)) and (at := gap.end()) < len(line):
        end = _end_of_object(text, at)
        may_be_cut = end is None and text[at] == "{" and cuts < MAX_CUTS
        if may_be_cut and (joint := _START_OF_A_LOG.search(line, at + 1)):
            log.warning("%s: a log is cut short, and another follows", place)
            at, cuts = joint.start(), cuts + 1
            continue
        part, at = line[at:end], end or len(line)
        try:
            if msgspec.json.decode(part, type=_Kind).kind in _KINDS:
                yield _DECODER.decode(part)
        except _UNREADABLE as error:
            looks_cut = not part.endswith(b"}") or _is_unfinished(part.decode("latin-1"))
            if end or cuts == MAX_CUTS or not (part.startswith(b"{") and looks_cut):
                raise LogError(f"{place}: {error}") from None
            yield CutShort(f"{place}: the line is cut short")


def _is_unfinished(text: str) -> bool:
    """Return whether the text is the start of a JSON value, which may stop inside a string."""
    for candidate in (text, text + '"'):
        try:
            json.loads(candidate)
        except (ValueError, RecursionError) as error:
            if isinstance(error, json.JSONDecodeError) and error.pos == len(candidate):
                return True
    return False


def _end_of_object(text: str, start: int) -> int | None:
    try:
        return json.JSONDecoder().raw_decode(text, start)[1]
    except (ValueError, RecursionError):
        return None
