import subprocess
import sys
from array import array

import pytest

from kvfold.router.rendering.conversation import LEADING_TOKENS, conversation_of

SYSTEM = "You keep accounts. " * 20_000
BILLING = "x-anthropic-billing-header: "


def said(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": c} for i, c in enumerate(contents)]


def image(data):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}


def block(data):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


BODIES = {
    "chat": lambda *t: {"messages": [{"role": "system", "content": SYSTEM}, *said(*t)]},
    "responses": lambda *t: {"instructions": SYSTEM, "input": said(*t) if t[1:] else t[0]},
    "messages": lambda *t: {
        "system": [{"type": "text", "text": f"{BILLING}{len(t)}"}, {"text": SYSTEM}],
        "messages": said(*t[:-1], [{"type": "text", "text": t[-1], "cache_control": {}}]),
    },
    "completions": lambda *t: {"prompt": SYSTEM[:9000] + "".join(f"{x}\nAssistant:" for x in t)},
    "context first": lambda *t: {"input": [*said("In the folder /app."), *said(*t)]},
    "greeting first": lambda *t: {"messages": [*said("", "Hello!")[1:], *said(*t)]},
    "plain text": lambda *t: {"prompt": ["".join(text * 200 for text in t)]},
    "chat image": lambda first, *t: {"messages": said([image(first), "What is it?"], *t)},
    "messages image": lambda first, *t: {"messages": said([block(first)], *t)},
}


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_a_conversation_keeps_its_name_and_shares_it_with_no_other(body):
    name = conversation_of(body("one"), "m", None)
    assert name == conversation_of(body("one", "Yes.", "Why?"), "m", None)
    others = [(body("two"), "m", None), (body("one"), "n", None), (body("one"), "m", "salt")]
    assert len({None, name, *(conversation_of(*other) for other in others)}) == 5


@pytest.mark.parametrize(
    "marker",
    [
        " ASSISTANT:",
        "\n### Assistant:",
        "\n### Response:",
        "\nAI:",
        "<|turn>model",
        "|>assistant\n",
    ],
)
def test_a_completion_is_named_up_to_its_first_reply(marker):
    def name(*turns):
        lead = "Rules follow.\nAssistant rules are strict. " * 50
        return conversation_of({"prompt": lead + "".join(turn + marker for turn in turns)})

    assert name("one") == name("one", "Yes. Why?") != name("two")


def test_the_name_is_the_same_in_another_process():
    call = "conversation_of({'input': 'Hi \\ud800'}, 'm')"
    script = f"from kvfold.router.rendering.conversation import *; print({call}.hex())"
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert bytes.fromhex(output) == conversation_of({"input": "Hi \ud800"}, "m")


@pytest.mark.parametrize(
    "body",
    [{}, {"prompt": [1, 2]}, {"prompt": ""}, {"messages": 7}, {"messages": [7, *said([[], {}])]}],
)
def test_a_body_with_no_text_has_no_name(body):
    assert conversation_of(body, "m") is None


def test_a_prompt_of_token_ids_is_named_by_its_start():
    name = conversation_of({}, ids=list(range(LEADING_TOKENS)))
    assert name == conversation_of({}, ids=array("I", range(500))) is not None
    assert name != conversation_of({}, ids=range(1, 500))
