import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest

from kvfold.router.rendering.tokenizer import Tokenizer, TokenizerError
from tests.router.rendering.tiny_model import encode

from .tiny_model import WORDS, framing, load_model, spell, write_model

CONFIG = "tokenizer_config.json"
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
DIGITS_APART = {
    "type": "Sequence",
    "pretokenizers": [{"type": "Digits", "individual_digits": True}, BYTE_LEVEL],
}


def pieces(tokenizer: Tokenizer, text: str) -> list[str]:
    return [WORDS[i] for i in encode(tokenizer, text, add_special_tokens=True)]


def templates(tokenizer: Tokenizer) -> dict[str, str]:
    return {name: template.render({}) for name, template in tokenizer.templates.items()}


@pytest.mark.parametrize("name", ["", "tokenizer.json"])
def test_a_folder_or_its_tokenizer_file_loads_with_the_template(tmp_path: Path, name: str) -> None:
    write_model(tmp_path, {"chat_template.jinja": "own"})
    tokenizer = Tokenizer.load(str(tmp_path / name))
    assert pieces(tokenizer, "hi</s>") == ["h", "i", "</s>"]
    assert templates(tokenizer) == {"default": "own"}


def test_offline_a_name_loads_from_the_cache_or_fails_in_one_line(tmp_path: Path) -> None:
    repo, commit = tmp_path / "models--acme--tiny", "1" * 40
    write_model(repo / "snapshots" / commit, {"chat_template.jinja": "cached"})
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(commit)
    script = """if True:
        from kvfold.router.rendering.tokenizer import Tokenizer, TokenizerError
        print(Tokenizer.load("acme/tiny").templates["default"].render({}))
        try:
            Tokenizer.load("acme/absent")
        except TokenizerError as error:
            print(error)
    """
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}  # read on import
    output = subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
    found, absent = output.splitlines()
    assert found == "cached"
    assert absent.startswith("cannot load the tokenizer 'acme/absent'")


def test_special_tokens_are_added_only_when_asked(tmp_path: Path) -> None:
    tokenizer = load_model(tmp_path, post_processor=framing("<s>", "A"))
    assert spell(encode(tokenizer, "a", add_special_tokens=True)) == "<s>a"
    assert spell(encode(tokenizer, "a", add_special_tokens=False)) == "a"


def test_the_post_processor_overrules_add_bos_token(tmp_path: Path) -> None:
    config = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
    tokenizer = load_model(tmp_path, {CONFIG: config}, post_processor=framing("A", "</s>"))
    assert pieces(tokenizer, "a") == ["a", "</s>"]


def test_stored_truncation_and_padding_do_not_apply(tmp_path: Path) -> None:
    tokenizer = load_model(
        tmp_path,
        truncation={"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0},
        padding={
            "strategy": {"Fixed": 9},
            "direction": "Right",
            "pad_id": 0,
            "pad_type_id": 0,
            "pad_token": "<unk>",
        },
    )
    assert pieces(tokenizer, "abcd") == list("abcd")


@pytest.mark.parametrize(
    "config",
    [
        {"pad_token": "<new>"},
        {"image_token": "<new>"},
        {"pad_token": {"__type": "AddedToken", "content": "<new>", "normalized": False}},
        {"additional_special_tokens": ["<s>", "<new>"]},
        {"extra_special_tokens": {"image_token": "<new>"}},
        {"added_tokens_decoder": {str(len(WORDS)): {"content": "<new>", "special": True}}},
    ],
)
def test_a_token_known_only_to_the_config_gets_the_next_id(tmp_path: Path, config: Any) -> None:
    tokenizer = load_model(tmp_path, {CONFIG: config})
    assert encode(tokenizer, "<new>", add_special_tokens=False) == [len(WORDS)]


@pytest.mark.parametrize(("layout", "eos"), [({}, "</s>"), ({"added_tokens_decoder": {}}, "<s>")])
def test_the_special_tokens_map_counts_only_in_the_older_layout(
    tmp_path: Path, layout: dict[str, Any], eos: str
) -> None:
    files = {
        CONFIG: {"eos_token": "<s>", "pad_token": None, "add_bos_token": True, **layout},
        "special_tokens_map.json": {"eos_token": {"content": "</s>"}},
    }
    assert load_model(tmp_path, files).special_tokens == {"eos_token": eos}


@pytest.mark.parametrize(
    ("name", "model_type", "expected"),
    [
        ("GPT2Tokenizer", "llama", ["a", "Ġ", "Ġ", "1"]),
        ("GPT2Tokenizer", "idefics3", ["a", "Ġ", "Ġ", "1"]),
        ("GPT2Tokenizer", "granite", ["a", "ĠĠ", "1"]),
        ("LlamaTokenizerFast", "llama", ["a", "ĠĠ", "1"]),
        ("PreTrainedTokenizerFast", "llama", ["a", "ĠĠ", "1"]),
    ],
)
def test_the_gpt2_class_replaces_the_files_way_of_splitting(
    tmp_path: Path, name: str, model_type: str, expected: list[str]
) -> None:
    files = {CONFIG: {"tokenizer_class": name}, "config.json": {"model_type": model_type}}
    assert pieces(load_model(tmp_path, files, pre_tokenizer=DIGITS_APART), "a  1") == expected


@pytest.mark.parametrize(
    ("config", "expected"),
    [({}, "▁a▁b<s>c"), ({"legacy": True}, "▁a▁b<s>▁c"), ({"add_prefix_space": False}, "a▁b<s>c")],
)
def test_the_llama_class_marks_spaces_as_its_config_says(
    tmp_path: Path, config: dict[str, Any], expected: str
) -> None:
    files = {CONFIG: {"tokenizer_class": "LlamaTokenizer", **config}}
    tokenizer = load_model(tmp_path, files, normalizer={"type": "Prepend", "prepend": "▁"})
    assert "".join(pieces(tokenizer, "a b<s>c")) == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, {}),
        ({CONFIG: {"chat_template": "a"}}, {"default": "a"}),
        ({CONFIG: {"chat_template": "a"}, "chat_template.jinja": "b"}, {"default": "b"}),
        (
            {CONFIG: {"chat_template": [{"name": n, "template": n} for n in ("rag", "default")]}},
            {"default": "default"},
        ),
        (
            {"chat_template.jinja": "a", "additional_chat_templates/tool_use.jinja": "b"},
            {"default": "a", "tool_use": "b"},
        ),
        ({"chat_template.json": {"chat_template": "a"}}, {"default": "a", "tool_use": "a"}),
        (
            {"chat_template.json": {"chat_template": "a"}, CONFIG: {"chat_template": "b"}},
            {"default": "a", "tool_use": "b"},
        ),
    ],
)
def test_templates_are_found_wherever_models_keep_them(
    tmp_path: Path, files: dict[str, Any], expected: dict[str, str]
) -> None:
    assert templates(load_model(tmp_path, files)) == expected


def test_a_given_template_replaces_all_of_the_models_own(tmp_path: Path) -> None:
    files = {"additional_chat_templates/tool_use.jinja": "own", "given.jinja": "given"}
    tokenizer = Tokenizer.load(write_model(tmp_path, files), tmp_path / "given.jinja")
    assert templates(tokenizer) == {"default": "given"}


def test_a_models_broken_template_costs_only_its_chats(
    tmp_path: Path, caplog: pytest.LogCaptureFixture
) -> None:
    tokenizer = load_model(tmp_path, {"chat_template.jinja": "{% if %}"})
    assert (pieces(tokenizer, "a"), templates(tokenizer)) == (["a"], {})
    assert "set `chat_template`" in caplog.text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"\n{% if %}", "line 2"),
        (b"{{ a | nope }}", "nope"),
        (b"\xff", "utf"),
    ],
)
def test_a_bad_given_template_is_named(tmp_path: Path, content: bytes | None, cause: str) -> None:
    file = tmp_path / "given.jinja"
    if content:
        file.write_bytes(content)
    with pytest.raises(TokenizerError, match=rf"given\.jinja.*{cause}.*set `chat_template`"):
        Tokenizer.load(write_model(tmp_path), file)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"tokenizer.json": "{"}, "tokenizer.json is not a JSON object"),
        ({"tokenizer.json": {"model": 1}}, ""),
        ({CONFIG: "7"}, "tokenizer_config.json is not a JSON object"),
        ({CONFIG: {"added_tokens_decoder": 7}}, ""),
    ],
)
def test_a_damaged_file_is_a_one_line_error(tmp_path: Path, files: Any, cause: str) -> None:
    with pytest.raises(TokenizerError, match=rf"\A.*{tmp_path.name}.*{cause}.*set `tokenizer`.*\Z"):
        load_model(tmp_path, files)


@pytest.mark.parametrize("name", ["", "absent"])
def test_a_path_with_no_tokenizer_is_not_taken_for_a_name(tmp_path: Path, name: str) -> None:
    with pytest.raises(TokenizerError, match="No such file"):
        Tokenizer.load(str(tmp_path / name))


@pytest.mark.parametrize("text", ["", "a", "Hello there<s>é" * 500])
def test_packed_ids_are_the_listed_ones(tmp_path, text):
    tokenizer = load_model(tmp_path)
    assert tokenizer.token_ids(text).tolist() == encode(tokenizer, text, add_special_tokens=False)
