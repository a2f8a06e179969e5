"""What the modules of routes share: the guard, and JSON in and out."""

import json
from typing import Annotated, Any, TypeVar

import msgspec
from fastapi import Depends, Request, Response
from pydantic import BaseModel, ValidationError
from starlette.types import Receive, Scope, Send

from ...config.loading import describe_errors
from ..app.gateway import Gateway
from ..auth.guard import check_access
from ..net.errors import ApiError
from ..net.uvicorn_adapter import answer_at_once

_Model = TypeVar("_Model", bound=BaseModel)


class Json(Response):
    def __init__(self, content: object, status: int = 200) -> None:
        try:
            self.body = msgspec.json.encode(content)
        except UnicodeEncodeError:  # a lone surrogate
            self.body = json.dumps(content).encode()
        self.status_code, self.background = status, None
        self.raw_headers = [
            (b"content-length", b"%d" % len(self.body)),
            (b"content-type", b"application/json"),
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self.status_code != 200 or not answer_at_once(send, self.raw_headers, bytes(self.body)):
            await super().__call__(scope, receive, send)


def gateway_of(request: Request) -> Gateway:
    gateway: Gateway = request.scope["app"].state.gateway
    return gateway


async def guarded(request: Request) -> Gateway:
    gateway = gateway_of(request)
    check_access(gateway, request)
    return gateway


async def _administered(request: Request) -> Gateway:
    gateway = gateway_of(request)
    check_access(gateway, request, always_needs_key=True)
    return gateway


def json_body(example: dict[str, Any]) -> dict[str, Any]:
    """The OpenAPI entry of a route that reads its own body."""
    content = {"application/json": {"schema": {"type": "object"}, "example": example}}
    return {"requestBody": {"required": True, "content": content}}


Guarded = Annotated[Gateway, Depends(guarded)]
Admin = Annotated[Gateway, Depends(_administered)]  # for changes, and for the whole index


def validated(model: type[_Model], body: dict[str, Any]) -> _Model:
    try:
        return model.model_validate(body)
    except ValidationError as error:
        raise ApiError(400, describe_errors(error.errors())) from None
