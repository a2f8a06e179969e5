"""Agents and images on real pods whose prompts are not what a Jinja file on the gateway gives."""

import base64
import json
import os
import random
import subprocess
from pathlib import Path

import pytest

from kvfold.router.rendering import families, loader, remote
from kvfold.router.rendering.families import TYPES_THAT_IGNORE_CLASS
from tests.captures import DATA, explained, rendering
from tests.engine.chats import catch_up, prose
from tests.engine.pods import START_TIMEOUT_S, running_pods
from tests.servers import run_kvfold, wait_until

pytestmark = pytest.mark.timeout(START_TIMEOUT_S + 120)
PATHS = {"chat": "/v1/chat/completions", "messages": "/v1/messages", "responses": "/v1/responses"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "weather", "description": "The weather in a city.", "parameters": SCHEMA}
ARGUMENTS = {"city": "Zürich"}
TURNS = 10


@pytest.fixture(autouse=True)
def _however_busy_the_machine_is(monkeypatch):
    monkeypatch.setattr(remote, "BUDGET_S", 60)
    monkeypatch.setattr(loader, "BUDGET_S", loader.MAX_BUDGET_S)


@pytest.fixture(params=["tokenize", "local"])
def source(request, monkeypatch):
    """What gives the ids: a pod, or with the extra installed, the makers' library."""
    if request.param == "tokenize":
        monkeypatch.setattr(families, "distributions", lambda name: [])
    return request.param


def folder_of(model):
    return Path(os.environ["KVFOLD_TEST_ENGINE"]) / model


def pod_of(model, tmp_path_factory, *flags):
    with running_pods(["full"], tmp_path_factory.mktemp(model), flags, model=model) as (pod,):
        yield pod


def calling(parser):
    return "--enable-auto-tool-choice", "--tool-call-parser", parser


@pytest.fixture(scope="class")
def harmony(tmp_path_factory):
    yield from pod_of("harmony", tmp_path_factory, *calling("openai"))


@pytest.fixture(scope="class")
def mistral(tmp_path_factory):
    yield from pod_of("mistral", tmp_path_factory, *calling("mistral"))


@pytest.fixture(scope="class")
def templated(tmp_path_factory):
    template = "--chat-template", DATA / "verbatim.jinja"
    yield from pod_of("model", tmp_path_factory, *calling("hermes"), *template)


@pytest.fixture(scope="class")
def smolvlm(tmp_path_factory):
    yield from pod_of("smolvlm", tmp_path_factory, "--enable-scale-out")


def gateway_for(start_gateway, pod, model, **options):
    gateway = start_gateway({"url": pod.url}, tokenizer=str(folder_of(model)), **options)
    wait_until(lambda: gateway.get("/ready").is_success, 60)
    return gateway


def doctor(pod):
    lines = run_kvfold("doctor", "--json", "--pod", pod.url).stdout.splitlines()
    return {each["check"]: each for each in map(json.loads, lines)}


def step(api, call_id, words, result):
    """What an agent adds in one turn: a call, with any words before it, and its result."""
    call = {"name": "weather", "arguments": json.dumps(ARGUMENTS)}
    if api == "chat":
        calls = [{"id": call_id, "type": "function", "function": call}]
        return [
            {"role": "assistant", "content": words, "refusal": None, "tool_calls": calls},
            {"role": "tool", "tool_call_id": call_id, "content": result},
        ]
    if api == "responses":
        return [
            *([{"role": "assistant", "content": words}] if words else []),
            {"type": "function_call", "call_id": call_id, **call},
            {"type": "function_call_output", "call_id": call_id, "output": result},
        ]
    use = {"type": "tool_use", "id": call_id, "name": "weather", "input": ARGUMENTS}
    outcome = {"type": "tool_result", "tool_use_id": call_id, "content": result}
    return [
        {"role": "assistant", "content": [{"type": "text", "text": words or ""}, use]},
        {"role": "user", "content": [outcome]},
    ]


def request(api, system, history):
    if api == "chat":
        tools = [{"type": "function", "function": FUNCTION}]
        return {"messages": [{"role": "system", "content": system}, *history], "tools": tools}
    if api == "responses":
        tools = [{"type": "function", **FUNCTION}]
        return {"instructions": system, "input": history, "tools": tools}
    tools = [{"name": "weather", "description": FUNCTION["description"], "input_schema": SCHEMA}]
    return {"system": system, "messages": history, "tools": tools, "max_tokens": 64}


def hits(gateway, pod, path, body):
    """The hit that was predicted, and the one that the pod reports."""
    reply = gateway.post(path, json=body | {"model": "smol"})
    assert reply.is_success, reply.text
    catch_up(gateway, [pod])
    usage = reply.json()["usage"]
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    cached = details["cached_tokens"] if details else usage["cache_read_input_tokens"]
    return int(reply.headers["x-kvfold-hit-tokens"]), cached


def agent_turns(gateway, pod, api, id_prefix="call_", words=None, **fields):
    dice = random.Random(os.environ["PYTEST_CURRENT_TEST"])  # the pod's cache outlives a test
    system, history = prose(dice, 40, 60), [{"role": "user", "content": prose(dice, 20, 40)}]
    for turn in range(TURNS):
        yield hits(gateway, pod, PATHS[api], request(api, system, history) | fields)
        history += step(api, f"{id_prefix}{turn:09}", words, prose(dice, 30, 50))


def assert_exact_and_growing(turns):
    predicted, cached = map(list, zip(*turns, strict=True))
    assert predicted == cached
    assert cached == sorted(set(cached))


def assert_all_from(source, gateway):
    assert rendering(gateway)["sources"] == {source: TURNS}
    if source == "local":
        assert wait_until(lambda: rendering(gateway)["ids"]["agreed"])
        assert rendering(gateway)["ids"]["disagreed"] == 0


class TestHarmony:
    @pytest.mark.parametrize("words", [None, "I will look."])
    @pytest.mark.parametrize("api", PATHS)
    def test_every_turn_of_an_agent_is_predicted(self, start_gateway, harmony, source, api, words):
        gateway = gateway_for(start_gateway, harmony, "harmony")
        assert_exact_and_growing(list(agent_turns(gateway, harmony, api, words=words))[1:])
        assert_all_from(source, gateway)

    @pytest.mark.parametrize(
        "item",
        [{"role": "assistant", "content": ""}, {"type": "reasoning", "id": "r", "summary": []}],
    )
    def test_a_responses_empty_items_get_exact_ids_or_none(
        self, start_gateway, harmony, source, item
    ):
        gateway = gateway_for(start_gateway, harmony, "harmony")
        history = [{"role": "user", "content": f"{source} {item}"}]
        for turn in range(3):
            history += [item, *step("responses", f"call_{turn}", None, "Rain. " * 40)]
        body = request("responses", "Be brief.", history)
        hits(gateway, harmony, PATHS["responses"], body)
        predicted, cached = hits(gateway, harmony, PATHS["responses"], body)
        assert (predicted, cached > 300) == (cached if source == "local" else 0, True)
        assert rendering(gateway)["sources"] == {
            "local" if source == "local" else "conversation": 2
        }

    def test_so_it_is_with_thinking_disabled(self, start_gateway, harmony, source):
        gateway = gateway_for(start_gateway, harmony, "harmony")
        turns = agent_turns(gateway, harmony, "messages", thinking={"type": "disabled"})
        assert_exact_and_growing(list(turns)[1:])
        assert_all_from(source, gateway)

    def test_a_pod_with_another_date_overrules_the_library(
        self, start_gateway, harmony, monkeypatch
    ):
        monkeypatch.setenv("VLLM_SYSTEM_START_DATE", "2001-02-03")
        gateway = gateway_for(start_gateway, harmony, "harmony")
        turns = agent_turns(gateway, harmony, "chat")
        next(turns), next(turns)
        wait_until(lambda: rendering(gateway)["degraded"]["disagreeing"])
        assert_exact_and_growing(turns)

    def test_doctor_asks_for_no_template(self, harmony):
        found = doctor(harmony)
        assert (found["tokens"]["status"], found["tokens"]["fix"]) == ("ok", None)
        assert "images" not in found

    def test_a_json_schema_changes_no_id(self, start_gateway, harmony, source):
        gateway = gateway_for(start_gateway, harmony, "harmony")
        body = request("chat", "Be brief.", [{"role": "user", "content": "Hi"}])
        form = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
        (ids,) = explained(gateway, body)["prompts"]
        assert explained(gateway, body | {"response_format": form})["prompts"] == [ids]


class TestMistral:
    # Only /v1/responses does not shorten the ids of calls for Mistral's tokenizer.
    @pytest.mark.parametrize(
        ("api", "prefix"), [("chat", "call_"), ("messages", "toolu_"), ("responses", "")]
    )
    def test_every_turn_of_an_agent_is_predicted(self, start_gateway, mistral, source, api, prefix):
        gateway = gateway_for(start_gateway, mistral, "mistral")
        assert_exact_and_growing(list(agent_turns(gateway, mistral, api, prefix))[1:])
        assert_all_from(source, gateway)

    def test_doctor_sees_the_engines_ids(self, mistral):
        found = doctor(mistral)["tokens"]
        assert (found["status"], "with tools too" in found["detail"]) == ("ok", True)


class TestAnotherTemplate:
    def test_one_of_equal_length_is_overruled_by_the_third_turn(
        self, start_gateway, templated, tmp_path
    ):
        other = tmp_path / "other.jinja"
        other.write_text((DATA / "verbatim.jinja").read_text().replace("im_end", "im_start"))
        gateway = gateway_for(start_gateway, templated, "model", chat_template=other)
        turns = agent_turns(gateway, templated, "chat")
        next(turns), next(turns)
        wait_until(lambda: rendering(gateway)["degraded"]["disagreeing"])
        assert_exact_and_growing(turns)
        wait_until(lambda: rendering(gateway)["lengths"] == {"agreed": TURNS, "disagreed": 0})

    def test_a_response_with_a_custom_tool_is_predicted(self, start_gateway, templated):
        gateway = gateway_for(start_gateway, templated, "model")
        form = {"type": "grammar", "syntax": "regex", "definition": "[a-z]+"}
        custom = {"type": "custom", "name": "patch", "description": "Edits.", "format": form}
        space = {"type": "namespace", "name": "files", "description": "Files.", "tools": [custom]}
        body = {"input": "Mend it.", "tools": [custom, space], "tool_choice": "none"}
        hits(gateway, templated, PATHS["responses"], body)
        predicted, cached = hits(gateway, templated, PATHS["responses"], body)
        assert predicted == cached > 100


def picture(shade):
    data = b"P6 32 32 255\n" + bytes([shade]) * (3 * 32 * 32)
    url = f"data:image/x-portable-pixmap;base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


class TestSmolVlm:
    def test_a_chat_hits_with_its_own_image_and_not_with_another(self, start_gateway, smolvlm):
        gateway = gateway_for(start_gateway, smolvlm, "smolvlm")
        lead = {"type": "text", "text": prose(random.Random(1), 60, 60)}

        def ask(shade, *later):
            messages = [{"role": "user", "content": [lead, picture(shade)]}, *later]
            return hits(gateway, smolvlm, PATHS["chat"], {"messages": messages})

        ask(10)
        later = {"role": "assistant", "content": "Grey."}, {"role": "user", "content": "Why?"}
        (predicted, same), (predicted_of_other, other) = ask(10, *later), ask(200, *later)
        assert (predicted, predicted_of_other) == (same, other)
        assert 0 < other < same - 500
        assert rendering(gateway)["sources"] == {"render": 3}

    def test_doctor_sees_that_it_renders_images(self, smolvlm):
        found = doctor(smolvlm)
        assert (found["tokens"]["status"], found["images"]["status"]) == ("ok", "ok")

    def test_its_text_is_split_by_its_tokenizer_class(self, start_gateway, smolvlm):
        gateway = gateway_for(start_gateway, smolvlm, "smolvlm")
        body = {"prompt": "Steps:\n\n1. Open it"}
        theirs = gateway.post(f"{smolvlm.url}/tokenize", json=body).json()["tokens"]
        assert explained(gateway, body, "completions")["prompts"] == [theirs]


def test_the_model_types_that_ignore_their_class_are_those_of_the_engine():
    script = """if True:
        from transformers.models.auto import tokenization_auto as auto
        from vllm.tokenizers.registry import _MODEL_TYPES_WITH_INCORRECT_TOKENIZER_CLASS as more
        listed = auto.MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS | more
        classes = {name: auto.TOKENIZER_MAPPING_NAMES.get(name) for name in listed}
        classes |= {k: v for k, v in auto.TOKENIZER_MAPPING_NAMES.items() if "Backend" in str(v)}
        print(*(k for k, v in classes.items() if v not in ("GPT2Tokenizer", "LlamaTokenizer")))
    """
    output = subprocess.check_output([folder_of("venv") / "bin/python", "-Pc", script], text=True)
    assert set(output.splitlines()[-1].split()) == TYPES_THAT_IGNORE_CLASS
