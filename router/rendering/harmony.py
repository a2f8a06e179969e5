"""Renders the chats of gpt-oss as vLLM 0.36 does. Importing this needs the `harmony` extra.

The library gives the vocabulary, the system message and the text that describes tools. Messages are
framed here: their text can then come from the token cache, and vLLM reorders a call's header too.
"""

import json
import os
import re
from array import array
from collections.abc import Iterator, Mapping
from datetime import date
from functools import lru_cache
from typing import Any, NamedTuple

import openai_harmony as library

from ...cext.text.token_cache import TokenCache
from .errors import RenderError
from .fields import Ids, Json, field, salt_of, texts_of
from .quirks import EMPTY_ON, is_harmony_chat

START, CHANNEL, MESSAGE, END, CALL = 200006, 200005, 200008, 200007, 200012
# The library keeps the GIL, for a time that grows with the square of a word's length. So it gets
# short segments, which end where the vocabulary's own pattern always ends a word.
SEGMENT_CHARS = 512
MAX_TOOLS_CHARS = 1 << 17  # as JSON; they are described in one call
_WORD_ENDS = r'\Z|(?<=\S)(?= )|(?<=\n)(?=[^\s/])|(?<=[^\W_])(?=[",\uff0c。])|(?<=[a-z])(?=[0-9])'
_SEGMENT = re.compile(rf".{{1,{SEGMENT_CHARS}}}(?:{_WORD_ENDS})", re.DOTALL)


class _Message(NamedTuple):
    author: str
    texts: list[str]  # each is tokenized alone
    channel: str = ""
    end: int = END

    def framed(self) -> list[int | str]:
        channel: list[int | str] = [CHANNEL, self.channel] if self.channel else []
        return [START, self.author, *channel, MESSAGE, *self.texts, self.end]


class Harmony:
    def __init__(self, merges_system: bool) -> None:
        self.merges_system = merges_system
        _encoding()

    def split(self, text: str) -> list[str]:
        return list(_segments(text))

    def token_ids(self, text: str) -> Ids:
        return array("I", _encoding().encode(text, disallowed_special=()))

    def chat_ids(
        self, chat: Mapping[str, Any], body: Mapping[str, Any], is_response: bool, cache: TokenCache
    ) -> Ids:
        if is_response and not _is_like_a_chat(body, chat):
            raise RenderError("unsupported", "harmony has no chat that is like this response")
        salt, ids = salt_of(body), array("I")
        messages = [*_conversation(chat, salt, in_order=is_response)]
        # Reasoning is dropped once it has led to an answer.
        answer = max((i for i, one in enumerate(messages) if one.channel == "final"), default=0)
        for place, message in enumerate(messages):
            if message.channel != "analysis" or place > answer:
                for each in message.framed():
                    ids.extend([each] if isinstance(each, int) else cache.encode(self, each, salt))
        return ids + array("I", [START]) + self.token_ids("assistant")


@lru_cache
def _encoding() -> library.HarmonyEncoding:
    return library.load_harmony_encoding("HarmonyGptOss")


def _segments(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        if not (segment := _SEGMENT.match(text, start)):
            raise RenderError("unsupported", f"it has {SEGMENT_CHARS} characters with no break")
        yield segment[0]
        start = segment.end()


def _is_like_a_chat(body: Mapping[str, Any], chat: Mapping[str, Any]) -> bool:
    """Return whether a response renders like its chat, which has no built-in tools."""
    items = body["input"] if isinstance(body["input"], list) else []
    has_functions = all(tool.get("type") == "function" for tool in body.get("tools") or ())
    has_namespace = any(item.get("namespace") for item in items)
    return has_functions and not has_namespace and is_harmony_chat(body, chat)


def _conversation(chat: Mapping[str, Any], salt: str | None, in_order: bool) -> Iterator[_Message]:
    """Yield the messages. A result is named by the last call with its id (so far if in order)."""
    sent, tools = chat["messages"], field(chat, "tools", list, [])
    # The variable is the one that pins the date of vLLM's own prompts.
    today = os.environ.get("VLLM_SYSTEM_START_DATE") or date.today().isoformat()
    effort = field(chat, "reasoning_effort", str, "medium")
    yield _Message("system", [_system_text(effort, today, bool(tools))])
    first = [_instructions(sent[0])] if sent[0]["role"] in ("system", "developer") else []
    if tools:
        yield _Message("developer", ["\n\n".join([*first, _tools_text(tools, salt)])])
    elif first and any(texts_of(sent[0])):
        yield _Message("developer", first)
    names = {} if in_order else {k: v for one in sent for k, v in _called(one).items()}
    for message in sent[len(first) :]:
        if in_order:
            names |= _called(message)
        yield from _messages(message, names, in_order)


def _called(message: Json) -> dict[str, str]:
    return {call["id"]: call["function"]["name"] for call in message.get("tool_calls") or ()}


def _instructions(message: Json) -> str:
    if message.get("content") in (None, []):
        raise RenderError("unsupported", "a system message has no content")
    return "# Instructions\n\n" + "".join(texts_of(message))


def _messages(sent: Json, names: dict[str, str], is_response: bool) -> Iterator[_Message]:
    role, texts = sent["role"], texts_of(sent)
    if role in ("system", "developer"):
        yield _Message("developer", [_instructions(sent)])
    elif role == "user":
        yield _Message(role, texts)
    elif role == "tool":
        author = f"functions.{names.get(sent['tool_call_id'], '')}"
        yield _Message(author, ["".join(texts)], "commentary to=assistant")
    elif role == "assistant" and is_response and EMPTY_ON in sent:
        yield _Message(role, texts, sent[EMPTY_ON])
    elif role == "assistant":
        calls = sent.get("tool_calls") or ()
        if calls and any(texts):
            yield _Message(role, ["".join(texts)], "commentary")
        if thought := field(sent, "reasoning", str, field(sent, "reasoning_content", str, "")):
            yield _Message(role, [thought], "analysis")
        for function in (call["function"] for call in calls):
            author, arguments = f"{role} to=functions.{function['name']}", function["arguments"]
            yield _Message(author, [arguments or ""], "commentary json", CALL)
        if texts[0] and not calls:
            yield _Message(role, texts, "final")
    else:
        raise RenderError("unsupported", "a message has a role that harmony does not know")


@lru_cache
def _system_text(effort: str, today: str, has_tools: bool) -> str:
    level = library.ReasoningEffort[effort.upper()]
    content = library.SystemContent(reasoning_effort=level, conversation_start_date=today)
    return _text_of(library.Role.SYSTEM, content, has_tools)


def _tools_text(tools: list[Json], salt: str | None) -> str:
    functions = (tool["function"] for tool in tools)
    fields = [
        (one["name"], one.get("description") or "", one.get("parameters")) for one in functions
    ]
    if len(listed := json.dumps(fields, separators=(",", ":"))) > MAX_TOOLS_CHARS:
        raise RenderError("unsupported", f"its tools take over {MAX_TOOLS_CHARS} characters")
    return _described(listed, salt)


@lru_cache(64)
def _described(listed: str, salt: str | None) -> str:
    """Return the text that describes the tools. The salt separates tenants, as in `TokenCache`."""
    list(_segments(listed.encode().decode("unicode_escape")))  # refuses a word that would take long
    tools = [library.ToolDescription.new(*fields) for fields in json.loads(listed)]
    return _text_of(library.Role.DEVELOPER, library.DeveloperContent().with_function_tools(tools))


def _text_of(role: library.Role, content: library.Content, has_tools: bool = False) -> str:
    options = library.RenderOptions(conversation_has_function_tools=has_tools)
    ids = _encoding().render(library.Message.from_role_and_content(role, content), options)
    return str(_encoding().decode(ids[ids.index(MESSAGE) + 1 : -1]))
