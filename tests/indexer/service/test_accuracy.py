"""Predictions, held against the `cached_tokens` of replies."""

import asyncio
import json

import pytest
from aiohttp import web

from tests.scripted import usage
from tests.servers import wait_until
from tests.wire import CLEARED, prompt, removed, stored, tokens

TEXT = {"choices": [{"text": "Hi"}], "usage": None}


@pytest.fixture
def gateway(start_gateway, a):
    """Of one pod, which has four blocks."""
    gateway = start_gateway(a.config)
    a.publisher.wait_for_subscriber()
    a.cache(gateway, 4)
    return gateway


def whole(**reply):
    return json.dumps({"choices": [{"text": "Hi"}], **reply}).encode()


def streamed(*chunks):
    return "".join(f"data: {data}\n\n" for data in [*map(json.dumps, chunks), "[DONE]"]).encode()


def answer(pod, body):
    async def reply(request):
        return web.Response(body=body)

    pod.reply = reply


def answer_in_two(pod, head, tail):
    """The tail waits until the function returned is called."""
    go_on = asyncio.Event()

    async def reply(request):
        stream = web.StreamResponse()
        await stream.prepare(request)
        await stream.write(head)
        await go_on.wait()
        await stream.write(tail)
        return stream

    pod.reply = reply
    return lambda: pod.call_soon(go_on.set)


def open_stream(gateway):
    return gateway.stream("POST", "/v1/completions", json={"prompt": prompt(4), "stream": True})


def verdicts(gateway, requests):
    checks = gateway.checks("a", requests)
    return {verdict: checks[verdict] for verdict in ("agreed", "over", "under") if checks[verdict]}


def lasting_hits(gateway, pod):
    """Contradictions are acted on in order, so once a later one has been, all have."""
    pod.tell(gateway, stored([99], tokens(1, start=0)))
    pod.report(0)
    assert gateway.complete(prompt(1, start=0)) == ("a", 16)
    wait_until(lambda: not gateway.hits(prompt(1, start=0)))
    return gateway.hits(prompt(4))


@pytest.mark.parametrize(
    "spell",
    [lambda used: whole(usage=used), lambda used: streamed(TEXT, {"choices": [], "usage": used})],
    ids=["whole", "streamed"],
)
def test_each_reply_is_compared_and_only_what_it_denies_is_dropped(gateway, a, spell):
    for cached in (64, 64, 80, 32):
        answer(a, spell(usage(97, cached)))
        assert gateway.complete(prompt(6)) == ("a", 64)
    assert verdicts(gateway, 4) == {"agreed": 2, "under": 1, "over": 1}
    assert lasting_hits(gateway, a) == {"a": 32}


def test_usage_is_read_from_a_stream_cut_at_any_byte(gateway, a):
    body = streamed(TEXT, {"choices": [], "usage": usage(65, 64)})
    for cut in range(1, len(body)):
        send_the_rest, received = answer_in_two(a, body[:cut], body[cut:]), b""
        with open_stream(gateway) as reply:
            for chunk in reply.iter_raw():
                received += chunk
                if len(received) == cut:
                    send_the_rest()
        assert received == body
    assert verdicts(gateway, len(body) - 1) == {"agreed": len(body) - 1}


def test_streams_without_usage_lower_the_share_that_was_checked(gateway, a):
    a.report(64)
    gateway.complete(prompt(4))
    assert gateway.checks("a", 1)["checked_share"] == 1
    answer(a, streamed(TEXT, TEXT))
    for _ in range(3):
        gateway.complete(prompt(4), stream=True)
    assert (gateway.checks("a", 4)["checked_share"], verdicts(gateway, 4)) == (0.25, {"agreed": 1})


def test_a_missing_figure_is_a_zero_only_from_a_pod_that_has_reported_others(gateway, a):
    for cached, expected in [(None, {}), (64, {"agreed": 1}), (None, {"agreed": 1, "over": 1})]:
        a.report(cached)
        assert gateway.complete(prompt(4)) == ("a", 64)
        assert verdicts(gateway, len(a.requests)) == expected
    wait_until(lambda: gateway.hits(prompt(4)) == {})


def test_a_stream_that_ends_early_has_not_left_out_a_zero(gateway, a):
    a.report(64)
    gateway.complete(prompt(4))
    running = {"prompt_tokens": 65, "completion_tokens": 1}  # as with `continuous_usage_stats`
    answer_in_two(a, f"data: {json.dumps(TEXT | {'usage': running})}\n\n".encode(), b"")
    with open_stream(gateway) as reply:
        next(reply.iter_raw())
    assert (verdicts(gateway, 2), lasting_hits(gateway, a)) == ({"agreed": 1}, {"a": 64})


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt_logprobs": 0},
        {"echo": True, "logprobs": 1},
        {"use_beam_search": True},
        {"extra_key": "k"},
        {"lora_path": "sql"},
    ],
    ids=str,
)
def test_a_request_that_skips_the_cache_is_not_checked(gateway, a, fields):
    a.report(0)
    gateway.complete(prompt(4), **fields)
    assert (verdicts(gateway, 1), lasting_hits(gateway, a)) == ({}, {"a": 64})


def test_text_that_spells_a_usage_object_is_not_taken_for_one(gateway, a):
    forged = {"choices": [{"text": json.dumps({"usage": usage(65, 0)})}]}
    real = {"usage": usage(65, 64)}
    for body in (streamed(forged), whole(**forged, **real), json.dumps(real | forged).encode()):
        answer(a, body)
        gateway.complete(prompt(4))
    assert (verdicts(gateway, 3), lasting_hits(gateway, a)) == ({"agreed": 2}, {"a": 64})


@pytest.mark.parametrize("announced", [[CLEARED], []], ids=["after a clear", "with no clear"])
def test_a_contradiction_spares_the_blocks_stored_since_its_request(gateway, a, announced):
    send_the_rest = answer_in_two(a, b" ", whole(usage=usage(65, 0)))
    with open_stream(gateway) as reply:
        a.tell(gateway, *announced, stored([1, 2, 3, 4], tokens(4)))
        send_the_rest()
        reply.read()
    assert (verdicts(gateway, 1), lasting_hits(gateway, a)) == ({"over": 1}, {"a": 64})
    assert a.tell(gateway, removed([1, 2, 3, 4]))["blocks"] == {}


def test_one_apis_figures_do_not_make_anothers_silence_a_zero(gateway, a):
    a.pages["/v1/responses/render"] = {"token_ids": prompt(4)}
    answer(a, whole(usage={"input_tokens": 65, "input_tokens_details": {"cached_tokens": 64}}))
    gateway.post("/v1/responses", json={"input": "Hi"})
    a.report(None)
    gateway.complete(prompt(4))
    assert (verdicts(gateway, 2), lasting_hits(gateway, a)) == ({"agreed": 1}, {"a": 64})


@pytest.mark.parametrize(
    ("fields", "hit"),
    [({"prompt_logprobs": 0}, 0), ({"echo": True, "logprobs": 0}, 0), ({"echo": True}, 64)],
    ids=str,
)
def test_no_hit_is_predicted_where_the_engine_must_compute_every_token(gateway, fields, hit):
    assert gateway.complete(prompt(4), **fields) == ("a", hit)
