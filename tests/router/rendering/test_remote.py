"""What a gateway does with a prompt that it cannot render itself."""

import asyncio
import json

import pytest
from aiohttp import web

from kvfold.replay.pod.vocabulary import write_tokenizer
from kvfold.router.rendering import agreement, remote
from kvfold.router.rendering.comparing import Comparer
from tests.captures import explained, rendering
from tests.scripted import usage
from tests.servers import wait_until
from tests.wire import prompt, stored, tokens

RENDER = "/v1/chat/completions/render"
HI = [{"role": "user", "content": "Hi"}]
CHAT = {"messages": HI}
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
IMAGE = {"messages": [{"role": "user", "content": [PICTURE]}]}
TOOLS = {"tools": [{"type": "function", "function": {"name": "f"}}]}


def answer(pod, route, *replies):
    """Gives the (request, body) of each call. The last reply repeats, and None never comes."""
    calls = []

    async def page(request):
        calls.append((request, await request.json()))
        reply = replies[min(len(calls), len(replies)) - 1]
        if reply is None:
            await asyncio.Event().wait()
        return web.Response(status=reply) if type(reply) is int else web.json_response(reply)

    pod.pages[route] = page
    return calls


@pytest.fixture
def gateway(start_gateway, a):
    return start_gateway(a.config)


@pytest.fixture
def local(start_gateway, a, tmp_path):
    gateway = start_gateway(a.config, tokenizer=str(write_tokenizer(tmp_path)))
    wait_until(lambda: gateway.get("/ready").is_success)
    return gateway


def ids(gateway, body, api="chat"):
    return explained(gateway, body, api)["prompts"]


def test_an_image_is_matched_by_the_hash_and_place_that_a_pod_gives_it(local, a):
    def rendered(name):
        places = {"image": [{"offset": 20, "length": 8}]}
        features = {"mm_hashes": {"image": [name]}, "mm_placeholders": places}
        return {"token_ids": prompt(3), "features": features}

    calls = answer(a, RENDER, rendered("cat"), rendered("dog"))
    a.publisher.wait_for_subscriber()
    a.tell(local, stored([1, 2, 3], tokens(3), extra_keys=[None, [["cat", 4]], None]))
    body, key = IMAGE | {"mm_payload": "tensors"}, {"authorization": "Bearer k"}
    replies = [local.post("/v1/chat/completions", json=body, headers=key) for _ in range(2)]
    assert [reply.headers["x-kvfold-hit-tokens"] for reply in replies] == ["48", "16"]
    request, sent = calls[0]
    assert (request.headers["authorization"], sent) == ("Bearer k", IMAGE | {"mm_payload": "none"})
    status = rendering(local)
    assert (status["sources"], status["fallbacks"]) == ({"render": 2}, {"multimodal": 2})


@pytest.mark.parametrize("api", ["completions", "responses", "messages"])
def test_each_api_has_its_own_render_route(gateway, a, api):
    one = {"token_ids": [7, 8], "features": None}
    answer(a, f"/v1/{api}/render", [one] if api == "completions" else one)
    assert ids(gateway, {"prompt": "Hi", "input": HI, "messages": HI}, api) == [[7, 8]]


def test_a_requests_own_template_goes_to_a_pod(local, a):
    answer(a, RENDER, {"token_ids": [7]})
    assert ids(local, CHAT | {"chat_template": "own"}) == [[7]]


@pytest.mark.parametrize("refusal", [403, 404, ["as before vLLM 0.18"]])
def test_a_route_that_a_pod_lacks_is_remembered_for_a_while(gateway, a, monkeypatch, refusal):
    calls = answer(a, RENDER, refusal)
    answer(a, "/tokenize", {"tokens": [5]})
    monkeypatch.setattr(remote, "LACKING_TTL_S", 0)
    assert (ids(gateway, CHAT), ids(gateway, CHAT), len(calls)) == ([[5]], [[5]], 2)
    monkeypatch.setattr(remote, "LACKING_TTL_S", 60)
    assert (ids(gateway, CHAT), ids(gateway, CHAT), len(calls)) == ([[5]], [[5]], 3)
    assert rendering(gateway)["degraded"]["lacking_routes"] == {"a": [RENDER]}


@pytest.mark.parametrize(
    "fault", [400, 401, 500, 501, {"token_ids": []}, {"token_ids": [1] * 1000}]
)
def test_one_requests_failure_leaves_the_route_open_to_others(gateway, a, monkeypatch, fault):
    monkeypatch.setattr(remote, "MAX_REPLY_BYTES", 1000)
    answer(a, RENDER, fault, {"token_ids": [7]})
    assert (ids(gateway, CHAT), ids(gateway, CHAT)) == ([], [[7]])


def test_a_huge_request_that_overruns_pauses_only_its_like(gateway, a):
    calls = answer(a, RENDER, None, {"token_ids": [7]})
    huge = {"messages": [{"role": "user", "content": "word " * 100_000}]}
    assert [ids(gateway, body) for body in (huge, huge, CHAT, IMAGE)] == [[], [], [[7]], [[7]]]
    assert (len(calls), rendering(gateway)["degraded"]["slow_pods"]) == (3, ["a"])


def test_only_a_pods_first_answer_ends_the_pause_by_coming_late(gateway, a, monkeypatch):
    monkeypatch.setattr(remote, "PAUSE_S", 3600)
    is_loaded = asyncio.Event()

    async def page(request):
        await is_loaded.wait()
        return web.json_response({"token_ids": [7]})

    def slow_pods_after_a_late_answer():
        a.call_soon(is_loaded.clear)
        assert ids(gateway, CHAT) == []
        a.call_soon(is_loaded.set)
        return rendering(gateway)["degraded"]["slow_pods"]

    a.pages[RENDER] = page
    slow_pods_after_a_late_answer()
    assert wait_until(lambda: ids(gateway, CHAT)) == [[7]]
    assert (slow_pods_after_a_late_answer(), ids(gateway, CHAT)) == (["a"], [])


def test_a_pod_that_is_slow_with_images_is_spared_them_until_it_recovers(gateway, a, monkeypatch):
    monkeypatch.setattr(remote, "PAUSE_S", 2)
    calls = answer(a, RENDER, *[None] * remote.MEDIA_OVERRUNS, {"token_ids": [7]})
    assert not any(ids(gateway, IMAGE) for _ in range(remote.MEDIA_OVERRUNS + 1))
    assert len(calls) == remote.MEDIA_OVERRUNS
    assert wait_until(lambda: ids(gateway, IMAGE)) == ids(gateway, IMAGE) == [[7]]
    assert rendering(gateway)["degraded"]["slow_pods"] == []


def test_tokenize_gets_other_apis_as_chats_and_its_ids_are_truncated_here(gateway, a):
    calls = answer(a, "/tokenize", {"tokens": [5, 6, 7]})
    assert ids(gateway, {"input": "Hi"}, "responses") == [[5, 6, 7]]
    assert ids(gateway, CHAT | {"system": "Be brief."}, "messages") == [[5, 6, 7]]
    assert [body["messages"] for _, body in calls[-2:]] == [
        HI,
        [{"role": "system", "content": "Be brief."}, *HI],
    ]
    assert ids(gateway, CHAT | {"truncate_prompt_tokens": 2}) == [[6, 7]]


@pytest.mark.parametrize(
    ("api", "body"),
    [
        ("chat", IMAGE),
        ("completions", {"prompt": ["a", "b"]}),
        ("completions", {"prompt": "a", "suffix": "b"}),
        ("completions", {"prompt": "a", "truncate_prompt_tokens": 2}),
        ("responses", {"input": "a", "tools": [{"type": "tool_search"}]}),
        ("messages", CHAT | {"thinking": {"type": "disabled"}}),
    ],
)
def test_tokenize_is_not_believed_where_it_could_differ(gateway, a, api, body):
    answer(a, "/tokenize", {"tokens": [5, 6, 7]})
    assert ids(gateway, body, api) == []


def call(call_id):
    return {"id": call_id, "type": "function", "function": {"name": "f", "arguments": "{}"}}


def test_tokenize_gets_an_agents_chat_without_the_empty_fields_that_it_refuses(gateway, a):
    calls = answer(a, "/tokenize", {"tokens": [5]})
    calling, saying = {"tool_calls": [call("c")]}, {"content": "Done."}
    sent = [calling | {"content": None}, saying | {"tool_calls": []}]
    chat = {"messages": [{"role": "assistant", **each} for each in sent]}
    assert ids(gateway, chat | TOOLS | {"tool_choice": "none"}) == [[5]]
    assert ids(gateway, CHAT | {"tools": []}) == [[5]]
    (_, agent), (_, bare) = calls
    assert agent["messages"] == [{"role": "assistant", **each} for each in (calling, saying)]
    assert (agent["tools"], bare["tools"]) == (TOOLS["tools"], None)


def test_a_chat_that_tokenize_refuses_is_tried_with_short_call_ids_and_no_format(gateway, a):
    def chat(call_id):
        result = {"role": "tool", "content": "r", "tool_call_id": call_id}
        return {"messages": [{"role": "assistant", "tool_calls": [call(call_id)]}, result]}

    calls = answer(a, "/tokenize", 400, {"tokens": [5]}, 400)
    body = chat("call_123456789") | {"response_format": {"type": "json_object"}}
    assert (ids(gateway, body), ids(gateway, CHAT)) == ([[5]], [])
    asked = [{key: sent[key] for key in body if key in sent} for _, sent in calls]
    assert asked == [body, chat("123456789"), CHAT]


AGENT = [
    {"role": "assistant", "content": "Wait."},
    {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
]


@pytest.mark.parametrize(
    ("greeting", "expected"),
    [
        ([1, 2, 3], [{"content": "Wait.", "tool_calls": [call("c")]}]),
        ([200006, 17360, 200008, 4], [{"content": "Wait."}, {"tool_calls": [call("c")]}]),
    ],
)
def test_a_responses_items_stay_apart_only_for_a_harmony_pod(gateway, a, greeting, expected):
    calls = answer(a, "/tokenize", {"tokens": greeting}, {"tokens": [5]})
    assert [ids(gateway, {"input": AGENT}, "responses") for _ in range(2)] == [[[5]], [[5]]]
    chat = [{"role": "assistant", **message} for message in expected]
    sent = [body["messages"] for _, body in calls]
    assert (sent[0], sent.count(HI), sent[-2:]) == (HI, 1, [chat, chat])


@pytest.mark.parametrize(
    ("with_unknown_key", "expected"),
    [({"tokens": [5]}, [[5]]), (400, [[5]]), ({"tokens": [6]}, [])],
)
@pytest.mark.parametrize("kind", ["function_call", "custom_tool_call"])
def test_tokenize_gets_no_responses_call_if_the_template_prints_it_whole(
    gateway, a, kind, with_unknown_key, expected
):
    usual = {"tokens": [5]}
    answer(a, "/tokenize", usual, usual, with_unknown_key, usual)
    assert ids(gateway, {"input": [AGENT[1] | {"type": kind}]}, "responses") == expected
    assert ids(gateway, {"input": [{"type": "reasoning"}, *HI]}, "responses") == [[5]]


@pytest.mark.parametrize(
    ("version", "words"),
    [
        ("0.31.2", []),
        ("0.35.0", [("Edits.", "The freeform text")]),
        *((new, [("Edits.\n\nThe `input`", "The text")]) for new in ("0.36.0", "1.0", "0.1.dev7")),
    ],
)
def test_a_custom_tool_is_worded_as_the_pods_release_words_it(gateway, a, version, words):
    a.pages["/version"], calls = {"version": version}, answer(a, "/tokenize", {"tokens": [5]})
    form = {"type": "grammar", "syntax": "regex", "definition": "a"}
    tool = {"type": "custom", "name": "patch", "description": "Edits.", "format": form}
    assert ids(gateway, {"input": "Hi", "tools": [tool]}, "responses") == [[5]]
    shown = [each["function"] for each in calls[-1][1]["tools"] or ()]
    texts = [
        (f["description"], f["parameters"]["properties"]["input"]["description"]) for f in shown
    ]
    assert [(a.partition(" argument")[0], b.partition(" payload")[0]) for a, b in texts] == words


@pytest.mark.parametrize(("reported", "kept"), [([200006, 17360, 200008, 4], 4), ([1, 2, 3, 4], 2)])
def test_only_a_harmony_chat_is_not_truncated(gateway, a, reported, kept):
    answer(a, "/tokenize", {"tokens": reported})
    assert ids(gateway, CHAT | {"truncate_prompt_tokens": 2}) == [reported[-kept:]]


def test_of_two_names_for_reasoning_tokenize_gets_the_one_that_counts(gateway, a):
    calls = answer(a, "/tokenize", {"tokens": [5]})
    reply = {"role": "assistant", "content": "Yes", "reasoning": "new"}
    ids(gateway, {"messages": [reply | {"reasoning_content": "old"}]})
    assert calls[0][1]["messages"] == [reply]


def test_custom_and_namespaced_tools_reach_tokenize_as_functions(gateway, a):
    calls = answer(a, "/tokenize", {"tokens": [5]})
    space = {"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "patch"}]}
    item = {"type": "custom_tool_call", "namespace": "n", "name": "patch", "input": "é"}
    assert ids(gateway, {"input": [item], "tools": [space]}, "responses") == [[5]]
    _, sent = calls[-1]
    function, (made,) = sent["tools"][0]["function"], sent["messages"][0]["tool_calls"]
    assert (function["name"], function["parameters"]["required"]) == ("n__patch", ["input"])
    assert made["function"] == {"name": "n__patch", "arguments": '{"input": "é"}'}


@pytest.mark.parametrize(
    ("at_none", "count_when_late", "effort", "roles"),
    [
        ({"tokens": [4]}, 12, "none", ["user", "system"]),
        ({"tokens": [5]}, 9, "low", ["system", "user"]),
        (400, 9, "low", ["system", "user"]),
    ],
)
def test_the_pod_is_probed_once_for_how_it_turns_messages_into_a_chat(
    gateway, a, at_none, count_when_late, effort, roles
):
    calls = answer(a, "/tokenize", at_none, {"tokens": [5]})
    counts = [{"input_tokens": 9}, {"input_tokens": count_when_late}]

    async def count_tokens(request):
        return web.json_response(counts.pop(0))

    a.reply = count_tokens
    late = [*HI, {"role": "system", "content": "Be brief."}]
    body = {"messages": late, "thinking": {"type": "disabled"}}
    assert [ids(gateway, body, "messages") for _ in range(2)] == [[[5]], [[5]]]
    sent = calls[-1][1]
    assert (sent["reasoning_effort"], [each["role"] for each in sent["messages"]]) == (
        effort,
        roles,
    )


def test_tokenize_is_not_believed_while_replies_state_other_lengths(gateway, a):
    def source_after_replies(length):
        async def reply(request):
            return web.json_response({"usage": usage(length, 0)})

        a.reply = reply
        for _ in range(agreement.MAX_MISMATCHES + 1):
            gateway.post("/v1/chat/completions", json=CHAT).raise_for_status()
        return ids(gateway, CHAT)

    answer(a, "/tokenize", {"tokens": [5, 6]})
    assert [source_after_replies(length) for length in (2, 3, 2)] == [[[5, 6]], [], [[5, 6]]]


def test_no_pod_is_asked_about_a_response_that_continues_another(local, a):
    calls = answer(a, "/v1/responses/render", {"token_ids": [7]})
    assert ids(local, {"input": "Hi", "previous_response_id": "r"}, "responses") == []
    status = rendering(local)
    assert (calls, status["unrendered"]) == ([], {"previous_response": 1})
    assert status["sources"] == {"none": 1}


def chat_with_length(gateway, pod, length, times, body=CHAT):
    async def reply(request):
        return web.json_response({"usage": usage(length, 0)})

    pod.reply = reply
    for _ in range(times):
        done = sum(rendering(gateway)["lengths"].values()) + 1
        gateway.post("/v1/chat/completions", content=json.dumps(body))
        wait_until(lambda done=done: sum(rendering(gateway)["lengths"].values()) == done)


def test_pods_render_while_local_lengths_keep_disagreeing(local, a, monkeypatch):
    monkeypatch.setattr(Comparer, "start", lambda *_: False)  # so that only lengths can tell
    (ours,) = ids(local, CHAT)
    answer(a, RENDER, {"token_ids": [7]})
    chat_with_length(local, a, 1, agreement.DISTRUST_AT - 1)
    assert ids(local, CHAT) == [ours]
    chat_with_length(local, a, 1, 10)
    assert (ids(local, CHAT), ids(local, CHAT | TOOLS)) == ([[7]], [ours])
    distrusted = rendering(local)["degraded"]["disagreeing"]
    assert distrusted == [{"model": "m", "api": "chat", "tools": False, "options": []}]
    chat_with_length(local, a, len(ours), 3)
    assert (ids(local, CHAT), rendering(local)["degraded"]["disagreeing"]) == ([ours], [])


def test_one_odd_client_among_others_changes_nothing_and_alone_not_for_long():
    shape, lengths = agreement.RequestShape("m", "chat", False), agreement.Agreement()
    for turn in range(100):
        lengths.note_length(shape, agreed=turn % 2 == 0, now=0)
        assert not lengths.distrusts(shape, now=0)
    for _ in range(100):
        lengths.note_length(shape, agreed=False, now=0)
    assert lengths.distrusts(shape, now=1)
    assert not lengths.distrusts(shape, now=agreement.DISTRUST_TTL_S)


def test_tokenize_is_told_what_fields_that_it_may_not_know_imply(gateway, a):
    calls = answer(a, "/tokenize", {"tokens": [5]})
    fields = {"reasoning_effort": "none", "documents": [{"text": "Hi"}]}
    assert ids(gateway, CHAT | fields | {"chat_template_kwargs": {"own": 1}}) == [[5]]
    assert calls[0][1]["chat_template_kwargs"] == {"own": 1, "enable_thinking": False, **fields}


def test_an_image_gets_its_ids_from_a_release_that_sends_the_tensors_too(gateway, a, monkeypatch):
    monkeypatch.setattr(remote, "BUDGET_S", 30)
    answer(a, RENDER, {"token_ids": [7], "kwargs_data": "A" * 2 * remote.MAX_REPLY_BYTES})
    assert (ids(gateway, IMAGE), ids(gateway, CHAT)) == ([[7]], [])


def test_a_score_shows_each_pod_its_own_key_and_no_other(start_gateway, a, b):
    calls = {pod.name: answer(pod, RENDER, {"token_ids": [1]}) for pod in (a, b)}
    gateway = start_gateway(*(pod.config | {"api_key": pod.name} for pod in (a, b)))
    wait_until(lambda: ids(gateway, CHAT) and all(calls.values()))
    for name, made in calls.items():
        assert {request.headers["authorization"] for request, _ in made} == {f"Bearer {name}"}
