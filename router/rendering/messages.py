"""Converts a /v1/messages request to the chat request that vLLM makes of it."""

import json
from collections.abc import Mapping
from typing import Any

from .chat import BILLING_LINE, with_tools
from .errors import FallbackReason, RenderError
from .fields import Json, field
from .quirks import Quirks

_UNSEEN_BLOCKS = ("redacted_thinking", "tool_reference")


def as_chat(body: Mapping[str, Any], quirks: Quirks) -> Json:
    sent, system = field(body, "messages", list, []), body.get("system")
    lead = system if isinstance(system, str) else _system_text(body, "system")
    inline = [_system_text(m, "content") for m in sent if field(m, "role", str, "") == "system"]
    if any(inline) and quirks.merges_system:
        lead += "".join(inline)
        sent = [message for message in sent if message.get("role") != "system"]
    messages = [{"role": "system", "content": lead}] if lead else []
    chat = {
        "messages": messages + [made for message in sent for made in _messages(message)],
        "chat_template_kwargs": body.get("chat_template_kwargs"),
        "reasoning_effort": field(body, "output_config", dict, {}).get("effort"),
    }
    if field(body, "thinking", dict, {}).get("type") in ("disabled", "between_tools"):
        chat["reasoning_effort"] = quirks.least_effort
    if body.get("tools") is None:
        return chat
    return with_tools(chat, [_tool(tool) for tool in field(body, "tools", list, [])])


def _system_text(owner: Mapping[str, Any], key: str) -> str:
    blocks = _blocks(owner, key)
    if any(field(block, "type", str, "") != "text" for block in blocks):
        raise RenderError("unsupported", "a system message has content other than text")
    texts = (field(block, "text", str, "") for block in blocks)
    return "".join(text for text in texts if not text.startswith(BILLING_LINE))


def _blocks(owner: Mapping[str, Any], key: str) -> list[Any]:
    if isinstance(text := owner.get(key), str):
        return [{"type": "text", "text": text}]
    return field(owner, key, list, [])


def _messages(sent: Json) -> list[Json]:
    """Return the chat messages for one message. Each tool result gets its own, and goes first."""
    role = sent.get("role")
    if role == "system":
        text = _system_text(sent, "content")
        return [{"role": role, "content": text}] if text else []
    if isinstance(sent.get("content"), str):
        return [{"role": role, "content": sent["content"]}]
    results: list[Json] = []
    parts: list[Json] = []
    thoughts: list[str] = []
    message: Json = {"role": role, "content": parts}
    for block in field(sent, "content", list, []):
        kind = field(block, "type", str, "")
        if kind == "text":
            parts += [{"type": "text", "text": block["text"]}] if block.get("text") else []
        elif kind == "thinking" and block.get("thinking") is not None:
            thoughts.append(field(block, "thinking", str, ""))
        elif kind == "tool_use" and block.get("id"):  # vLLM would make an id from its clock
            message.setdefault("tool_calls", []).append(_tool_call(block))
        elif kind == "tool_result" and role == "user":
            results.append(_tool_result(block))
        elif kind not in _UNSEEN_BLOCKS:
            raise _not_text(kind)
    if thoughts:
        message["reasoning"] = "".join(thoughts)
    return [*results, message] if parts or role != "user" else results


def _not_text(kind: str) -> RenderError:
    reason: FallbackReason = "multimodal" if kind == "image" else "unsupported"
    return RenderError(reason, "a message has a block that only the engine can render")


def _tool_call(block: Json) -> Json:
    arguments = json.dumps(field(block, "input", dict, {}))
    function = {"name": field(block, "name", str, ""), "arguments": arguments}
    return {"id": block["id"], "type": "function", "function": function}


def _tool_result(block: Json) -> Json:
    items = [(field(item, "type", str, ""), item) for item in _blocks(block, "content")]
    for kind, _ in items:
        if kind in ("image", "tool_reference"):
            raise _not_text(kind)
    text = "\n".join(field(item, "text", str, "") for kind, item in items if kind == "text")
    return {"role": "tool", "tool_call_id": field(block, "tool_use_id", str, ""), "content": text}


def _tool(sent: Any) -> Json:
    schema = field(sent, "input_schema", dict, {})
    function = {key: sent.get(key) for key in ("name", "description", "strict", "defer_loading")}
    function["parameters"] = schema if "type" in schema else schema | {"type": "object"}
    return {"type": "function", "function": function}
