"""Finds the quirks: the ways in which vLLM turns a request into a chat differently by model."""

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..engines.client import PodError
from .fields import Json, texts_of

EFFORTS = ("none", "low", "medium", "high", "xhigh", "max")
GREETING = [{"role": "user", "content": "Hi"}]
LATEST = (0, 36)
HARMONY_START = [200006, 17360, 200008]  # <|start|>system<|message|>
# Marks an assistant's empty message with its harmony channel. Only a response keeps such a message.
EMPTY_ON = "empty_on_channel"


class Quirks(NamedTuple):
    merges_system: bool = False  # later system messages of /v1/messages join the first
    least_effort: str = "none"  # the `reasoning_effort` that stands for disabled thinking
    is_harmony: bool = False  # each item of /v1/responses stays a message of its own
    prints_whole_calls: bool = False  # as JSON, so the order of a call's keys changes the ids
    release: tuple[int, int] = LATEST  # of vLLM, which words custom tools its own way


NO_QUIRKS = Quirks()


class BadRequest(PodError):
    """The pod has answered 400."""


def depends_on_quirks(body: Json, api: str) -> bool:
    has_system = _has(body.get("messages"), "role", "system")
    does_not_think = _has([body.get("thinking")], "type", "disabled", "between_tools")
    return api == "responses" or (api == "messages" and (has_system or does_not_think))


def has_calls(response: Json) -> bool:
    return _has(response.get("input"), "type", "function_call", "custom_tool_call")


def _has(items: Any, key: str, *values: str) -> bool:
    items = items if isinstance(items, list) else ()
    return any(isinstance(item, dict) and item.get(key) in values for item in items)


def least_effort(prompts: Mapping[str, object]) -> str:
    """Return the effort for disabled thinking: "low" if "none" is refused or acts as another.

    `prompts` has the greeting at each effort, or None where that was refused.
    """
    others = (prompts[effort] for effort in EFFORTS[1:])
    return "low" if prompts["none"] in (None, *others) else "none"


def is_harmony(ids: Sequence[int]) -> bool:
    return list(ids[: len(HARMONY_START)]) == HARMONY_START


def is_harmony_chat(body: Mapping[str, Any], chat: Mapping[str, Any]) -> bool:
    """Return whether harmony renders the response as it does that chat, but for `EMPTY_ON`."""
    others = (each for each in chat["messages"] if each["role"] not in ("assistant", "tool"))
    is_plain = body.get("instructions") != "" and not body.get("previous_input_messages")
    return is_plain and all(texts_of(message)[0] for message in others)


def release_of(version: str) -> tuple[int, int]:
    """Return vLLM's release, at most LATEST. A build from source with no tags calls itself 0.1."""
    found = re.match(r"0\.(\d\d)\b", version)
    return min((0, int(found[1])), LATEST) if found else LATEST


def _one_call(**extra: str) -> Json:
    function, call_id = {"name": "f", "arguments": "{}", **extra}, "123456789"
    call = {"id": call_id, "type": "function", "function": function}
    result = {"role": "tool", "tool_call_id": call_id, "content": "Done"}
    return {"messages": [*GREETING, {"role": "assistant", "tool_calls": [call]}, result]}


async def probe(
    api: str,
    tokenize: Callable[[Json], Awaitable[Sequence[int]]],
    count_tokens: Callable[[Json], Awaitable[int]],
) -> Quirks:
    """Return the quirks that matter to `api`, found through two routes that every pod has."""
    if api == "responses":
        if is_harmony(await tokenize({"messages": GREETING})):
            return Quirks(is_harmony=True)
        try:
            usual, marked = await tokenize(_one_call()), await tokenize(_one_call(unknown="key"))
        except BadRequest:  # a template that prints whatever it is given would have taken both
            return NO_QUIRKS
        return Quirks(prints_whole_calls=usual != marked)
    prompts: dict[str, object] = {}
    for effort in EFFORTS:
        try:
            prompts[effort] = await tokenize({"messages": GREETING, "reasoning_effort": effort})
        except BadRequest:
            prompts[effort] = None
    late = [*GREETING, {"role": "system", "content": " b"}]
    merged = await count_tokens({"system": "a b", "messages": GREETING})
    try:
        merges = await count_tokens({"system": "a", "messages": late}) == merged
    except BadRequest:  # a merged message would have been taken
        merges = False
    return Quirks(merges, least_effort(prompts))
