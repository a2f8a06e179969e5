"""What the body of POST /kv/v1/score asks about."""

import difflib
import re
from array import array
from collections.abc import Mapping
from functools import lru_cache
from itertools import islice
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from ...indexer import Prompt
from ..net.errors import ApiError
from ..rendering.prompt import Api
from .rest import validated

MAX_KEYS, MAX_KEY = 200, 40  # that are checked for a misspelling
_PARTING = ("lora_name", "cache_salt")  # equal tokens have other blocks if these differ
_LIKE_THOSE = re.compile(
    r"(^|_)lora|adapter|salt|^image(s|_data|_hash)|^mm(_hash|$)|^extra_(key|body)"
)

_Unsigned = Annotated[int, Field(ge=0, lt=2**32)]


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


def prompt_from_tokens(body: dict[str, Any], lora_name: str | None) -> Prompt:
    """`lora_name` is the adapter that `model` names, if any."""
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
    """Passing over such a key would give the hit of another prompt."""
    understood = (*_PARTING, *also_understood)
    has_model = "model" in body or "model_name" in body
    for key, value in islice(body.items(), MAX_KEYS):
        if key not in understood and value and _is_lookalike(key[:MAX_KEY], has_model):
            known = ", ".join(f"`{name}`" for name in understood)
            raise ApiError(400, f"the key {key[:MAX_KEY]!r} is not understood; {known} are")


@lru_cache(maxsize=1024)
def _is_lookalike(key: str, has_model: bool) -> bool:
    plain, names = key.lower().replace("-", "_"), _PARTING if has_model else (*_PARTING, "model")
    return bool(_LIKE_THOSE.search(plain) or difflib.get_close_matches(plain, names, 1, 0.8))
