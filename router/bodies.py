"""Reading a request's body, within a limit."""

import asyncio
import json
import re
from typing import Any, NamedTuple

from starlette.requests import ClientDisconnect, Request

from .errors import ApiError
from .reserved import cut_reserved, has_reserved

INLINE_BYTES = 256 << 10  # token ids of this size take about 5 ms to parse
MOST_VALUES = 500_000  # strings, arrays and objects; a chat of 10,000 tool calls has half of that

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


class Body(NamedTuple):
    raw: bytes  # as the client sent it, less any reserved member
    fields: dict[str, Any]


async def read_body(request: Request, limit: int) -> Body:
    """A JSON object, whatever the content type says."""
    raw = await read_bytes(request, limit)
    if len(raw) <= INLINE_BYTES:
        return _parse(raw, _PARSER)
    return await asyncio.to_thread(_parse, raw, _YIELDING_PARSER)


async def read_form(request: Request, limit: int) -> Body:
    """A multipart upload, of which only the field `model` is read."""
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
        if has_reserved(fields):
            text = cut_reserved(text, parser)
            raw, fields = text.encode(encoding, "surrogatepass"), parser.decode(text)
    except ValueError as error:
        raise ApiError(400, f"the body is not JSON: {error}") from None
    except RecursionError:
        raise ApiError(400, "the body is nested too deeply") from None
    return Body(raw, fields)


def _check_values(text: str) -> None:
    """Millions of tiny arrays or strings would keep the GIL for seconds, and take gigabytes."""
    if len(text) <= MOST_VALUES or sum(map(text.count, '"[{')) <= MOST_VALUES:
        return
    unescaped = text.replace("\\\\", "").replace('\\"', "")
    count = unescaped.count('"') // 2
    if count <= MOST_VALUES:
        count += sum(map("".join(unescaped.split('"')[::2]).count, "[{"))
    if count > MOST_VALUES:
        excess = f"has over {MOST_VALUES} strings, arrays and objects"
        raise ApiError(400, f"the body is nested too deeply, or {excess}")


async def read_bytes(request: Request, limit: int) -> bytes:
    too_large = ApiError(413, f"the body is over {limit} bytes; see the setting `max_body_bytes`")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    chunks, size = [], 0
    try:
        async for chunk in request.stream():
            chunks.append(chunk)
            size += len(chunk)
            if size > limit:
                raise too_large
    except ClientDisconnect:
        raise ApiError(400, "the client left before its body was complete") from None
    if not size and "upgrade" in request.headers:  # uvicorn's parser stops at that header
        raise ApiError(400, "the body is lost after an `Upgrade` header; use plain HTTP/1.1")
    return b"".join(chunks)
