"""A conversation's next turn in each of the four APIs, as the official clients ask and read it."""

from collections.abc import Callable
from typing import NamedTuple

MAX_TOKENS = 64  # more than the stand-in worker says


class Api(NamedTuple):
    ask: Callable  # gives the raw reply, as soon as its headers have come
    read: Callable  # gives the text and the cached tokens of a whole reply
    read_stream: Callable


def _with_usage(stream):
    return {"stream": True, "stream_options": {"include_usage": True}} if stream else {}


def _ask_chat(client, model, system, messages, stream):
    messages = [{"role": "system", "content": system}, *messages]
    create = client.chat.completions.with_raw_response.create
    return create(model=model, messages=messages, **_with_usage(stream))


def _read_chat(reply):
    return reply.choices[0].message.content, reply.usage.prompt_tokens_details.cached_tokens


def _read_chat_stream(chunks):
    text = "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
    return text, chunks[-1].usage.prompt_tokens_details.cached_tokens


def _ask_completion(client, model, system, messages, stream):
    prompt = "\n".join([system, *(message["content"] for message in messages)])
    create = client.completions.with_raw_response.create
    return create(model=model, prompt=prompt, max_tokens=MAX_TOKENS, **_with_usage(stream))


def _read_completion(reply):
    return _read_completion_stream([reply])


def _read_completion_stream(chunks):
    text = "".join(choice.text for chunk in chunks for choice in chunk.choices)
    return text, chunks[-1].usage.prompt_tokens_details.cached_tokens


def _ask_response(client, model, system, messages, stream):
    create = client.responses.with_raw_response.create
    return create(model=model, instructions=system, input=messages, stream=stream)


def _read_response(reply):
    return reply.output_text, reply.usage.input_tokens_details.cached_tokens


def _read_response_stream(events):
    text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    return text, events[-1].response.usage.input_tokens_details.cached_tokens


def _ask_message(client, model, system, messages, stream):
    return client.messages.with_raw_response.create(
        model=model, system=system, messages=messages, max_tokens=MAX_TOKENS, stream=stream
    )


def _read_message(reply):
    return reply.content[0].text, reply.usage.cache_read_input_tokens


def _read_message_stream(events):
    text = "".join(event.delta.text for event in events if event.type == "content_block_delta")
    (last,) = (event for event in events if event.type == "message_delta")
    return text, last.usage.cache_read_input_tokens


APIS = {
    "chat": Api(_ask_chat, _read_chat, _read_chat_stream),
    "completions": Api(_ask_completion, _read_completion, _read_completion_stream),
    "responses": Api(_ask_response, _read_response, _read_response_stream),
    "messages": Api(_ask_message, _read_message, _read_message_stream),
}
