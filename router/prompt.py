"""A request body as the token ids that vLLM would compute for it.

Wrong ids would send traffic after a hit that is not there, so any doubt is a RenderError.
"""

from collections.abc import Mapping
from typing import Any, Literal

from .chat import chat_text, field
from .errors import RenderError
from .tokenizer import Tokenizer

Api = Literal["chat", "completions", "responses", "messages"]
MAX_TOKEN_ID = 2**32 - 1
MAX_PROMPTS = 256  # of one request; each is scored on the event loop


def render(body: Mapping[str, Any], api: Api, tokenizer: Tokenizer | None) -> list[list[int]]:
    """The ids of each prompt in `body`. Blocks, is thread-safe, and raises only RenderError."""
    if api not in ("chat", "completions"):
        raise RenderError("unsupported", f"requests to /v1/{api} are not rendered")
    special = field(body, "add_special_tokens", bool, api == "completions")
    try:
        prompts = [chat_text(body, _needed(tokenizer))] if api == "chat" else _prompts(body)
    except RecursionError:
        raise RenderError("invalid", "the request is nested too deeply") from None
    if len(prompts) > MAX_PROMPTS:
        raise RenderError("unsupported", f"the request has over {MAX_PROMPTS} prompts")
    rendered = []
    for prompt in prompts:
        if isinstance(prompt, str):
            ids = _encode(prompt, _needed(tokenizer), special)
            rendered.append(truncate(ids, body, tokenizer if special else None))
        else:
            rendered.append(truncate(_token_ids(prompt), body, None))
    if not all(rendered):
        raise RenderError("invalid", "a prompt is empty")
    return rendered


def _needed(tokenizer: Tokenizer | None) -> Tokenizer:
    if tokenizer is None:
        raise RenderError("no_tokenizer", "the model has no tokenizer loaded; set `tokenizer`")
    return tokenizer


def _prompts(body: Mapping[str, Any]) -> list[Any]:
    if body.get("prompt_embeds") is not None:
        raise RenderError("multimodal", "`prompt_embeds` have no token ids")
    if body.get("suffix") is not None:
        raise RenderError("unsupported", "only the engine knows where a `suffix` goes")
    prompt = body.get("prompt")
    if isinstance(prompt, list) and set(map(type, prompt)) in ({str}, {list}):
        return prompt
    return [prompt]


def _token_ids(prompt: Any) -> list[int]:
    if not isinstance(prompt, list) or set(map(type, prompt)) != {int}:
        raise RenderError("invalid", "`prompt` is not text, token ids, or a list of either")
    if min(prompt) < 0 or max(prompt) > MAX_TOKEN_ID:
        raise RenderError("invalid", f"a token id is outside 0 to {MAX_TOKEN_ID}")
    return list(prompt)


def _encode(text: str, tokenizer: Tokenizer, special: bool) -> list[int]:
    try:
        return tokenizer.encode(text, add_special_tokens=special)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a lone surrogate, or a Rust panic, which is no Exception
        raise RenderError("invalid", f"the tokenizer raised {type(error).__name__}") from None


def truncate(ids: list[int], body: Mapping[str, Any], framed_by: Tokenizer | None) -> list[int]:
    """`framed_by` is the tokenizer that put its special tokens around `ids`, if one did."""
    limit = field(body, "truncate_prompt_tokens", int, len(ids))
    side = body.get("truncation_side")
    if limit == -1:
        raise RenderError("unsupported", "truncating to -1 depends on the pod's context length")
    if limit < 0 or side not in (None, "left", "right"):
        raise RenderError("invalid", "`truncate_prompt_tokens` or `truncation_side` is not valid")
    excess = len(ids) - limit
    if excess <= 0:
        return ids
    if side == "right":
        return ids[:limit]
    if side == "left" or framed_by is None:
        return ids[excess:]
    # With no side named the tokenizer does the cutting, and it spares its own leading tokens.
    frame, sample = _encode("", framed_by, True), _encode("a", framed_by, True)
    if limit <= len(frame):
        raise RenderError("unsupported", "`truncate_prompt_tokens` leaves no room for text")
    lead = next((i for i, token in enumerate(frame) if sample[i] != token), len(frame))
    return ids[:lead] + ids[lead + excess :]
