import json

import pytest

from kvfold.router.usage import UsageReader

DETAILS = {"multimodal_tokens": {"image": 5}, "cached_tokens": 16}


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ({"usage": {"prompt_tokens": 40, "prompt_tokens_details": DETAILS}}, (40, 16)),
        ({"usage": {"prompt_tokens_details": DETAILS}}, (None, 16)),
        ({"usage": {"prompt_tokens": 40}, "prompt_token_ids": [7] * 1000}, (40, None)),
        ({"usage": {"prompt_tokens": 40}, "pad": "x" * 900, "other_tokens": 3}, (40, None)),
        ({"usage": {"prompt_tokens": 1.5, "cached_tokens": -3}}, (None, None)),
        ({"usage": None, "text": '"usage": {"prompt_tokens": 40}'}, (None, None)),
    ],
)
@pytest.mark.parametrize("step", [1, 7, 10_000])
def test_usage_is_found_however_the_reply_is_cut(reply, expected, step):
    body, reader = json.dumps(reply).encode(), UsageReader()
    for at in range(0, len(body), step):
        reader.feed(200, body[at : at + step])
    reader.end()
    assert reader.usage() == expected
