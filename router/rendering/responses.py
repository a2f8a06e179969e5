"""Converts a /v1/responses request to the chat that vLLM makes of it."""

import json
from collections.abc import Mapping
from typing import Any

from .chat import UNSET, with_tools
from .errors import RenderError
from .fields import Json, field
from .quirks import EMPTY_ON, Quirks

# vLLM shows these to the model as functions, in words that change from release to release.
_REWRITTEN_TOOLS = ("custom", "namespace", "tool_search")


def has_rewritten_tools(body: Mapping[str, Any]) -> bool:
    tools = field(body, "tools", list, [])
    return any(field(tool, "type", str, "") in _REWRITTEN_TOOLS for tool in tools)


def as_chat(body: Mapping[str, Any], quirks: Quirks) -> Json:
    items = body.get("input")
    items = [{"role": "user", "content": items}] if isinstance(items, str) else items
    if not isinstance(items, list) or not items:
        raise RenderError("invalid", "`input` is not text or a list of items")
    instructions = field(body, "instructions", str, "")
    messages = [{"role": "system", "content": instructions}] if instructions else []
    for item in items:
        if quirks.is_harmony:
            messages.append(_harmony_message(item))
        else:
            _add(messages, item)
    arguments = field(body, "chat_template_kwargs", dict, {})
    if any(value in UNSET for value in arguments.values()):
        raise RenderError("unsupported", "the pod's flags decide what a null template argument is")
    is_words = items[-1].get("type", "message") in ("message", "reasoning")
    unfinished = is_words and items[-1].get("status") in ("in_progress", "incomplete")
    chat = {
        "messages": messages,
        "chat_template_kwargs": arguments,
        "reasoning_effort": field(body, "reasoning", dict, {}).get("effort"),
        "add_generation_prompt": not unfinished,
        "continue_final_message": unfinished,
        "truncate_prompt_tokens": None if body.get("truncation", "disabled") == "disabled" else -1,
    }
    if not (sent := field(body, "tools", list, [])):
        return chat
    return with_tools(
        chat, [{"function": each} for tool in sent for each in _functions(tool, quirks)]
    )


def _add(messages: list[Json], item: Any) -> None:
    kind = field(item, "type", str, "message")
    if kind in ("function_call", "custom_tool_call"):
        _assistant(messages).setdefault("tool_calls", []).append(_call(item))
    elif kind in ("function_call_output", "custom_tool_call_output"):
        call_id = item.get("call_id")
        messages.append({"role": "tool", "content": item.get("output"), "tool_call_id": call_id})
    elif kind == "reasoning":
        text = _first_text(item, "content" if item.get("content") else "summary")
        _assistant(messages, without="reasoning")["reasoning"] = text
    elif kind != "message":
        raise RenderError("unsupported", "`input` has an item that only the engine can render")
    elif item.get("role") == "assistant":
        _assistant(messages, without="content")["content"] = _first_text(item, "content")
    else:
        messages.append({key: item[key] for key in item if key != "type"})


def _harmony_message(item: Any) -> Json:
    """Return one item as a message. Harmony merges no items, and reads all the parts of each."""
    alone: list[Json] = []
    _add(alone, item)
    (message,) = alone
    if item.get("type") == "reasoning":
        parts = field(item, "content", list, [])  # it ignores a summary
        message["reasoning"] = "\n".join(field(part, "text", str, "") for part in parts)
        message |= {} if message["reasoning"] else {EMPTY_ON: "analysis" if parts else ""}
    elif item.get("role") == "assistant" and isinstance(parts := item.get("content"), list):
        texts = (field(part, "text", str, "") for part in parts)
        message["content"] = [{"type": "text", "text": text} for text in texts]
    if item.get("role") == "assistant" and not _first_text(item, "content"):
        message[EMPTY_ON] = "final"
    return message


def _call(item: Json) -> Json:
    name = _full_name(field(item, "namespace", str, ""), field(item, "name", str, ""))
    if item["type"] == "custom_tool_call":
        arguments = json.dumps({"input": field(item, "input", str, "")}, ensure_ascii=False)
    else:
        arguments = field(item, "arguments", str, "")
    function = {"name": name, "arguments": arguments}
    return {"id": item.get("call_id"), "function": function, "type": "function"}


def _full_name(namespace: str, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def _assistant(messages: list[Json], without: str | None = None) -> Json:
    """Return the assistant message to add to: the last one, unless it already has `without`."""
    if not messages or messages[-1].get("role") != "assistant" or without in messages[-1]:
        messages.append({"role": "assistant"})
    return messages[-1]


def _first_text(item: Json, key: str) -> str:
    """Return the text of the item's first part. vLLM ignores an assistant's further parts."""
    if isinstance(text := item.get(key), str):
        return text
    parts = field(item, key, list, [])
    return field(parts[0], "text", str, "") if parts else ""


def _functions(tool: Any, quirks: Quirks) -> list[Json]:
    """Return the functions that the model sees for a tool. A built-in tool has none."""
    kind = field(tool, "type", str, "")
    if kind == "tool_search":
        raise RenderError("unsupported", "the request has a tool that only the engine can render")
    if kind == "namespace":
        space, members = field(tool, "name", str, ""), field(tool, "tools", list, [])
        inner = (each for member in members for each in _functions(member, quirks))
        return [each | {"name": _full_name(space, field(each, "name", str, ""))} for each in inner]
    if kind == "custom":
        return [_custom_function(tool, quirks)] if quirks.release >= (0, 32) else []
    return [tool] if kind == "function" else []


def _custom_function(tool: Json, quirks: Quirks) -> Json:
    """Return a custom tool as that release words it. Only pods with no render route need this."""
    if quirks.release < (0, 36):
        own, what = {"description": tool.get("description")}, "freeform text"
    else:
        own = {"description": _custom_description(tool), "defer_loading": tool.get("defer_loading")}
        what = "text"
    text = {"type": "string", "description": f"The {what} payload for this tool."}
    schema = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    return own | {"name": tool.get("name"), "parameters": schema | {"additionalProperties": False}}


def _custom_description(tool: Json) -> Any:
    own, form = tool.get("description"), field(tool, "format", dict, {})
    if form.get("type") != "grammar":
        return own
    syntax, definition = field(form, "syntax", str, ""), field(form, "definition", str, "")
    rule = f"The `input` argument must match this {syntax} grammar:\n{definition}"
    return f"{own}\n\n{rule}" if own else rule
