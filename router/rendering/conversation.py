"""Hashes the conversation that a request belongs to, for when the index cannot find it.

The hash covers the text before the model's first turn, which every later turn repeats. Only
the text counts, since clients rewrap old messages and move cache marks from turn to turn.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from blake3 import blake3

from .chat import without_billing_line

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
        if type(content) is str:  # most are, and every request comes here
            texts.append(without_billing_line(content))
        elif content:
            texts += _texts(content)
    texts = [*filter(None, texts)][-MAX_TEXTS:] or ([ascii([*ids[:LEADING_TOKENS]])] if ids else [])
    parts = [ascii((scope, *map(len, texts)))]
    for text in texts:
        parts.append(text if len(text) <= 2 * END_CHARS else text[:END_CHARS] + text[-END_CHARS:])
    return blake3("".join(parts).encode(errors="surrogatepass")).digest(16) if texts else None


def _leading(body: Mapping[str, Any]) -> Iterator[Any]:
    prompt = body.get("prompt")
    if isinstance(prompt := prompt[0] if prompt and type(prompt) is list else prompt, str):
        reply = _FIRST_REPLY.search(prompt, 0, SEARCHED_CHARS)
        yield prompt[: reply.end() if reply else PLAIN_CHARS]
    yield body.get("system") or body.get("instructions")
    messages = body.get("messages") or body.get("input")
    if not isinstance(messages, list):
        yield messages
        return
    has_user_spoken = False  # a greeting may come before that
    for message in islice(messages, MAX_TEXTS):
        if isinstance(message, dict):
            role = message.get("role")
            if has_user_spoken and (role == "assistant" or message.get("type") in _MODELS_ITEMS):
                return
            has_user_spoken |= role == "user"
            yield message.get("content")


def _texts(content: Any) -> Iterator[str]:
    """Yield the content's texts. For an image, that is its address or its data."""
    for part in content[:MAX_TEXTS] if isinstance(content, list) else [content]:
        for keys in (("text", *_MEDIA_KEYS, "uuid"), ("url", "data")):
            if isinstance(part, dict):
                part = next(filter(None, map(part.get, keys)), None)
        if isinstance(part, str):
            yield without_billing_line(part)
