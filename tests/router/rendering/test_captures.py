"""A gateway's prompts against those of vLLM 0.35 serving SmolLM2."""

import pytest

from kvfold.router.rendering.tokenizer import Tokenizer
from tests.captures import APIS, CONTEXT, DATA, captures, explained, rendering, write_smollm2
from tests.router.rendering.tiny_model import encode
from tests.servers import wait_until


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    return write_smollm2(tmp_path_factory.mktemp("smollm2"))


@pytest.mark.parametrize(
    ("file", "template", "count"),
    [
        ("chat-render.jsonl", "model", 20),
        ("chat-render.jsonl", "tools.jinja", 8),
        ("apis.jsonl", "verbatim.jinja", 33),
        ("apis.jsonl", "strict.jinja", 31),
    ],
)
def test_every_request_gives_the_engines_ids_with_no_pod_cold_and_from_the_cache(
    start_gateway, a, smollm2, file, template, count
):
    a.pages["/v1/models"] = {"data": [{"id": "smol", "max_model_len": CONTEXT}]}
    given = None if template == "model" else DATA / template
    gateway = start_gateway(a.config, tokenizer=smollm2, chat_template=given)
    wait_until(lambda: gateway.get("/ready").is_success)

    def tokenized_anew(case):
        before = rendering(gateway)["turn_cache"]["new_tokens"]
        body = case["body"] | {"cache_salt": case["name"]}  # so that each starts cold
        assert explained(gateway, body, APIS[case["path"]])["prompts"] == case["prompts"], case
        return rendering(gateway)["turn_cache"]["new_tokens"] > before

    cases = captures(file, template)
    assert list(map(tokenized_anew, cases)) == ["token ids" not in case["name"] for case in cases]
    assert not any(list(map(tokenized_anew, cases)))
    status = rendering(gateway)
    assert (status["sources"], status["fallbacks"]) == ({"local": 2 * count}, {})


def test_spaces_before_digits_split_as_in_transformers(smollm2):
    # The ids are transformers 5's. By tokenizer.json alone, "  " and "\n\n" would be one token.
    ids = encode(Tokenizer.load(smollm2), "a  1\n\n2", add_special_tokens=True)
    assert ids == [81, 216, 216, 33, 198, 198, 34]
