"""Local rendering against the token ids that reached a vLLM 0.35 worker serving SmolLM2."""

import json
import os
from pathlib import Path
from typing import Any

import pytest

from kvfold.router.prompt import Api, render
from kvfold.router.tokenizer import Tokenizer

DATA = Path(__file__).parents[1] / "data" / "render"
APIS: dict[str, Api] = {"/v1/chat/completions": "chat", "/v1/completions": "completions"}
CAPTURES = [json.loads(line) for line in (DATA / "chat-render.jsonl").read_bytes().splitlines()]


@pytest.fixture(scope="module")
def by_template() -> dict[str, Tokenizer]:
    folder = str(Path(os.environ["KVFOLD_TEST_ENGINE"]) / "model")
    return {
        "model": Tokenizer.load(folder),
        "tools.jinja": Tokenizer.load(folder, DATA / "tools.jinja"),
    }


@pytest.mark.parametrize(
    "capture", [c for c in CAPTURES if c["path"] in APIS], ids=lambda capture: capture["name"]
)
def test_a_request_gives_the_engines_ids(
    capture: dict[str, Any], by_template: dict[str, Tokenizer]
) -> None:
    tokenizer = by_template[capture["template"]]
    rendered = render(capture["body"], APIS[capture["path"]], tokenizer)
    assert list(map(list, rendered)) == capture["prompts"]


def test_spaces_before_digits_split_as_in_transformers(by_template: dict[str, Tokenizer]) -> None:
    # The ids are transformers 5's. By tokenizer.json alone, "  " and "\n\n" would be one token.
    ids = by_template["model"].encode("a  1\n\n2", add_special_tokens=True)
    assert ids == [81, 216, 216, 33, 198, 198, 34]
