"""Ids that were rendered here are compared with a pod's, which win if they differ."""

import asyncio

import pytest
from aiohttp import web
from msgspec.structs import replace

from kvfold.router.rendering import agreement, comparing
from kvfold.router.rendering.agreement import Agreement, RequestShape
from tests.captures import explained, rendering
from tests.router.rendering.test_remote import CHAT, RENDER, answer
from tests.router.rendering.tiny_model import WORDS, spell, write_model
from tests.servers import wait_until

TEMPLATE = (
    "{% for m in messages %}[{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | first }}{% endfor %}]{% endfor %}"
)
SHAPE = RequestShape("m", "chat", False)


@pytest.fixture
def gateway(start_gateway, a, tmp_path):
    folder = write_model(tmp_path, {"chat_template.jinja": TEMPLATE})
    gateway = start_gateway(a.config, tokenizer=folder)
    wait_until(lambda: gateway.get("/ready").is_success)
    return gateway


def ids_of(text):
    return [WORDS.index(letter) for letter in text]


def prompt_of(gateway, body=CHAT, api="chat"):
    """Once the comparison that it starts is over."""
    done = sum(rendering(gateway)["ids"].values()) + 1
    (ids,) = explained(gateway, body, api)["prompts"]
    wait_until(lambda: sum(rendering(gateway)["ids"].values()) == done)
    return spell(ids)


@pytest.mark.parametrize(("route", "key"), [(RENDER, "token_ids"), ("/tokenize", "tokens")])
def test_a_difference_at_equal_length_is_found_in_a_stream_without_usage(gateway, a, route, key):
    async def stream(request):
        return web.Response(text='data: {"choices": [{"delta": {"content": "a"}}]}\n\n')

    a.reply, calls = stream, answer(a, route, {key: ids_of("(Hi)")})
    headers = {"authorization": "Bearer k"}
    gateway.post("/v1/chat/completions", json=CHAT | {"stream": True}, headers=headers)
    distrusted = wait_until(lambda: rendering(gateway)["degraded"]["disagreeing"])
    assert distrusted == [{"model": "m", "api": "chat", "tools": False, "options": []}]
    assert calls[0][0].headers["authorization"] == "Bearer k"
    assert prompt_of(gateway) == prompt_of(gateway, CHAT | {"reasoning_effort": "low"}) == "(Hi)"
    assert rendering(gateway)["fallbacks"] == {"disagrees": 2}


def test_local_ids_come_back_once_they_keep_being_the_pods(gateway, a):
    answer(a, RENDER, {"token_ids": ids_of("(Hi)")}, {"token_ids": ids_of("[Hi]")})
    for _ in range(agreement.EQUAL_TO_TRUST + 2):
        prompt_of(gateway)
    status = rendering(gateway)
    assert status["sources"] == {"local": 2, "render": agreement.EQUAL_TO_TRUST}
    assert status["degraded"]["disagreeing"] == []


def test_after_the_first_requests_of_a_shape_few_are_compared(gateway, a, monkeypatch):
    monkeypatch.setattr(agreement, "SAMPLE_EVERY_S", 3600)
    calls = answer(a, RENDER, {"token_ids": ids_of("[Hi]")})
    for _ in range(agreement.FIRST_SAMPLES):
        prompt_of(gateway)
    for _ in range(20):
        explained(gateway, CHAT)
    prompt_of(gateway, CHAT | {"chat_template_kwargs": {"style": "curt"}})
    assert len(calls) == agreement.FIRST_SAMPLES + 1


def test_no_request_waits_for_a_comparison_and_few_wait_for_a_pod(gateway, a, monkeypatch):
    monkeypatch.setattr(comparing, "BUDGET_S", 3600)
    calls, may_answer = [], asyncio.Event()

    async def page(request):
        calls.append(request)
        await may_answer.wait()
        return web.json_response({"token_ids": ids_of("[Hi]")})

    a.pages[RENDER] = page
    for _ in range(3 * comparing.MAX_COMPARISONS):
        gateway.post("/v1/chat/completions", json=CHAT).raise_for_status()
    assert rendering(gateway)["ids"] == {"agreed": 0, "disagreed": 0}
    a.call_soon(may_answer.set)
    wait_until(lambda: rendering(gateway)["ids"]["agreed"] >= comparing.MAX_COMPARISONS)
    assert len(calls) == comparing.MAX_COMPARISONS


@pytest.mark.parametrize("fault", [400, 404, 500])
def test_a_pod_that_cannot_tell_leaves_local_ids_in_use(gateway, a, fault):
    calls = answer(a, RENDER, fault)
    explained(gateway, CHAT)
    wait_until(lambda: calls)
    assert {spell(explained(gateway, CHAT)["prompts"][0]) for _ in range(20)} == {"[Hi]"}
    assert len(calls) <= agreement.FIRST_SAMPLES + 1


def test_the_order_that_tokenize_gives_a_responses_call_is_no_difference(gateway, a):
    reported = [{"tokens": ids_of(text)} for text in ("[Hi]", "[arguments]", "[unknown]", "[Hi]")]
    calls = answer(a, "/tokenize", *reported)
    body = {"input": [{"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}]}
    assert spell(explained(gateway, body, "responses")["prompts"][0]) == "[name]"
    wait_until(lambda: len(calls) == 3)
    assert prompt_of(gateway, {"input": "Hi"}, "responses") == "[Hi]"
    assert (len(calls), rendering(gateway)["ids"]) == (4, {"agreed": 1, "disagreed": 0})


def test_samples_go_on_at_intervals():
    trust, due = Agreement(), []
    for second in range(40):
        if trust.is_due(SHAPE, second):
            trust.note_sample(SHAPE, second)
            due.append(second)
    assert due == [*range(8), 17, 27, 37]


def test_neither_time_nor_equal_lengths_make_up_for_other_ids():
    trust = Agreement()
    trust.note_ids(SHAPE, agreed=False)
    for _ in range(100):
        trust.note_length(SHAPE, agreed=True, now=0)
    assert trust.distrusts(SHAPE, now=1e6)


def test_a_difference_casts_doubt_on_the_uncompared_shapes_of_its_api_alone():
    trust, with_tools = Agreement(), replace(SHAPE, tools=True)
    trust.note_ids(SHAPE, agreed=False)
    others = [with_tools, replace(SHAPE, api="completions"), replace(SHAPE, model="other")]
    assert [trust.distrusts(shape, now=0) for shape in others] == [True, False, False]
    trust.note_ids(with_tools, agreed=True)
    assert trust.distrusted(now=0) == [SHAPE]
    assert not trust.distrusts(with_tools, now=0)
