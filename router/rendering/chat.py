"""Turns a chat request into the text that vLLM would tokenize.

vLLM does not hand a template the client's JSON: it rebuilds each message and tool, and every
dropped, added or moved key can change the text. Nothing here changes the request itself.
"""

from collections.abc import Mapping
from typing import Any

from .errors import RenderError
from .fields import Json, field, present, tool_call
from .template import ChatTemplate
from .tokenizer import Tokenizer

# The kinds of content part that are plain text, and the key that holds it.
_TEXT_KEYS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
}
BILLING_LINE = "x-anthropic-billing-header"  # differs in every request, so vLLM drops it
UNSET = (None, "auto")  # as the value of a template argument
_END_MARK = "CONTINUE_FINAL_MESSAGE_TAG"  # transformers' own, in case a template measures it


def without_billing_line(text: str) -> str:
    return text.partition("\n")[2] if text.startswith(BILLING_LINE) else text


def check_all_text(body: Mapping[str, Any]) -> None:
    for sent in field(body, "messages", list, []):
        _message(sent, True, False)


def chat_text(
    body: Mapping[str, Any], tokenizer: Tokenizer, validated: bool = True, on_loop: bool = False
) -> str:
    """Return the chat's text. `validated` is False if vLLM made the messages: keys keep order."""
    template, variables = template_and_variables(body, tokenizer, validated)
    if variables.pop("continue_final_message"):
        return _run_to_continue(template, variables, on_loop)
    return _run(template, variables, on_loop)


def template_and_variables(
    body: Mapping[str, Any], tokenizer: Tokenizer, validated: bool = True
) -> tuple[ChatTemplate, Json]:
    variables = {**tokenizer.special_tokens, **_arguments(body)}
    template = tokenizer.templates.get("default")
    if variables["tools"] is not None:
        template = tokenizer.templates.get("tool_use", template)
    if template is None and tokenizer.renderer:
        raise RenderError("no_template", f"vLLM renders its chats with {tokenizer.renderer}")
    if template is None:
        raise RenderError("no_template", "the model has no chat template; set `chat_template`")

    sent = field(body, "messages", list, [])
    messages = [_message(message, template.takes_parts, validated) for message in sent]
    if not messages:
        raise RenderError("invalid", "there are no `messages`")
    if not template.knows_developer and "developer" in [m["role"] for m in messages]:
        messages = _developer_as_system(messages)
    variables["messages"] = messages
    return template, variables


def implied_arguments(body: Mapping[str, Any]) -> Json:
    """Return the template variables that fields other than `chat_template_kwargs` set."""
    implied = {key: body.get(key) for key in ("documents", "reasoning_effort")}
    effort, own = implied["reasoning_effort"], field(body, "chat_template_kwargs", dict, {})
    if effort is not None and "enable_thinking" not in own:
        implied["enable_thinking"] = effort != "none"
    return {key: value for key, value in implied.items() if value not in UNSET}


def _arguments(body: Mapping[str, Any]) -> Json:
    """Return the template's variables. Later sources win, and null and "auto" mean "not set"."""
    own = field(body, "chat_template_kwargs", dict, {})
    if body.get("chat_template") is not None or own.get("chat_template") is not None:
        raise RenderError("unsupported", "the request brings its own chat template")
    standard = {
        "add_generation_prompt": field(body, "add_generation_prompt", bool, True),
        "continue_final_message": field(body, "continue_final_message", bool, False),
        **implied_arguments(body),
    }
    arguments: Json = {"tools": None, "documents": None}
    if tools := field(body, "tools", list, []):  # to the chat API, an empty list is null
        arguments["tools"] = [_tool(tool) for tool in tools]
    for key, value in (*own.items(), *standard.items()):
        if value not in UNSET:
            arguments[key] = value
    return arguments


def with_tools(chat: Json, tools: list[Json]) -> Json:
    """Return the chat with those tools. Other APIs than chat do show the template an empty list."""
    if tools:
        return chat | {"tools": tools}
    arguments: Json = {"tools": []} | field(chat, "chat_template_kwargs", dict, {})
    return chat | {"chat_template_kwargs": arguments}


def _tool(sent: Any) -> Json:
    function = field(sent, "function", dict, {})
    if "name" not in function or sent.get("type", "function") != "function":
        raise RenderError("invalid", "a tool is not a named function")
    deferred = present(sent, "defer_loading")
    rebuilt = {key: function.get(key) for key in ("name", "description", "parameters")}
    rebuilt |= present(function, "strict") | deferred | present(function, "defer_loading")
    return {"type": "function", "function": rebuilt, **deferred}


def _message(sent: Any, as_parts: bool, validated: bool) -> Json:
    role = field(sent, "role", str, "")
    if not role:
        raise RenderError("invalid", "a message has no `role`")
    is_bare = len(sent) == 2 and type(sent.get("content")) is str
    if is_bare and not as_parts and not sent["content"].startswith(BILLING_LINE):
        return {"role": role, "content": sent["content"]}
    parts = _parts(sent)
    message: Json = {"role": role, "content": parts}
    if role == "tool" or not as_parts:
        message["content"] = "\n".join(p["text"] for p in parts if p["text"] or as_parts)
    if role == "assistant":
        if calls := field(sent, "tool_calls", list, []):
            message["tool_calls"] = [tool_call(call, validated) for call in calls]
        if names := present(sent, "reasoning", "reasoning_content"):
            text = field(sent, next(iter(names)), str, "")  # templates know it by three names
            message = {"thinking": text, **message, "reasoning": text, "reasoning_content": text}
    elif role == "tool":
        message |= present(sent, "tool_call_id")
    message |= present(sent, "name", "task")
    if role == "developer" and sent.get("tools") is not None:
        raise RenderError("unsupported", "a developer message brings its own tools")
    return message


def _parts(message: Json) -> list[Json]:
    content = message.get("content")
    if not content and message["role"] == "assistant" and message.get("refusal"):
        content = field(message, "refusal", str, "")
    parts = []
    for part in [content] if isinstance(content, str) else field(message, "content", list, []):
        sent = {"type": "text", "text": part} if isinstance(part, str) else part
        key = _TEXT_KEYS.get(field(sent, "type", str, ""))
        if key is None or sent.get("uuid") is not None:
            raise RenderError("multimodal", "a message has content other than text")
        if not isinstance(text := sent.get(key), str):
            raise RenderError("invalid", f"a content part has no `{key}`")
        if (message["role"], sent["type"]) == ("system", "text") and text.startswith(BILLING_LINE):
            text = without_billing_line(text)
            if not text:
                continue
        extras = {name: sent[name] for name in sent if name not in ("type", "text", "closed", key)}
        parts.append({"type": "text", "text": text, **extras})
    return parts


def _developer_as_system(messages: list[Json]) -> list[Json]:
    """Return the messages with one system message, at the start, as many templates require."""
    system = [m for m in messages if m["role"] in ("system", "developer")]
    others = [m for m in messages if m["role"] not in ("system", "developer")]
    if len(system) == 1 and system[0] is messages[0]:
        return [system[0] | {"role": "system"}, *others]
    contents = (message["content"] for message in system)
    texts = (c if isinstance(c, str) else "\n".join(p["text"] for p in c) for c in contents)
    return [{"role": "system", "content": "\n\n".join(filter(None, texts))}, *others]


def _run(template: ChatTemplate, variables: Json, on_loop: bool) -> str:
    try:
        return template.render(variables, on_loop)
    except Exception as error:  # its message may quote the prompt, so only its type goes on
        raise RenderError(
            "template_failed", f"the chat template raised {type(error).__name__}"
        ) from None


def _run_to_continue(template: ChatTemplate, variables: Json, on_loop: bool) -> str:
    """Return the chat's text, cut off where the last message's own text ends."""
    last = variables["messages"][-1]
    if variables["add_generation_prompt"] or last["content"] == []:
        raise RenderError(
            "invalid", "`continue_final_message` needs text, and `add_generation_prompt` false"
        )
    owner, key = (
        (last, "content") if type(last["content"]) is str else (last["content"][-1], "text")
    )
    words = owner[key].strip()
    owner[key] += f"{_END_MARK} "
    text, mark, rest = _run(template, variables, on_loop).rpartition(_END_MARK)
    if not mark or words not in text:
        raise RenderError("template_failed", "the chat template drops the message to continue")
    # A template that trimmed the space after the mark would have trimmed the message's own.
    return text if rest.startswith(" ") else text.rstrip()
