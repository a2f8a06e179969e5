"""A Jinja file is not used for a model that vLLM renders in another way, with no extra either."""

from types import SimpleNamespace

import pytest

from kvfold.router.rendering import families
from kvfold.router.rendering import tokenizer as module
from kvfold.router.rendering.errors import RenderError
from kvfold.router.rendering.prompt import render
from kvfold.router.rendering.tokenizer import Tokenizer
from tests.router.rendering.tiny_model import load_model, spell

BODY = {"messages": [{"role": "user", "content": "Hi"}], "prompt": "text"}
JINJA = {"chat_template.jinja": "jinja"}
MISTRAL = {"tekken.json": "", "consolidated-00001-of-00002.safetensors": ""}


@pytest.fixture(autouse=True)
def _without_the_extras(monkeypatch):
    monkeypatch.setattr(families, "distributions", lambda name: [])


def outcomes(tokenizer):
    def outcome(api):
        try:
            return spell(render(BODY, api, tokenizer)[0])
        except RenderError as error:
            return error.reason

    return outcome("chat"), outcome("completions")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"config.json": {"model_type": "gpt_oss"}}, ("no_template", "text")),
        ({"config.json": {"architectures": ["DeepseekV32ForCausalLM"]}}, ("no_template", "text")),
        ({"config.json": {"architectures": ["DeepseekV41ForCausalLM"]}}, ("no_template", "text")),
        ({"config.json": {"architectures": ["DeepseekV3ForCausalLM"]}}, ("jinja", "text")),
        (MISTRAL, ("no_template", "no_tokenizer")),
        (
            {"tokenizer.model.v3": "", "consolidated.safetensors": ""},
            ("no_template", "no_tokenizer"),
        ),
        ({"tekken.json": "", "model.safetensors": ""}, ("jinja", "text")),
    ],
)
def test_the_renderer_is_picked_by_the_models_files(tmp_path, files, expected):
    assert outcomes(load_model(tmp_path, JINJA | files)) == expected


def test_a_template_from_the_settings_is_used_for_any_model(tmp_path):
    load_model(tmp_path, JINJA | MISTRAL)
    tokenizer = Tokenizer.load(str(tmp_path), tmp_path / "chat_template.jinja")
    assert outcomes(tokenizer) == ("jinja", "text")


def test_mistrals_mode_is_seen_in_the_hubs_listing_with_nothing_downloaded(monkeypatch):
    listing = SimpleNamespace(siblings=[SimpleNamespace(rfilename=name) for name in MISTRAL])
    monkeypatch.setattr(module.hub, "model_info", lambda name, timeout: listing)
    monkeypatch.setattr(module.hub, "hf_hub_download", None)
    assert Tokenizer.load("acme/tiny").renderer == "mistral-common"


def test_with_the_hub_out_of_reach_it_is_seen_in_the_cache(monkeypatch, tmp_path):
    (cached := tmp_path / "tekken.json").touch()
    monkeypatch.setattr(module.hub, "try_to_load_from_cache", lambda name, file: str(cached))
    assert Tokenizer.load("acme/tiny").renderer == "mistral-common"
