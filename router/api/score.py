"""POST /kv/v1/score."""

import difflib
import re
from array import array
from collections.abc import Mapping
from functools import lru_cache
from itertools import islice
from operator import attrgetter
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict, Field
from starlette.types import Receive, Scope, Send

from ...indexer import Prompt
from ..net.bodies import Body
from ..net.errors import ApiError
from ..proxy.editing import cache_salt_for, edited
from ..proxy.intake import context_of, reply_tokens_in
from ..rendering.prompt import Api
from ..rendering.renderer import Renderer
from ..routing.interface import Routing
from ..tenants.aliases import Aliases
from ..tenants.tenants import Tenants
from .rest import GUARDED, Json, TheFleet, json_body, part, read_json, validated

PATH, _EXAMPLE = "/kv/v1/score", {"model": "m", "tokens": [1, 2, 3]}
MAX_KEYS, MAX_KEY = 200, 40  # that are checked for a misspelling
_CACHE_KEYS = ("lora_name", "cache_salt")  # equal tokens have other blocks if these differ
_LIKE_THOSE = re.compile(
    r"(^|_)lora|adapter|salt|^image(s|_data|_hash)|^mm(_hash|$)|^extra_(key|body)"
)

_Unsigned = Annotated[int, Field(ge=0, lt=2**32)]

routes = APIRouter()


class Image(BaseModel):
    model_config = ConfigDict(strict=True)

    hash: str = Field(description="The identifier that the engine gives the item")
    offset: _Unsigned = Field(description="The position of its first placeholder token")
    length: _Unsigned | None = None


class ScoreRequest(BaseModel):
    """Token ids to score. The body of a chat or completions request may be sent instead."""

    model_config = ConfigDict(strict=True)

    model: str | None = None
    tokens: list[_Unsigned] = Field(fail_fast=True)
    lora_name: str | None = None
    cache_salt: str | None = None
    mm: list[Image] | None = None


@routes.post(PATH, dependencies=GUARDED, openapi_extra=json_body(_EXAMPLE))
async def score(
    request: Request,
    fleet: TheFleet,
    renderer: Annotated[Renderer, part("renderer")],
    router: Annotated[Routing, part("router")],
    api: Api | None = None,
    tenant: str | None = None,
    explain: bool = False,
    blocks: bool = False,
) -> Response:
    """The best pod for `tokens`, or for a forwarded route's body, and every pod with a hit."""
    body, error = await read_json(request, None if api else "tokens"), None
    if tenant is not None or request.app.state.aliases.splits:
        body = _as_forwarded(body, tenant, request.app.state.tenants, request.app.state.aliases)
    model = await fleet.resolve(body.fields.get("model"))
    if "tokens" in body.fields and api is None:
        prompts = [prompt_from_tokens(body.fields, model.lora_name)]
    else:
        api = api or api_of(body.fields)
        model = model._replace(lora_name=adapter_beside_text(body.fields) or model.lora_name)
        rendering = await renderer.render(body, api, model, attrgetter("authorization"))
        prompts, error = list(rendering.prompts), rendering.error
        if error and error.reason == "invalid":
            raise ApiError(400, str(error))
    context = context_of(prompts, reply_tokens_in(body.fields, api))
    scores = await router.score(model.name, prompts, context, explain=explain, blocks=blocks)
    if error:
        scores.unscored = str(error)
    return Json(scores)


async def plain_score(scope: Scope, receive: Receive, send: Send) -> None:
    """`score`, for a request with no query, without FastAPI's dependencies."""
    request, parts = Request(scope, receive), scope["app"].state
    parts.guard.check(request)
    reply = await score(request, parts.fleet, parts.renderer, parts.router)
    await reply(scope, receive, send)


def _as_forwarded(body: Body, name: str | None, tenants: Tenants, aliases: Aliases) -> Body:
    """Return the body with the model of its alias, and the salt of the tenant of that name."""
    changes, tenant = {}, None
    if name is not None:
        if not (tenant := tenants.by_name.get(name)):
            raise ApiError(404, f"there is no tenant named {name[:MAX_KEY]!r}")
        changes["cache_salt"] = cache_salt_for(tenant, body.fields)
    alias = body.fields.get("model")
    if (split := aliases.models_of(alias, None)) and alias not in split:
        if len(split) > 1:
            raise ApiError(400, f"{alias!r} is a split; score one of {', '.join(split)}")
        changes["model"] = next(iter(split))
    return edited(body, changes, tenant) if changes else body


def prompt_from_tokens(body: dict[str, Any], lora_name: str | None) -> Prompt:
    """Return the prompt in a body with `tokens`. `lora_name` is the adapter that `model` names."""
    is_read = isinstance(body["tokens"], array)
    if is_read and body.keys() <= {"model", "tokens"}:
        return Prompt(body["tokens"], lora_name)
    refuse_lookalikes(body, "mm")
    asked = validated(ScoreRequest, body | {"tokens": []} if is_read else body)
    tokens = body["tokens"] if is_read else asked.tokens
    images = [(image.hash, image.offset) for image in asked.mm or ()]
    return Prompt(tokens, asked.lora_name or lora_name, asked.cache_salt, images)


def adapter_beside_text(body: Mapping[str, Any]) -> str | None:
    """The `lora_name` in the body of a forwarded route."""
    refuse_lookalikes(body)
    if not isinstance(name := body.get("lora_name"), str | None):
        raise ApiError(400, "`lora_name` must be a string")
    return name


def api_of(body: Mapping[str, Any]) -> Api:
    if "messages" in body:
        return "messages" if "system" in body else "chat"
    if "input" in body:
        return "responses"
    if "prompt" in body:
        return "completions"
    raise ApiError(400, "the body needs `tokens`, `prompt`, `messages` or `input`")


def refuse_lookalikes(body: Mapping[str, Any], *also_understood: str) -> None:
    """Refuse a misspelt adapter or salt key: ignoring it would give another prompt's hit."""
    understood = (*_CACHE_KEYS, *also_understood)
    has_model = "model" in body or "model_name" in body
    for key, value in islice(body.items(), MAX_KEYS):
        if key not in understood and value and _is_lookalike(key[:MAX_KEY], has_model):
            known = ", ".join(f"`{name}`" for name in understood)
            raise ApiError(400, f"the key {key[:MAX_KEY]!r} is not understood; {known} are")


@lru_cache(maxsize=1024)
def _is_lookalike(key: str, has_model: bool) -> bool:
    plain, names = (
        key.lower().replace("-", "_"),
        _CACHE_KEYS if has_model else (*_CACHE_KEYS, "model"),
    )
    return bool(_LIKE_THOSE.search(plain) or difflib.get_close_matches(plain, names, 1, 0.8))
