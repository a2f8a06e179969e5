"""A /v1/responses request as the chat that vLLM makes of it."""

from collections.abc import Mapping
from typing import Any

from ..errors import RenderError
from .chat import UNSET, Json, field

# vLLM shows these to the model as functions of its own making, and drops the other built-in tools.
_REWRITTEN_TOOLS = ("custom", "namespace", "tool_search")


def as_chat(body: Mapping[str, Any]) -> Json:
    items = body.get("input")
    items = [{"role": "user", "content": items}] if isinstance(items, str) else items
    if not isinstance(items, list) or not items:
        raise RenderError("invalid", "`input` is not text or a list of items")
    instructions = field(body, "instructions", str, "")
    messages = [{"role": "system", "content": instructions}] if instructions else []
    for item in items:
        _add(messages, item)
    arguments = field(body, "chat_template_kwargs", dict, {})
    if any(value in UNSET for value in arguments.values()):
        raise RenderError("unsupported", "the pod's flags decide what a null template argument is")
    is_words = items[-1].get("type", "message") in ("message", "reasoning")
    unfinished = is_words and items[-1].get("status") in ("in_progress", "incomplete")
    return {
        "messages": messages,
        "tools": _tools(field(body, "tools", list, [])),
        "chat_template_kwargs": arguments,
        "reasoning_effort": field(body, "reasoning", dict, {}).get("effort"),
        "add_generation_prompt": not unfinished,
        "continue_final_message": unfinished,
        "truncate_prompt_tokens": None if body.get("truncation", "disabled") == "disabled" else -1,
    }


def _add(messages: list[Json], item: Any) -> None:
    kind = field(item, "type", str, "message")
    if kind == "function_call" and not item.get("namespace"):
        function = {key: field(item, key, str, "") for key in ("name", "arguments")}
        call = {"id": item.get("call_id"), "function": function, "type": "function"}
        _assistant(messages).setdefault("tool_calls", []).append(call)
    elif kind == "function_call_output":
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


def _assistant(messages: list[Json], without: str | None = None) -> Json:
    """Reasoning, words and calls that follow one another are one message, until one repeats."""
    if not messages or messages[-1].get("role") != "assistant" or without in messages[-1]:
        messages.append({"role": "assistant"})
    return messages[-1]


def _first_text(item: Json, key: str) -> str:
    """vLLM ignores an assistant's further parts."""
    if isinstance(text := item.get(key), str):
        return text
    parts = field(item, key, list, [])
    return field(parts[0], "text", str, "") if parts else ""


def _tools(sent: list[Any]) -> list[Json] | None:
    if any(field(tool, "type", str, "") in _REWRITTEN_TOOLS for tool in sent):
        raise RenderError("unsupported", "the request has a tool that only the engine can render")
    functions = [{"function": tool} for tool in sent if tool.get("type") == "function"]
    return functions if sent else None
