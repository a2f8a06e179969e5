"""Runs Mistral's tokenizer mode as vLLM 0.36 does. Importing this needs the `mistral` extra."""

from array import array
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.protocol.instruct.validator import ValidationMode
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from ...cext.text.token_cache import TokenCache
from .errors import RenderError
from .fields import MISTRAL_ID_CHARS, Ids, Json, field, tool_call


class Mistral:
    merges_system = True

    def __init__(self, vocabulary: Path) -> None:
        self._tokenizer: Any = MistralTokenizer.from_file(vocabulary, ValidationMode.test)

    def encode(self, text: str, add_special_tokens: bool) -> Any:
        """Return the ids of a completion's text, in `.ids` as an `Encoding` has them."""
        words = self._tokenizer.instruct_tokenizer.tokenizer
        return SimpleNamespace(ids=words.encode(text, bos=add_special_tokens, eos=False))

    def chat_ids(
        self, chat: Mapping[str, Any], body: Mapping[str, Any], is_response: bool, cache: TokenCache
    ) -> Ids:
        """Return the chat's ids. The library takes only whole chats, so `cache` is not used."""
        if body.get("chat_template_kwargs") or field(body, "output_config", dict, {}).get("format"):
            raise RenderError("unsupported", "it has an option that only the engine can render")
        request = ChatCompletionRequest.from_openai(
            [_message(one, shorten=not is_response) for one in chat["messages"]],
            chat.get("tools") or None,
            field(chat, "continue_final_message", bool, False),
            reasoning_effort=chat.get("reasoning_effort"),
            **_response_format(field(chat, "response_format", dict, {})),
        )
        return array("I", self._tokenizer.encode_chat_completion(request).tokens)


def _response_format(form: Json) -> Json:
    """Return the library's argument for a response format. Recent models print the schema."""
    spec = {k: v for k, v in field(form, "json_schema", dict, {}).items() if v is not None}
    if form.get("type") != "json_object" and "schema" not in spec:
        return {}
    return {"response_format": {"type": form["type"], "json_schema": spec or None}}


def _message(sent: Json, shorten: bool) -> Json:
    message = dict(sent)
    if sent.get("reasoning") is not None:
        message.pop("reasoning_content", None)
    start = -MISTRAL_ID_CHARS if shorten else 0
    if sent["role"] == "assistant":
        calls = (tool_call(call, False) for call in sent.get("tool_calls") or ())
        message["tool_calls"] = [call | {"id": call["id"][start:]} for call in calls]
    elif sent["role"] == "tool":
        message["tool_call_id"] = sent["tool_call_id"][start:]
    return message
