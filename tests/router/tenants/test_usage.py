import json
import logging
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvfold.router.engines.stream_usage import UsageRemover
from tests.proxying import COMPLETION, answer, events, never_answer, send_and_stay
from tests.router.tenants.teams import CHAT, A, B, ask, headers_at, sent, teams
from tests.servers import wait_until
from tests.wire import prompt

COUNTS = {
    "prompt_tokens": 65,
    "completion_tokens": 3,
    "prompt_tokens_details": {"cached_tokens": 48},
}
KEY = b"authorization: Bearer key-a\r\n"


def event(**fields):
    return b"data: %b\n\n" % json.dumps(fields).encode()


TOKEN = event(choices=[{"text": 'a "prompt_tokens" \n\n'}], usage=None)
USAGE, DONE = event(choices=[], usage=COUNTS), b"data: [DONE]\n\n"


def used(decision):
    return [decision[key] for key in ("usage", "prompt_tokens", "cached_tokens", "output_tokens")]


@given(st.lists(st.integers(0, 500)), st.sampled_from([b"\n\n", b"\r\n\r\n"]))
def test_only_the_usage_is_removed_however_the_stream_is_cut(cuts, end):
    kept = [TOKEN, b": ping\n\n", event(choices=[{"text": "b"}], usage=COUNTS)]
    stream = b"".join([*kept, USAGE, DONE[:-1]]).replace(b"\n\n", end)
    places, remover = [0, *sorted(cuts), len(stream) + 500], UsageRemover()
    pieces = [stream[start:stop] for start, stop in pairwise(places)]
    passed = [remover.edit(piece, False) for piece in pieces] + [remover.edit(b"", True)]
    assert b"".join(passed) == b"".join([*kept, DONE[:-1]]).replace(b"\n\n", end)


@pytest.mark.parametrize("pause_s", [0, 0.02])
@pytest.mark.parametrize(
    ("options", "is_shown"),
    [
        (None, False),
        ({"include_usage": False, "continuous_usage_stats": True}, False),
        ({"include_usage": True}, True),
    ],
)
def test_a_stream_is_counted_and_shows_what_its_client_asked_for(
    start_gateway, a, options, is_shown, pause_s
):
    a.reply = events(TOKEN, pause_s, TOKEN, pause_s, USAGE, pause_s, DONE)
    gateway = start_gateway(a.config, tenants=teams())
    reply = ask(gateway, A, stream=True, stream_options=options)
    assert reply.content == TOKEN + TOKEN + USAGE * is_shown + DONE
    assert sent(a)["stream_options"] == {"include_usage": True}
    assert "accept-encoding" not in headers_at(a)
    assert used(gateway.decisions(1)[0]) == ["reported", 65, 48, 3]
    assert gateway.checks("a", 1)["under"] == 1


def test_the_log_and_the_metrics_say_who_used_what(start_gateway, a, caplog):
    caplog.set_level(logging.INFO, "kvfold.requests")
    a.pages["/v1/models"]["data"] += [{"id": "tuned", "parent": "m"}]
    gateway = start_gateway(a.config, tenants=teams(), aliases={"chat": "tuned"}, log_requests=True)
    a.reply = events(TOKEN, 0.01, USAGE, DONE)
    ask(gateway, A, model="chat", stream=True)
    a.reply = answer(200, b'{"data": [], "usage": {"prompt_tokens": 7, "total_tokens": 7}}')
    ask(gateway, B, "/v1/embeddings")
    ask(gateway, B, model="no\nsuch")
    gateway.decisions(3)
    first, second, third = (each.fields for each in caplog.records if each.msg == "request")
    names = "tenant", "method", "path", "requested_model", "adapter", "model", "status"
    assert [first[n] for n in names] == ["a", "POST", "/v1/completions", "chat", "tuned", "m", 200]
    assert 0 < first["ttft_s"] <= first["duration_s"]
    assert (used(first), used(second)) == (["reported", 65, 48, 3], ["reported", 7, 0, 0])
    assert (third["status"], third["requested_model"], third["usage"]) == (404, "no\nsuch", None)

    of_a = {"tenant": "a", "model": "tuned", "requested_model": "chat", "usage": "reported"}
    kinds = "prompt", "cached", "output"
    assert [gateway.metric("tenant_tokens_total", type=k, **of_a) for k in kinds] == [65, 48, 3]
    assert gateway.metric("tenant_requests_total", tenant="b", status="404", model="") == 1
    assert gateway.metric("tenant_time_per_output_token_seconds_count") == 1
    assert "no\\nsuch" not in gateway.get("/metrics").text
    listed = gateway.get("/kv/v1/tenants")
    totals = [
        (t["requests"], t["failed_requests"], t["prompt_tokens"]) for t in listed.json()["tenants"]
    ]
    assert totals == [(1, 0, 65), (2, 1, 7)]
    assert "sha256" not in listed.text


def test_a_stream_that_its_client_leaves_is_estimated(start_gateway, stack, a):
    a.reply = events(*[TOKEN] * 5, 60)
    gateway = start_gateway(a.config, tenants=teams())
    client = send_and_stay(stack, gateway, COMPLETION | {"stream": True}, headers=KEY)
    got = b""
    while got.count(TOKEN) < 5:
        got += client.recv(9999)
    client.close()
    assert used(gateway.decisions(1)[0]) == ["estimated", len(COMPLETION["prompt"]), 0, 5]


def test_a_running_count_is_an_estimate(start_gateway, stack, a):
    running = event(choices=[{"text": "a"}], usage={"prompt_tokens": 65, "completion_tokens": 3})
    a.reply = events(running, 60)
    gateway = start_gateway(a.config, tenants=teams())
    with send_and_stay(stack, gateway, COMPLETION | {"stream": True}, headers=KEY) as client:
        got = b""
        while running not in got:
            got += client.recv(9999)
    assert used(gateway.decisions(1)[0]) == ["estimated", 65, 0, 3]


def test_the_hits_of_several_prompts_are_summed(start_gateway, a):
    gateway = start_gateway(a.config, log_requests=True)
    a.publisher.wait_for_subscriber()
    a.cache(gateway, 3)
    usage = COUNTS | {"prompt_tokens": 98}  # with the hit of only one, as vLLM gives it
    a.reply = answer(200, json.dumps({"usage": usage}).encode())
    gateway.complete([prompt(3), prompt(3)])
    assert used(gateway.decisions(1)[0]) == ["reported", 98, 96, 3]


def test_the_first_event_of_a_message_is_not_its_usage(start_gateway, a):
    start = event(
        message={"usage": {"input_tokens": 9, "cache_read_input_tokens": 0, "output_tokens": 0}}
    )
    a.reply = events(start, event(), event(delta="a"), event(delta="b"), 0.05, ConnectionError)
    gateway = start_gateway(a.config, tenants=teams())
    with pytest.raises(Exception, match="closed"):
        ask(gateway, A, "/v1/messages", CHAT, stream=True)
    decision = gateway.decisions(1)[0]
    assert (decision["usage"], decision["output_tokens"]) == ("estimated", 2)


def test_a_prompt_counts_if_its_client_leaves_before_any_reply(start_gateway, stack, a):
    a.reply = never_answer
    gateway = start_gateway(a.config, tenants=teams())
    client = send_and_stay(stack, gateway, COMPLETION, headers=KEY)
    wait_until(lambda: a.running)
    client.close()
    decision = gateway.decisions(1)[0]
    assert (decision["status"], used(decision)) == (
        499,
        ["estimated", len(COMPLETION["prompt"]), 0, 0],
    )


def test_reading_a_stored_response_uses_no_tokens(start_gateway, a):
    page = {"id": "resp_1", "usage": {"input_tokens": 9, "output_tokens": 2}}
    a.reply, a.pages["/v1/responses/resp_1"] = answer(200, json.dumps(page).encode()), page
    gateway = start_gateway(a.config, tenants=teams())
    ask(gateway, A, "/v1/responses", {"input": "Hi"})
    assert gateway.get("/v1/responses/resp_1", headers=A).status_code == 200
    assert [each["output_tokens"] for each in gateway.decisions(2)] == [2, None]


@given(st.lists(st.integers(0, 700)))
def test_the_last_choice_gets_back_the_fingerprint_that_went_with_the_usage(cuts):
    def compact(**fields):
        return b"data: %b\n\n" % json.dumps(fields, separators=(",", ":")).encode()

    first, last = ({"choices": [{"index": n, "finish_reason": "stop"}]} for n in range(2))
    start, stamp = compact(**first) + TOKEN, {"system_fingerprint": "vllm-1"}
    for end, expected in (
        (compact(choices=[], usage=COUNTS, **stamp) + DONE, compact(**last, **stamp) + DONE),
        (USAGE + DONE, compact(**last) + DONE),
        (b"", compact(**last)),
    ):
        stream, remover = start + compact(**last) + end, UsageRemover()
        places = [0, *sorted(cuts), len(stream) + 700]
        passed = [remover.edit(stream[at:stop], False) for at, stop in pairwise(places)]
        assert b"".join(passed) + remover.edit(b"", True) == start + expected


def test_a_usage_in_a_background_responses_tools_is_not_its_own(start_gateway, a):
    tools = [{"parameters": {"usage": {"input_tokens": 1, "output_tokens": 1}}}]
    a.reply = answer(200, json.dumps({"id": "resp_1", "tools": tools, "usage": None}).encode())
    gateway = start_gateway(a.config, tenants=teams())
    ask(gateway, A, "/v1/responses", {"input": "Hi"}, background=True, max_output_tokens=900)
    decision = gateway.decisions(1)[0]
    assert (decision["usage"], decision["output_tokens"]) == ("estimated", 900)


@pytest.mark.parametrize(
    ("last", "counted"), [("in_progress", ("estimated", 6)), ("completed", ("reported", 1))]
)
def test_only_a_responses_last_event_has_its_usage(start_gateway, stack, a, last, counted):
    said = event(response={"usage": {"input_tokens": 1, "output_tokens": 1}})
    delta = b"event: response.output_text.delta\n" + event(delta="a")
    a.reply = events(*[delta] * 9, b"event: response.%b\n%b" % (last.encode(), said), 60)
    gateway = start_gateway(a.config, tenants=teams())
    body = {"input": "Hi", "stream": True}
    client, got = send_and_stay(stack, gateway, body, "/v1/responses", KEY), b""
    while said not in got:
        got += client.recv(9999)
    client.close()
    decision = gateway.decisions(1)[0]
    assert (decision["usage"], decision["output_tokens"]) == counted


def test_a_reply_with_no_usage_is_guessed_from_its_size(start_gateway, a):
    a.reply = answer(200, b'{"text": "%b"}' % (b"word" * 97))
    gateway = start_gateway(a.config, tenants=teams())
    ask(gateway, A, max_tokens=500), ask(gateway, A, max_tokens=30), ask(gateway, A, "/v2/embed")
    assert [each["output_tokens"] for each in gateway.decisions(3)] == [100, 30, 0]
