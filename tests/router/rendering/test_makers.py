"""gpt-oss and Mistral's mode, rendered by their makers' libraries.

makers.jsonl has the ids that the /render routes of vLLM 0.36 gave on each of the models below.
"""

import copy
import json
import re
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from functools import cache
from importlib.resources import files
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mistral_common.tokens.tokenizers.base import SpecialTokens

from kvfold.cext.text.token_cache import TokenCache
from kvfold.cli.process import check_files
from kvfold.config import ConfigError, PodConfig, Settings
from kvfold.doctor.diagnosis import tokens_equal
from kvfold.doctor.probing import SAMPLES, Evidence
from kvfold.router.engines.client import ModelCard
from kvfold.router.rendering import harmony, prompt
from kvfold.router.rendering import tokenizer as loading
from kvfold.router.rendering.errors import RenderError
from kvfold.router.rendering.prompt import render
from kvfold.router.rendering.tokenizer import Tokenizer
from tests.captures import APIS, DATA, explained, rendering
from tests.router.rendering.test_remote import answer
from tests.router.rendering.tiny_model import write_model
from tests.servers import wait_until

CASES = {c["name"]: c for c in map(json.loads, (DATA / "makers.jsonl").read_bytes().splitlines())}
MODELS = ["harmony", "tekken-v3", "tekken-v15", "sentencepiece-v7"]
FAMILIES = ["harmony", "sentencepiece-v7"]
VOCABULARIES = files("mistral_common") / "data"
GPT_OSS = {"config.json": {"model_type": "gpt_oss"}, "chat_template.jinja": "unused"}
USER = {"role": "user", "content": "Hi"}


def write(model, folder):
    if model == "harmony":
        write_model(folder, GPT_OSS)
    elif model == "sentencepiece-v7":
        source = VOCABULARIES / "mistral_instruct_tokenizer_241114.model.v7"
        shutil.copy(source, folder / "tokenizer.model.v7")
    elif model == "tekken-v3":
        shutil.copy(VOCABULARIES / "tekken_240718.json", folder / "tekken.json")
    else:  # the same words in the newest format, which has reasoning and prints its settings
        spec = json.loads((VOCABULARIES / "tekken_240718.json").read_bytes())
        spec["config"]["version"] = "v15"
        spec["special_tokens"] = [
            {"rank": rank, "token_str": token.value, "is_control": True}
            for rank, token in enumerate(SpecialTokens)
        ]
        efforts = {"accepts_none": True, "default": "none", "values": ["none", "high"]}
        spec["model_settings_builder"] = {"reasoning_effort": efforts, "json_schema": {}}
        (folder / "tekken.json").write_text(json.dumps(spec))
    return str(folder)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    return cache(lambda model: Tokenizer.load(write(model, tmp_path_factory.mktemp(model))))


@pytest.fixture(autouse=True)
def _the_day_of_the_captures(monkeypatch):
    monkeypatch.setenv("VLLM_SYSTEM_START_DATE", "2026-01-02")


def outcome(tokenizer, body, api="chat", **options):
    try:
        return [list(ids) for ids in render(body, api, tokenizer, **options)]
    except RenderError as error:
        return error.reason


def saying(text, **fields):
    return {"messages": [{"role": "user", "content": text}], **fields}


@pytest.mark.parametrize("model", MODELS)
def test_each_request_has_the_pods_ids_or_is_left_to_it(load, model):
    cases = {name: case for name, case in CASES.items() if model in case["prompts"]}
    tokenizer, cache, untouched = load(model), TokenCache(), copy.deepcopy(cases)
    expected = {
        name: "unsupported" if model in case.get("left_to_a_pod", ()) else case["prompts"][model]
        for name, case in cases.items()
    }

    def rendered(case):
        return outcome(tokenizer, case["body"], APIS[case["path"]], cache=cache)

    assert expected
    with ThreadPoolExecutor(4) as threads:
        for _ in ("cold", "cached"):
            assert dict(zip(cases, threads.map(rendered, cases.values()), strict=True)) == expected
    assert cases == untouched


@pytest.mark.parametrize("model", FAMILIES)
def test_a_library_never_runs_on_the_event_loop(load, model):
    assert outcome(load(model), saying("Hi"), on_loop=True) == "slow"


@pytest.mark.parametrize("model", FAMILIES)
def test_a_library_is_not_given_more_than_a_model_takes(load, model, monkeypatch):
    monkeypatch.setattr(prompt, "MAX_TOKENS", 100)
    monkeypatch.delattr(type(load(model).library), "chat_ids")
    assert outcome(load(model), saying("word " * 100)) == "too_large"


@pytest.mark.parametrize("model", FAMILIES)
def test_an_image_is_left_to_a_pod_and_not_fetched(load, model):
    with socket.create_server(("127.0.0.1", 0)) as host:
        url = f"http://127.0.0.1:{host.getsockname()[1]}/a.png"
        body = saying([{"type": "image_url", "image_url": {"url": url}}])
        assert outcome(load(model), body) == "multimodal"
        host.setblocking(False)
        with pytest.raises(BlockingIOError):
            host.accept()


@pytest.mark.parametrize("model", FAMILIES)
@pytest.mark.parametrize(
    "body",
    [
        saying("secret", reasoning_effort="secret"),
        saying("secret", tools=["secret"]),
        saying("secret", tools=[{"function": {"name": "a", "parameters": "secret"}}]),
        {"messages": [{"role": "secret", "content": "secret"}]},
        {"messages": [USER, {"role": "tool", "content": "secret"}]},
    ],
)
def test_what_a_library_refuses_is_left_to_a_pod_and_not_quoted(load, model, body):
    with pytest.raises(RenderError) as caught:
        render(body, "chat", load(model))
    assert (caught.value.reason, "secret" in str(caught.value).lower()) == ("unsupported", False)


@given(st.lists(st.sampled_from([*"aAsé缓1٣ \t\n\r/'\",。\uff0c_!\u0301\xa0\x1c", "'s", "  "])))
def test_harmonys_pieces_have_the_ids_of_the_whole(load, letters):
    library, text = load("harmony").library, "".join(letters)
    segments = re.split(harmony._WORD_ENDS, text)
    assert [one for segment in segments for one in library.token_ids(segment)] == list(
        library.token_ids(text)
    )


def test_a_long_text_is_cut_for_harmony_with_no_change_to_its_ids(load):
    library, text = load("harmony").library, (DATA / "apis.jsonl").read_text()[:20_000]
    (ids,) = outcome(load("harmony"), saying(text))
    whole = list(library.token_ids(text))
    assert ids[-len(whole) - 3 : -3] == whole
    assert max(map(len, library.split(text))) <= harmony.SEGMENT_CHARS


@pytest.mark.parametrize(
    "text", ["a" * 600, "\n " * 300, '!"' * 300, "word " * harmony.MAX_TOOLS_CHARS], ids=len
)
def test_harmony_is_not_given_tools_that_would_hold_up_other_threads(load, text, monkeypatch):
    monkeypatch.setattr(harmony.library, "ToolDescription", None)
    tools = [{"function": {"name": "a", "description": text}}]
    with pytest.raises(RenderError, match="characters"):
        render(saying("Hi", tools=tools), "chat", load("harmony"))


def test_nor_is_it_given_such_a_message(load):
    assert outcome(load("harmony"), saying("a" * 600)) == "unsupported"


def test_harmony_tokenizes_only_new_text_and_keeps_salts_apart(load):
    cache, tools = TokenCache(), [{"function": {"name": "salted"}}]

    def work(*messages, salt):
        def done():
            return cache.describe()["new_tokens"], harmony._described.cache_info().misses

        before, body = done(), {"messages": list(messages), "tools": tools, "cache_salt": salt}
        render(body, "chat", load("harmony"), cache)
        return [now - then for now, then in zip(done(), before, strict=True)]

    cold = work(USER, salt="a")
    assert work(USER, USER | {"content": "So"}, salt="a") == [1, 0]
    assert work(USER, salt="b") == cold


def test_harmony_prints_todays_date_unless_one_is_pinned(load, monkeypatch):
    monkeypatch.delenv("VLLM_SYSTEM_START_DATE")
    (expected,) = CASES["chat: a greeting"]["prompts"]["harmony"]
    for day in (2, 3):
        monkeypatch.setattr(harmony, "date", SimpleNamespace(today=lambda n=day: date(2026, 1, n)))
        assert (outcome(load("harmony"), saying("Hi")) == [expected]) == (day == 2)


def test_later_system_messages_join_the_first_if_the_unused_template_fails(load, tmp_path):
    write_model(tmp_path, GPT_OSS | {"chat_template.jinja": "{{ strftime_now('%Y') }}"})
    late = {"system": "a", "messages": [USER, {"role": "system", "content": "b"}]}
    merged = outcome(load("harmony"), {"system": "ab", "messages": [USER]}, "messages")
    assert outcome(Tokenizer.load(str(tmp_path)), late, "messages") == merged
    assert outcome(load("harmony"), late, "messages") != merged


@pytest.mark.parametrize("model", FAMILIES)
def test_a_pod_that_renders_otherwise_overrules_the_library(start_gateway, a, tmp_path, model):
    case = CASES["chat: odd text"]
    answer(a, "/tokenize", {"tokens": [1, 2, 3]})
    gateway = start_gateway(a.config, tokenizer=write(model, tmp_path))
    wait_until(lambda: gateway.get("/ready").is_success, 60)
    body = case["body"] | {"model": "m"}
    assert explained(gateway, body)["prompts"] == case["prompts"][model]
    wait_until(lambda: rendering(gateway)["degraded"]["disagreeing"])
    assert explained(gateway, body)["prompts"] == [[1, 2, 3]]


def test_no_library_is_imported_for_another_model(tmp_path):
    script = f"""if True:
        import sys, kvfold.cli.doctor, kvfold.router.app.server
        from kvfold.router.rendering.tokenizer import Tokenizer
        Tokenizer.load({write_model(tmp_path)!r})
        sys.exit(bool({{"openai_harmony", "mistral_common"}} & set(sys.modules)))
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_of_a_mistral_model_on_the_hub_only_the_vocabulary_is_fetched(tmp_path, monkeypatch):
    write("sentencepiece-v7", tmp_path)
    names = "consolidated.safetensors", "tokenizer.json", "tokenizer.model.v7"
    listing = SimpleNamespace(siblings=[SimpleNamespace(rfilename=name) for name in names])
    monkeypatch.setattr(loading.hub, "model_info", lambda name, timeout: listing)
    monkeypatch.setattr(loading.hub, "hf_hub_download", lambda name, file: tmp_path / file)
    case = CASES["completions: text"]
    ids = outcome(Tokenizer.load("acme/tiny"), case["body"], "completions")
    assert ids == case["prompts"]["sentencepiece-v7"]


def test_a_mistral_folder_needs_no_tokenizer_json_unless_a_template_is_given(tmp_path):
    (tmp_path / "tekken.json").touch()
    check_files(Settings(tokenizer=str(tmp_path)))
    with pytest.raises(ConfigError, match=r"no tokenizer\.json"):
        check_files(Settings(tokenizer=str(tmp_path), chat_template=DATA / "verbatim.jinja"))


@pytest.mark.parametrize(
    ("renderer", "text", "chat", "status", "said"),
    [
        ("harmony", [1], "no template", "ok", "kvfold[harmony]"),
        ("mistral-common", "no tokenizer", "no template", "ok", "kvfold[mistral]"),
        ("harmony", [1], [2], "fail", "VLLM_SYSTEM_START_DATE"),
        ("mistral-common", [1], [2], "fail", "release of mistral-common"),
    ],
)
def test_doctor_names_the_extra_or_what_to_match(renderer, text, chat, status, said):
    def ids_or_error(found):
        return found if isinstance(found, list) else RenderError("unsupported", found)

    pod = Evidence(
        PodConfig(url="http://127.0.0.1:1"),
        card=ModelCard(id="m"),
        tokenizer="acme/tiny",
        renderer=renderer,
        has_library=isinstance(chat, list),
        our_ids={"completions": ids_or_error(text), "chat": ids_or_error(chat)},
        pod_ids={name: [1] for name in SAMPLES},
        can_tokenize=True,
    )
    verdict = tokens_equal(pod)
    assert verdict.status == status
    assert said in (verdict.fix or verdict.detail)
