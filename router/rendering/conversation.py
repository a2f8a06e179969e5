"""Hashes the conversation that a request belongs to, for when the index cannot find it.

The hash covers the text before the model's first turn, which every later turn repeats. Only
the text counts, since clients rewrap old messages and move cache marks from turn to turn.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...cext.text.hashing import digest
from .chat import BILLING_LINE, without_billing_line

MAX_TEXTS = 64  # messages, parts of one, and texts in all; it bounds the work on a huge body
END_CHARS = 32_768  # of a longer text, its length and this much of each end are hashed
PLAIN_CHARS = 512  # of a completion with no turns; a longer head would still be growing in many
LEADING_TOKENS = 64  # of a prompt that came as token ids
SEARCHED_CHARS = 262_144  # for the end of a completion's first turn
_FIRST_REPLY = re.compile(
    r"[\s>|\uff5c](?:[Aa]ssistant|ASSISTANT)[:\n<|\uff5c]|\nAI:|### Response:"
    r"|\[/INST]|<(?:start_of_turn|\|turn)>model"
)
_MODELS_ITEMS = ("reasoning", "function_call")  # of /v1/responses; they have no role
_MEDIA_KEYS = ("image_url", "audio_url", "video_url", "input_audio", "source")


def conversation_of(
    body: Mapping[str, Any], *scope: str | None, ids: Sequence[int] = ()
) -> bytes | None:
    """Return a hash of the leading text, or else of `ids`. `scope` is model, adapter and salt."""
    texts = []
    for content in _leading(body):
        if content and type(content) is str and not content.startswith(BILLING_LINE):
            texts.append(content)  # most are such, and every request comes here
        elif content:
            texts += filter(None, _texts(content))
    if ids and not texts:
        texts.append(ascii([*ids[:LEADING_TOKENS]]))
    return digest((*scope, *texts[-MAX_TEXTS:]), END_CHARS) if texts else None


def _leading(body: Mapping[str, Any]) -> list[Any]:
    contents = [body.get("system") or body.get("instructions")]
    prompt = body.get("prompt")
    if prompt and isinstance(prompt := prompt[0] if type(prompt) is list else prompt, str):
        reply = _FIRST_REPLY.search(prompt, 0, SEARCHED_CHARS)
        contents.insert(0, prompt[: reply.end() if reply else PLAIN_CHARS])
    messages = body.get("messages") or body.get("input")
    if not isinstance(messages, list):
        return [*contents, messages]
    has_user_spoken = False  # a greeting may come before that
    for message in messages[:MAX_TEXTS]:
        if isinstance(message, dict):
            role = message.get("role")
            if has_user_spoken and (role == "assistant" or message.get("type") in _MODELS_ITEMS):
                break
            has_user_spoken = has_user_spoken or role == "user"
            contents.append(message.get("content"))
    return contents


def _texts(content: Any) -> Iterator[str]:
    """Yield the content's texts. For an image, that is its address or its data."""
    for part in content[:MAX_TEXTS] if isinstance(content, list) else [content]:
        for keys in (("text", *_MEDIA_KEYS, "uuid"), ("url", "data")):
            if isinstance(part, dict):
                part = next(filter(None, map(part.get, keys)), None)
        if isinstance(part, str):
            yield without_billing_line(part)
