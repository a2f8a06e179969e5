"""Turns a request body into the token ids that vLLM would compute for it.

Wrong ids would send traffic after a hit that is not there, so any doubt is a RenderError.
"""

import json
from array import array
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Literal

from ...cext.text.token_cache import TokenCache
from . import messages, responses
from .chat import chat_text, check_all_text
from .errors import RenderError, too_slow_for_loop
from .fields import Ids, field, salt_of
from .quirks import EFFORTS, GREETING, NO_QUIRKS, Quirks, least_effort
from .tokenizer import MAX_CHARS_ON_LOOP, Frame, Tokenizer

Api = Literal["chat", "completions", "responses", "messages"]
MAX_TOKEN_ID = 2**32 - 1
MAX_PROMPTS = 256  # of one request; each is scored on the event loop
MAX_TOKENS = 2 << 20  # of one request; more than models take
MAX_PARTS = 20_000  # messages and parts of them; each costs Python steps, which keep the GIL
MAX_PARTS_ON_LOOP = 128
CHARS_PER_TOKEN = 4  # to hold text to MAX_TOKENS before it is tokenized
NO_FRAME: Frame = ([], [])


def render(
    body: Mapping[str, Any],
    api: Api,
    tokenizer: Tokenizer | None,
    cache: TokenCache | None = None,
    context: int | None = None,
    on_loop: bool = False,
) -> list[Ids]:
    """Return the ids of each prompt in `body`. `context` is the pods' `max_model_len`.

    Blocks, is thread-safe, and raises only RenderError. With `on_loop`, long work raises it too.
    """
    salt = salt_of(body)
    if on_loop and tokenizer and tokenizer.library:  # it has no way to stop in time
        raise too_slow_for_loop()
    if api == "completions":
        prompts = _prompts(body)
    else:
        if (parts := _count_parts(body)) > MAX_PARTS:
            raise RenderError("too_large", f"it has over {MAX_PARTS} messages and parts")
        if on_loop and parts > MAX_PARTS_ON_LOOP:
            raise too_slow_for_loop()
        tokenizer = _needed(tokenizer)
        if api == "responses" and responses.has_rewritten_tools(body):
            raise RenderError("unsupported", "it has a tool that only the engine can render")
        try:
            sent, body = body, as_chat(body, api, _quirks(tokenizer, api))
            if tokenizer.library:
                prompts = [_by_library(body, sent, api, tokenizer, cache or TokenCache(0))]
                if (tokenizer.renderer, api) == ("harmony", "chat"):
                    return prompts  # vLLM does not truncate these
            else:
                prompts = [chat_text(body, tokenizer, api != "responses", on_loop)]
        except RecursionError:
            raise RenderError("invalid", "the request is nested too deeply") from None
    if len(prompts) > MAX_PROMPTS or sum(map(_rough_length, prompts)) > MAX_TOKENS:
        raise RenderError("too_large", f"it has over {MAX_PROMPTS} prompts or {MAX_TOKENS} tokens")
    if on_loop and len(prompts) > 1:
        raise too_slow_for_loop()
    special, rendered = adds_special_tokens(body, api), []
    for prompt in prompts:
        if isinstance(prompt, str):
            ids = encode(prompt, _needed(tokenizer), cache, salt, on_loop)
            frame = _needed(tokenizer).frame if special else NO_FRAME
            if frame != NO_FRAME:
                ids = array("I", frame[0]) + ids + array("I", frame[1])
        else:
            ids, frame = _token_ids(prompt), NO_FRAME
        rendered.append(truncate(ids, body, context, frame))
    if not all(rendered):
        raise RenderError("invalid", "a prompt is empty")
    return rendered


def as_chat(body: Mapping[str, Any], api: Api, quirks: Quirks) -> Mapping[str, Any]:
    if api == "messages":
        return messages.as_chat(body, quirks)
    return responses.as_chat(body, quirks) if api == "responses" else body


@lru_cache
def _quirks(tokenizer: Tokenizer, api: Api) -> Quirks:
    """Return the model's quirks. For /v1/messages it tries the renderer, as vLLM does."""
    library = tokenizer.library
    if api != "messages":
        return Quirks(is_harmony=True) if library and tokenizer.renderer == "harmony" else NO_QUIRKS

    def greeting(effort: str) -> object:
        chat = {"messages": GREETING, "reasoning_effort": effort}
        try:
            return render(chat, "chat", tokenizer) if library else chat_text(chat, tokenizer)
        except RenderError:
            return None

    merges = any(template.wants_system_first for template in tokenizer.templates.values())
    effort = least_effort({effort: greeting(effort) for effort in EFFORTS})
    return Quirks(library.merges_system if library else merges, effort)


def _by_library(
    chat: Mapping[str, Any],
    body: Mapping[str, Any],
    api: Api,
    tokenizer: Tokenizer,
    cache: TokenCache,
) -> Ids:
    assert tokenizer.library
    check_all_text(chat)  # mistral-common would fetch an image's address
    if not chat.get("messages"):
        raise RenderError("invalid", "there are no `messages`")
    text = json.dumps([chat["messages"], chat.get("tools")], ensure_ascii=False)
    if _rough_length(text) > MAX_TOKENS:
        raise RenderError("too_large", f"it has over {MAX_TOKENS} tokens")
    try:
        return tokenizer.library.chat_ids(chat, body, api == "responses", cache)
    except (KeyboardInterrupt, SystemExit, RenderError):
        raise
    except BaseException as error:  # a Rust panic too; its message may quote the prompt
        cause = f"{tokenizer.renderer} raised {type(error).__name__}"
        raise RenderError("unsupported", cause) from None


def adds_special_tokens(body: Mapping[str, Any], api: Api) -> bool:
    return field(body, "add_special_tokens", bool, api == "completions")


def has_text(body: Mapping[str, Any], api: Api) -> bool:
    """Return whether the request needs a tokenizer, which a prompt of token ids does not."""
    prompt = body.get("prompt")
    first = prompt[0] if prompt and isinstance(prompt, list) else prompt
    return api != "completions" or isinstance(first, str)


def _needed(tokenizer: Tokenizer | None) -> Tokenizer:
    if tokenizer is None:
        raise RenderError("no_tokenizer", "the model has no tokenizer loaded; set `tokenizer`")
    return tokenizer


def _count_parts(body: Mapping[str, Any]) -> int:
    sent = body.get("messages") or body.get("input")
    if not isinstance(sent, list):
        return 0
    contents = [one.get("content") for one in sent[:MAX_PARTS] if isinstance(one, dict)]
    return len(sent) + sum([len(parts) for parts in contents if isinstance(parts, list)])


def _prompts(body: Mapping[str, Any]) -> list[Any]:
    if body.get("prompt_embeds") is not None:
        raise RenderError("multimodal", "`prompt_embeds` have no token ids")
    if body.get("suffix") is not None:
        raise RenderError("unsupported", "only the engine knows where a `suffix` goes")
    prompt = body.get("prompt")
    is_batch = isinstance(prompt, list) and set(map(type, prompt[:MAX_PROMPTS])) in ({str}, {list})
    return body["prompt"] if is_batch else [prompt]


def _rough_length(prompt: Any) -> int:
    if isinstance(prompt, str):
        return len(prompt) // CHARS_PER_TOKEN
    return len(prompt) if isinstance(prompt, list | array) else 0


def _token_ids(prompt: Any) -> Ids:
    if isinstance(prompt, array):
        return prompt
    if not isinstance(prompt, list) or set(map(type, prompt)) != {int}:
        raise RenderError("invalid", "`prompt` is not text, token ids, or a list of either")
    try:
        return array("I", prompt)
    except OverflowError:
        raise RenderError("invalid", f"a token id is outside 0 to {MAX_TOKEN_ID}") from None


def encode(
    text: str, tokenizer: Tokenizer, cache: TokenCache | None, salt: str | None, on_loop: bool
) -> Ids:
    try:
        if not cache:
            return tokenizer.token_ids(text)
        ids = cache.encode(tokenizer, text, salt, MAX_CHARS_ON_LOOP if on_loop else len(text))
    except (KeyboardInterrupt, SystemExit, RenderError):
        raise
    except BaseException as error:  # a lone surrogate, or a Rust panic, which is no Exception
        raise RenderError("invalid", f"the tokenizer raised {type(error).__name__}") from None
    if ids is None:
        raise too_slow_for_loop()
    return ids


def truncate(ids: Ids, body: Mapping[str, Any], context: int | None, frame: Frame | None) -> Ids:
    """Return `ids`, truncated as vLLM would. `frame` is their special tokens, if known."""
    limit = field(body, "truncate_prompt_tokens", int, len(ids))
    side = body.get("truncation_side")
    if limit == -1:
        if context is None or body.get("max_tokens") == 0:
            raise RenderError("unsupported", "only the engine knows how much of the prompt fits")
        limit = context - 1  # leaves one token for the reply
    if limit < 0 or side not in (None, "left", "right"):
        raise RenderError("invalid", "`truncate_prompt_tokens` or `truncation_side` is not valid")
    excess = len(ids) - limit
    if excess <= 0:
        return ids
    if frame is None:
        raise RenderError("unsupported", "only the engine knows what truncating leaves")
    before, after = map(len, frame)
    # With no side named the tokenizer does the cutting, and has its own rules for so small a limit.
    if side is None and frame != NO_FRAME and limit <= before + after:
        raise RenderError("unsupported", "only the engine knows what truncating leaves")
    if limit < before + after:  # otherwise the added tokens are kept
        before = after = 0
    start = limit - after if side == "right" else before
    return ids[:start] + ids[start + excess :]
