"""Reads the fields of a request's JSON the way that vLLM's validation does."""

import json
from array import array
from collections.abc import Mapping
from typing import Any, TypeAlias, TypeVar

from .errors import RenderError

T = TypeVar("T")
Ids: TypeAlias = "array[int]"
Json = dict[str, Any]
MAX_SALT_CHARS = 1024  # more than vLLM takes; each segment and each prompt pays for its length
MISTRAL_ID_CHARS = 9  # for Mistral, vLLM keeps the end of a call's id, except in a response


def field(owner: Any, key: str, kind: type[T], default: T) -> T:
    """Return an optional field of a request, or `default` if it is absent or null."""
    if not isinstance(owner, dict):
        raise RenderError("invalid", f"expected an object with `{key}`")
    value = owner.get(key)
    if value is None:
        return default
    if type(value) is not kind:
        raise RenderError("invalid", f"`{key}` is not of type {kind.__name__}")
    return value


def salt_of(body: Mapping[str, Any]) -> str | None:
    if len(salt := field(body, "cache_salt", str, "")) > MAX_SALT_CHARS:
        raise RenderError("too_large", f"its `cache_salt` has over {MAX_SALT_CHARS} characters")
    return salt or None


def present(owner: Json, *keys: str) -> Json:
    return {key: owner[key] for key in keys if owner.get(key) is not None}


def _ordered(owner: Json, *first: str) -> Json:
    """Return `owner` with those keys first, as validation leaves it. `tojson` shows the order."""
    return present(owner, *first) | owner


def tool_call(sent: Any, validated: bool) -> Json:
    function = field(sent, "function", dict, {})
    if "name" not in function:
        raise RenderError("invalid", "a tool call names no function")
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except ValueError:
            arguments = None
    function = function | {"arguments": arguments if isinstance(arguments, dict) else {}}
    function = _ordered(function, "arguments", "name") if validated else function
    return _ordered(sent | {"function": function}, "id", "function", "type")


def texts_of(message: Json) -> list[str]:
    if isinstance(content := message.get("content") or "", str):
        return [content]
    return [part if isinstance(part, str) else part["text"] for part in content]
