"""A request in the form that a pod's /tokenize takes, which knows less than the real routes."""

from collections.abc import Mapping
from typing import Any

from ..errors import RenderError
from .chat import BILLING_LINE, Json, implied_arguments, is_all_text
from .prompt import Api, as_chat


def as_plain_text(body: Json, api: Api) -> Mapping[str, Any] | None:
    """None if the request has media, or may have."""
    if api == "completions":
        return body if body.get("prompt_embeds") is None else None
    try:
        chat = as_chat(body, api, None)  # with no template, as this may run on the event loop
        if implied := implied_arguments(chat):  # before vLLM 0.35, /tokenize lacks those fields
            own = chat.get("chat_template_kwargs") or {}
            chat = {**chat, "chat_template_kwargs": own | implied}
    except RenderError:
        return None
    if not is_all_text(chat):
        return None
    messages = [_message(message) for message in chat.get("messages") or ()]
    return {**chat, "model": body.get("model"), "messages": messages}


def is_faithful(plain: Mapping[str, Any], body: Json, api: Api) -> bool:
    """Whether /tokenize gives `plain` the ids that the real route gives `body`, until truncated."""
    if api == "completions":
        return isinstance(body.get("prompt"), str) and body.get("suffix") is None
    if plain.get("tools") and body.get("tool_choice") in ("none", {"type": "none"}):
        return False  # a flag may have the pod drop them
    # It would put the keys of these calls in another order.
    return api != "responses" or not any("tool_calls" in message for message in plain["messages"])


def _message(sent: Json) -> Json:
    """/tokenize ignores `reasoning_content`, and refuses `input_text`."""
    message = dict(sent)
    if sent.get("reasoning") is None and sent.get("reasoning_content") is not None:
        message["reasoning"] = sent["reasoning_content"]
    if isinstance(parts := sent.get("content"), list):
        message["content"] = [part if isinstance(part, str) else _part(part) for part in parts]
    return message


def _part(sent: Json) -> Json:
    is_input = sent["type"] == "input_text" and not sent["text"].startswith(BILLING_LINE)
    return sent | {"type": "text"} if is_input else sent  # "text" would lose a billing line
