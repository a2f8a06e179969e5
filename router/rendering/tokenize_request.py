"""Converts a request to the form that a pod's /tokenize takes, which has fewer features."""

from collections.abc import Mapping
from typing import Any

from .chat import BILLING_LINE, check_all_text, implied_arguments
from .errors import RenderError
from .fields import MISTRAL_ID_CHARS, Json
from .prompt import Api, as_chat
from .quirks import EMPTY_ON, NO_QUIRKS, Quirks, has_calls, is_harmony_chat


def as_tokenize_request(
    body: Json, api: Api, quirks: Quirks = NO_QUIRKS
) -> Mapping[str, Any] | None:
    """Return the body for /tokenize, or None if the request has media or may have."""
    if api == "completions":
        return body if body.get("prompt_embeds") is None else None
    try:
        chat = as_chat(body, api, quirks)
        if implied := implied_arguments(chat):  # before vLLM 0.35, /tokenize lacks those fields
            own = chat.get("chat_template_kwargs") or {}
            chat = {**chat, "chat_template_kwargs": own | implied}
        check_all_text(chat)
    except (RenderError, RecursionError):
        return None
    messages = [_message(message) for message in chat.get("messages") or ()]
    # Before vLLM 0.36, /tokenize takes an empty list of tools otherwise than the chat API does.
    tools = chat.get("tools") or None
    return {**chat, "model": body.get("model"), "messages": messages, "tools": tools}


def is_equivalent(plain: Mapping[str, Any], body: Json, api: Api, quirks: Quirks) -> bool:
    """Return whether /tokenize gives `plain` the ids that `body` really gets, before truncation."""
    if api == "responses" and quirks.is_harmony:
        has_empty = any(EMPTY_ON in message for message in plain["messages"])
        return not has_empty and is_harmony_chat(body, plain)
    if api == "responses":  # /tokenize puts a call's arguments before its name
        return not (quirks.prints_whole_calls and has_calls(body))
    return api != "completions" or (type(plain.get("prompt")) is str and body.get("suffix") is None)


def without_refused_fields(plain: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the chat without what the real route takes, but /tokenize refuses for some models.

    Harmony refuses a JSON schema, which is no part of its prompt. Mistral's tokenizers refuse long
    ids of calls, of which the real route keeps the end.
    """
    messages = [_with_short_ids(message) for message in plain["messages"]]
    return {key: plain[key] for key in plain if key != "response_format"} | {"messages": messages}


def _with_short_ids(message: Json) -> Json:
    def short(owner: Json, key: str) -> Json:
        value = owner.get(key)
        return owner | {key: value[-MISTRAL_ID_CHARS:]} if isinstance(value, str) else owner

    if message["role"] == "assistant" and (calls := message.get("tool_calls")):
        return message | {"tool_calls": [short(call, "id") for call in calls]}
    return short(message, "tool_call_id")


def _message(sent: Json) -> Json:
    """Return a message for /tokenize, which ignores `reasoning_content` and refuses `input_text`.

    For Mistral and DeepSeek it refuses null content beside calls, and an empty list of calls.
    To vLLM an absent field means the same.
    """
    message = dict(sent)
    if not sent.get("tool_calls"):
        message.pop("tool_calls", None)
    elif sent.get("content") is None:
        message.pop("content", None)
    if sent.get("reasoning") is None and sent.get("reasoning_content") is not None:
        message["reasoning"] = sent["reasoning_content"]
    elif sent.get("reasoning") is not None:  # Mistral's tokenizers refuse two that differ
        message.pop("reasoning_content", None)
    if isinstance(parts := sent.get("content"), list):
        message["content"] = [part if isinstance(part, str) else _part(part) for part in parts]
    return message


def _part(sent: Json) -> Json:
    is_input = sent["type"] == "input_text" and not sent["text"].startswith(BILLING_LINE)
    return sent | {"type": "text"} if is_input else sent  # "text" would lose a billing line
