import json

import pytest

from kvfold.router.engines.usage import UsageReader, shows_a_token

DETAILS = {"multimodal_tokens": {"image": 5}, "cached_tokens": 16}
REASONING = {"reasoning_tokens": 3, "tool_output_tokens": 2}
ANTHROPIC_CACHE = {"cache_creation_input_tokens": 20, "cache_read_input_tokens": 12}


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ({"usage": {"prompt_tokens": 40, "prompt_tokens_details": DETAILS}}, (40, 16)),
        ({"usage": {"prompt_tokens_details": DETAILS}}, (None, 16)),
        ({"usage": {"prompt_tokens": 40}, "prompt_token_ids": [7] * 1000}, (40, None)),
        ({"usage": {"prompt_tokens": 40}, "pad": "x" * 900, "other_tokens": 3}, (40, None)),
        ({"usage": {"prompt_tokens": 1.5, "cached_tokens": -3}}, (None, None)),
        ({"usage": {"input_tokens": 40, "input_tokens_details": DETAILS}}, (40, 16)),
        ({"usage": {"input_tokens": 40, "output_tokens": 3}}, (40, None)),
        ({"usage": {"input_tokens": 8, **ANTHROPIC_CACHE}}, (40, 12)),
        ({"usage": None, "text": '"usage": {"prompt_tokens": 40}'}, (None, None)),
    ],
)
@pytest.mark.parametrize("step", [1, 7, 10_000])
def test_usage_is_found_however_the_reply_is_cut(reply, expected, step):
    body, reader = json.dumps(reply).encode(), UsageReader()
    for at in range(0, len(body), step):
        reader.feed(200, body[at : at + step])
    reader.end()
    assert reader.usage()[:2] == expected


@pytest.mark.parametrize(
    "usage",
    [
        {"prompt_tokens": 9, "completion_tokens": 7, "completion_tokens_details": REASONING},
        {"input_tokens": 9, "output_tokens": 7, "output_tokens_details": REASONING},
        {"input_tokens": 9, "output_tokens": 7, **ANTHROPIC_CACHE},
    ],
    ids=["completions and chat", "responses", "messages"],
)
def test_the_length_of_the_output_is_that_of_the_last_usage(usage):
    reader = UsageReader()
    for each in dict.fromkeys(usage, 1), usage:
        reader.feed(200, f"data: {json.dumps({'usage': each})}\n\n".encode())
    reader.end()
    assert reader.usage().output_tokens == 7


@pytest.mark.parametrize(
    ("api", "chunk", "expected"),
    [
        ("chat", b"data: {}\n\n", True),
        ("chat", b": keep-alive\n\n", False),
        ("chat", b": keep-alive\n\ndata: {}\n\n", True),
        ("messages", b"event: message_start\n", True),
        ("responses", b"event: response.created\ndata: {}\n\n", False),
        ("responses", b"event: response.output_item.added\ndata: {}\n\n", True),
    ],
)
def test_not_every_first_chunk_is_a_token(api, chunk, expected):
    assert shows_a_token(chunk, api) == expected


def test_usage_is_found_after_whole_events_wherever_its_own_is_cut():
    last = b'data: {"usage":{"prompt_tokens":9,"x":{"cached_tokens":4}}}\n\ndata: [DONE]\n\n'
    for at in range(len(last)):
        reader = UsageReader()
        for chunk in [*[b'data: {"text":"a"}\n\n'] * 3, last[:at], last[at:]]:
            reader.feed(200, chunk)
        assert reader.usage() == (9, 4, None, 0)


def test_a_stream_with_no_usage_has_its_events_counted():
    reader, event = UsageReader(), b'data: {"text":"a\\n\\n"}\n\n'
    for chunk in event, 3 * event, event + b"data: [DONE]\n\n":
        reader.feed(200, chunk)
    assert reader.usage() == (None, None, None, 6)
