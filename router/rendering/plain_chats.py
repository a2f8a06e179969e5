"""Renders chats whose messages are only a role and a text, with no Jinja if their form is known.

A chat's form is all that the template gets but those texts: the roles, the tools and the options.
"""

from collections.abc import Mapping
from sys import getsizeof
from typing import Any

import msgspec

from ...cext.text.token_cache import TokenCache
from .chat import BILLING_LINE, template_and_variables
from .errors import RenderError
from .fields import MAX_SALT_CHARS, Ids
from .prompt import CHARS_PER_TOKEN, MAX_PARTS_ON_LOOP, MAX_TOKENS, encode
from .specializing import Specialized
from .tokenizer import Tokenizer

CAPACITY_BYTES = 16 << 20
ENTRY_BYTES = 300
MAX_OPTIONS_BYTES = 512 << 10  # so that one form cannot flush the rest
ROLES = {"system": "s", "user": "u", "assistant": "a"}
# The other fields that rendering reads. Those that are null count as absent.
IN_FORM = (
    "add_generation_prompt",
    "chat_template_kwargs",
    "documents",
    "reasoning_effort",
    "tools",
)
NOT_PLAIN = (
    "add_special_tokens",
    "chat_template",
    "continue_final_message",
    "truncate_prompt_tokens",
    "truncation_side",
)
_READ = frozenset(IN_FORM + NOT_PLAIN)
_Form = tuple[Tokenizer, str | None, str, bytes]  # with the salt, the roles and the options


class PlainChats:
    """Specialized templates, by form. Like token ids, they are kept apart by `cache_salt`.

    Threads may share it: a race can only lose an entry, or miscount its size.
    """

    def __init__(self, cache: TokenCache) -> None:
        self._cache = cache
        self._specialized: dict[_Form, Specialized] = {}
        self._misses: dict[_Form, int] = {}
        self._bytes = 0

    def ids(self, body: Mapping[str, Any], tokenizer: Tokenizer, on_loop: bool) -> "Ids | None":
        """Return the ids that `render` would, or None if that must be called. It raises alike."""
        messages, salt = body.get("messages"), body.get("cache_salt")
        if type(messages) is not list or len(messages) > MAX_PARTS_ON_LOOP:
            return None
        if salt is not None and not (type(salt) is str and 0 < len(salt) <= MAX_SALT_CHARS):
            return None
        roles, texts = "", []
        try:
            for message in messages:
                text = message["content"]
                if len(message) != 2 or type(text) is not str or text.startswith(BILLING_LINE):
                    return None
                roles += ROLES[message["role"]]
                texts.append(text)
        except (KeyError, TypeError):
            return None
        if (options := b"" if _READ.isdisjoint(body) else _options(body)) is None:
            return None
        form = tokenizer, salt, roles, options
        specialized = self._specialized.get(form) or self._note_miss(form, body, on_loop)
        whole = specialized.render(texts) if specialized else None
        if not whole or len(whole) > MAX_TOKENS * CHARS_PER_TOKEN:
            return None
        return encode(whole, tokenizer, self._cache, salt, on_loop)

    def _note_miss(self, form: _Form, body: Mapping[str, Any], on_loop: bool) -> Specialized | None:
        """Specialize at a form's 4th request, since that costs as much as several runs.

        An attempt may only have run out of time, so it is made again at the 8th, 16th and so on.
        A request that the event loop gives up on counts again in its thread, which has more time.
        """
        tokenizer, salt, roles, options = form
        if self._bytes > CAPACITY_BYTES:
            self._specialized, self._misses, self._bytes = {}, {}, 0
        count = self._misses[form] = self._misses.get(form, 0) + 1
        if count == 1:
            allocated = len(options) * 3 // 2  # msgspec keeps the spare room of its buffer
            self._bytes += ENTRY_BYTES + getsizeof(salt) + len(roles) + allocated
        is_due = count.bit_count() == 1 or (not on_loop and (count - 1).bit_count() == 1)
        if count < 4 or not is_due:
            return None
        if specialized := _specialize(body, tokenizer, on_loop):
            self._specialized[form] = specialized
            self._misses.pop(form, None)  # its key is another copy of the options
            self._bytes += specialized.size
        return specialized


def _options(body: Mapping[str, Any]) -> bytes | None:
    """Return the options as bytes, which unlike Python's `==` tell 1 from 1.0 and keep order."""
    if any(body.get(name) is not None for name in NOT_PLAIN):
        return None
    try:
        options = msgspec.msgpack.encode([body.get(name) for name in IN_FORM])
    except (OverflowError, RecursionError, TypeError, UnicodeError):
        return None
    return options if len(options) <= MAX_OPTIONS_BYTES else None


def _specialize(body: Mapping[str, Any], tokenizer: Tokenizer, on_loop: bool) -> Specialized | None:
    """Use samples, since this request's own texts may be rare ones that take another path."""
    samples = [each | {"content": f"Text {at}."} for at, each in enumerate(body["messages"])]
    try:
        template, variables = template_and_variables({**body, "messages": samples}, tokenizer)
    except (RenderError, RecursionError):
        return None
    if tokenizer.library or variables.pop("continue_final_message"):
        return None
    places = [
        (message["content"][0], "text") if template.takes_parts else (message, "content")
        for message in variables["messages"]
    ]
    return tokenizer.specializers[template].specialize(variables, places, on_loop)
