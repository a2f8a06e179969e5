"""Reads a request's body, within the limits on its size and on memory."""

import asyncio
import json
import re
import time
from functools import partial
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.types import Scope

from ...cext.wire.json_object import parse_object
from .blocked_fields import WATCHED_FIELDS, has_blocked, remove_blocked
from .buffers import ALLOCATION, UNCOUNTED_BYTES, WHOLE_BODY, Allocation
from .errors import ApiError

INLINE_BYTES = 256 << 10  # this much takes a few milliseconds to parse, at worst
INLINE_ID_BYTES = 4 << 20  # and so does this much, if it is token ids
MAX_VALUES = 500_000  # strings, arrays and objects; a chat of 10,000 tool calls has half of that
MAX_ITEMS = 3 << 20  # of any kind; more token ids than a request may have

# The standard library's parser is vLLM's, so we refuse nothing that it would take.
_PARSER = json.JSONDecoder()
# It keeps the GIL from start to end, except where it calls back into Python.
_YIELDING_PARSER = json.JSONDecoder(
    object_hook=lambda members: members,
    parse_int=lambda digits: int(digits),
    parse_float=lambda digits: float(digits),
)
_MODEL_IN_FORM = re.compile(
    rb'; ?name="?model"?\r\n(?:[^\r\n]{1,200}\r\n){0,4}\r\n([^\r\n]{1,4096})\r\n'
)


class Body(msgspec.Struct, frozen=True):
    raw: bytes  # as the client sent it, less any blocked field
    fields: dict[str, Any]


def header(scope: Scope, name: bytes) -> str | None:
    """Return a header's value, like `request.headers.get` but at a fraction of its cost."""
    for key, value in scope["headers"]:
        if key == name:
            return str(value, "latin-1")
    return None


def is_true(value: object) -> bool:
    """Whether a pod's validation reads a field as true."""
    return value == 1 or (
        isinstance(value, str) and value.lower() in ("1", "on", "t", "true", "y", "yes")
    )


async def read_body(request: Request, limit: int, ids_in: str | None = None) -> Body:
    """Return a JSON body of any content type. Token ids in the field `ids_in` may be an array."""
    raw = await read_bytes(request, limit)
    if len(raw) <= (INLINE_ID_BYTES if ids_in else INLINE_BYTES):
        fields = parse_object(raw, INLINE_BYTES, ids_in)
        if fields is not None and (WATCHED_FIELDS.isdisjoint(fields) or not has_blocked(fields)):
            return Body(raw, fields)
    if len(raw) <= INLINE_BYTES:
        return _parse(raw, _PARSER)
    return await asyncio.to_thread(_parse, raw, _YIELDING_PARSER)


async def read_form(request: Request, limit: int) -> Body:
    """Return a multipart upload, with `model` as its only parsed field."""
    raw = await read_bytes(request, limit)
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise ApiError(400, "the body must be multipart/form-data")
    found = _MODEL_IN_FORM.search(raw)
    return Body(raw, {"model": found[1].decode(errors="replace")} if found else {})


def _parse(raw: bytes, parser: json.JSONDecoder) -> Body:
    try:
        text = raw.decode(encoding := json.detect_encoding(raw), "surrogatepass")
        _check_values(text)
        fields = parser.decode(text)
        if not isinstance(fields, dict):
            raise ApiError(400, "the body must be a JSON object")
        if has_blocked(fields):
            text = remove_blocked(text, parser)
            raw, fields = text.encode(encoding, "surrogatepass"), parser.decode(text)
    except ValueError as error:
        raise ApiError(400, f"the body is not JSON: {error}") from None
    except RecursionError:
        raise ApiError(400, "the body is nested too deeply") from None
    return Body(raw, fields)


def _check_values(text: str) -> None:
    """Refuse millions of tiny values, which would hold the GIL for seconds and take gigabytes."""
    is_small = len(text) <= MAX_VALUES
    if is_small or (sum(map(text.count, '"[{')) <= MAX_VALUES and text.count(",") < MAX_ITEMS):
        return
    unescaped = text.replace("\\\\", "").replace('\\"', "")
    strings = unescaped.count('"') // 2
    outside = "".join(unescaped.split('"')[::2]) if strings <= MAX_VALUES else ""
    if strings + sum(map(outside.count, "[{")) > MAX_VALUES:
        excess = f"has over {MAX_VALUES} strings, arrays and objects"
        raise ApiError(400, f"the body is nested too deeply, or {excess}")
    if outside.count(",") >= MAX_ITEMS:
        raise ApiError(400, f"the body has over {MAX_ITEMS} values")


async def read_bytes(request: Request, limit: int) -> bytes:
    whole: bytes | None = request.scope.get(WHOLE_BODY)
    if whole is not None and len(whole) <= limit:
        return whole
    stated = int(header(request.scope, b"content-length") or 0)
    _check_size(stated, limit)
    chunks, size, has_more = [], 0, True
    allocation: Allocation | None = request.scope.get(ALLOCATION)
    while has_more and (size <= UNCOUNTED_BYTES or allocation is None):
        chunk, has_more = await _next_chunk(request)
        chunks.append(chunk)
        _check_size(size := size + len(chunk), limit)
    if allocation is None or size <= UNCOUNTED_BYTES:
        return b"".join(chunks)
    try:
        async with asyncio.timeout(None) as deadline:
            allocation.drop_body = partial(_expire, deadline)
            counted = allocation.received = size
            await (allocation.reserve(stated) if stated else allocation.grow(size, limit))
            while has_more:
                chunk, has_more = await _next_chunk(request)
                chunks.append(chunk)
                _check_size(size := size + len(chunk), limit)
                allocation.received = size
                if size > allocation.size:  # no length was stated, or the allocation was shrunk
                    await (allocation.reserve(stated) if stated else allocation.grow(size, limit))
                if size >= counted + UNCOUNTED_BYTES:
                    counted, allocation.grew_at = size, time.monotonic()
    except TimeoutError:
        cause = "there is no memory for this body now; see the setting `max_buffered_bytes`"
        raise ApiError(503, cause, "overloaded") from None
    finally:
        allocation.complete(size)
    return b"".join(chunks)


async def _next_chunk(request: Request) -> tuple[bytes, bool]:
    """Return the body's next chunk, and whether more follow."""
    message = await request.receive()
    if message["type"] != "http.request":
        raise ApiError(400, "the client left, or took too long, before its body was complete")
    return message.get("body", b""), message.get("more_body", False)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ApiError(413, f"the body is over {limit} bytes; see the setting `max_body_bytes`")


def _expire(deadline: asyncio.Timeout) -> bool:
    if not deadline.expired():
        deadline.reschedule(0)
    return True
