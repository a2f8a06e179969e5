"""What the modules of routes share: the parts, the guard, and JSON in and out."""

import json
from collections.abc import Awaitable
from typing import Annotated, Any, TypeVar

import msgspec
from fastapi import Depends, Request, Response
from pydantic import BaseModel, ValidationError
from starlette.types import Receive, Scope, Send

from ...config.loading import describe_errors
from ..auth.guard import Guard
from ..fleet.fleet import Fleet
from ..net.bodies import Body, read_body
from ..net.errors import ApiError
from ..net.uvicorn_adapter.replies import send_in_one_write

_Model = TypeVar("_Model", bound=BaseModel)


class Json(Response):
    def __init__(self, content: object, status: int = 200) -> None:
        try:
            self.body = msgspec.json.encode(content)
        except UnicodeEncodeError:  # a lone surrogate
            self.body = json.dumps(msgspec.to_builtins(content)).encode()
        self.status_code, self.background = status, None
        self.raw_headers = [
            (b"content-length", b"%d" % len(self.body)),
            (b"content-type", b"application/json"),
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self.status_code != 200 or not send_in_one_write(
            send, self.raw_headers, bytes(self.body)
        ):
            await super().__call__(scope, receive, send)


def part(name: str) -> Any:
    """A route's dependency on one of the parts that app/ has put in the application's state."""

    async def get(request: Request) -> Any:
        return getattr(request.app.state, name)

    return Depends(get)


TheFleet = Annotated[Fleet, part("fleet")]
TheGuard = Annotated[Guard, part("guard")]


async def _check_reader(request: Request, guard: TheGuard) -> None:
    guard.check(request)


async def _check_admin(request: Request, guard: TheGuard) -> None:
    guard.check(request, always_needs_key=True)


GUARDED = [Depends(_check_reader)]
ADMIN = [Depends(_check_admin)]  # for changes, and for the whole index


def read_json(request: Request, ids_in: str | None = None) -> Awaitable[Body]:
    return read_body(request, request.scope["app"].state.max_body_bytes, ids_in)


def json_body(example: dict[str, Any]) -> dict[str, Any]:
    """The OpenAPI entry of a route that reads its own body."""
    content = {"application/json": {"schema": {"type": "object"}, "example": example}}
    return {"requestBody": {"required": True, "content": content}}


def validated(model: type[_Model], body: dict[str, Any]) -> _Model:
    try:
        return model.model_validate(body)
    except ValidationError as error:
        raise ApiError(400, describe_errors(error.errors())) from None
