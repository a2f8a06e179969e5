"""Reading a request's body, within a limit."""

import json
from typing import Any, NamedTuple

from starlette.requests import ClientDisconnect, Request

from .errors import ApiError


class Body(NamedTuple):
    raw: bytes
    fields: dict[str, Any]


async def read_body(request: Request, limit: int) -> Body:
    """The exact bytes, and the JSON object that they hold, whatever the content type says."""
    raw = await _read(request, limit)
    if not raw and "upgrade" in request.headers:  # uvicorn's parser stops at that header
        raise ApiError(400, "the body is lost after an `Upgrade` header; use plain HTTP/1.1")
    try:
        body = json.loads(raw)  # vLLM's parser, so that we refuse nothing that it would take
    except ValueError as error:
        raise ApiError(400, f"the body is not JSON: {error}") from None
    except RecursionError:
        raise ApiError(400, "the body is nested too deeply") from None
    if not isinstance(body, dict):
        raise ApiError(400, "the body must be a JSON object")
    return Body(raw, body)


async def _read(request: Request, limit: int) -> bytes:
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
    return b"".join(chunks)
