import asyncio
from datetime import datetime

import pytest

from kvfold.router.net.errors import ApiError
from kvfold.router.routing.router import Router
from kvfold.router.tenants.quotas import Limits, Quotas
from tests.proxying import COMPLETION, answer, events, pause_streams, refusal, send_and_stay
from tests.router.tenants.teams import CHAT, A, B, ask, teams
from tests.servers import wait_until


def in_flight(gateway):
    return {
        each["name"]: each["in_flight"] for each in gateway.get("/kv/v1/tenants").json()["tenants"]
    }


def test_a_tenant_at_its_limit_of_requests_delays_no_other(start_gateway, stack, a):
    gateway = start_gateway(a.config, tenants=teams({"max_in_flight": 2}), max_hold_s=0)
    pause_streams(a)
    key = b"authorization: Bearer key-a\r\n"
    clients = [
        send_and_stay(stack, gateway, COMPLETION | {"stream": True}, headers=key) for _ in "12"
    ]
    wait_until(lambda: a.running == 2)
    a.reply = a.say_ok
    refused = ask(gateway, A)
    assert (refusal(refused), refused.json()["error"]["type"]) == (429, "rate_limit_error")
    names = "retry-after", "x-ratelimit-limit-requests", "x-ratelimit-remaining-requests"
    assert [refused.headers[name] for name in names] == ["1", "2", "0"]
    refused = ask(gateway, A, "/v1/messages", CHAT)
    assert (refused.json()["type"], refused.json()["error"]["type"]) == (
        "error",
        "rate_limit_error",
    )
    assert datetime.fromisoformat(refused.headers["anthropic-ratelimit-requests-reset"]).tzinfo
    assert ask(gateway, B).status_code == 200
    assert len(a.requests) == 3
    clients[0].close()
    wait_until(lambda: in_flight(gateway) == {"a": 1, "b": 0})
    assert ask(gateway, A).headers["x-ratelimit-remaining-requests"] == "0"


def test_output_counts_against_the_tokens_and_a_refused_prompt_does_not(start_gateway, a):
    gateway = start_gateway(a.config, tenants=teams({"tokens_per_minute": 100}))
    a.reply = answer(400)
    assert {ask(gateway, A).status_code for _ in range(3)} == {400}
    a.reply = answer(200, b'{"usage": {"prompt_tokens": 65, "completion_tokens": 935}}')
    assert ask(gateway, A).headers["x-ratelimit-limit-tokens"] == "100"
    refused = ask(gateway, A)
    assert (refusal(refused), refused.headers["x-ratelimit-remaining-tokens"]) == (429, "0")
    assert 500 < int(refused.headers["retry-after"]) <= 580


def test_a_prompt_that_can_never_fit_says_so(start_gateway, a):
    refused = ask(start_gateway(a.config, tenants=teams({"tokens_per_minute": 10})), A)
    assert (refusal(refused), refused.headers["x-should-retry"]) == (429, "false")
    assert "this prompt alone has" in refused.text


def test_a_background_response_is_charged_its_longest_reply(start_gateway, a):
    gateway = start_gateway(a.config, tenants=teams({"tokens_per_minute": 100}))
    body = {"model": "m", "input": "Hi", "background": True}
    for limit in ({}, {"max_output_tokens": 0}, {"max_tokens": 1}):
        assert refusal(ask(gateway, A, "/v1/responses", body | limit)) == 400
    assert ask(gateway, A, "/v1/responses", body, background="false").status_code == 200
    body |= {"max_output_tokens": 1000, "max_tokens": 1}  # the pod ignores the second
    assert ask(gateway, A, "/v1/responses", body).status_code == 200
    assert refusal(ask(gateway, A)) == 429


def test_a_request_from_before_a_limit_does_not_clear_what_is_owed():
    quotas, limits = Quotas(lambda: 0.0), Limits(None, 600)
    earlier = asyncio.run(quotas.reserve("a", Limits(None, None), 1, ""))
    asyncio.run(quotas.reserve("a", limits, 500, ""))
    earlier.settle(1)
    assert quotas.accounts["a"].standing(0.0).owed_tokens == 500


@pytest.mark.parametrize("spelling", [1, "true", "ON"])
def test_a_stream_is_one_however_the_client_spells_it(start_gateway, a, spelling):
    gateway = start_gateway(a.config, tenants=teams())
    a.reply = events(b'data: {"choices": [{"text": "a"}]}\n\n')
    ask(gateway, A, stream=spelling)
    assert gateway.decisions(1)[0]["ttft_s"] is not None


def test_a_request_fits_exactly_when_retry_after_says():
    now = 0.0
    quotas, limits = Quotas(lambda: now), Limits(None, 600)

    def reserve(tokens):
        return asyncio.run(quotas.reserve("a", limits, tokens, ""))

    reserve(500).settle(700)
    with pytest.raises(ApiError) as refused:
        reserve(200)
    assert refused.value.headers["Retry-After"] == "30"
    now = 29.0
    with pytest.raises(ApiError):
        reserve(200)
    now = 30.0
    reserve(200).settle(200)
    now = 10_000.0  # a long pause saves up no more than a minute's tokens
    reserve(600)
    with pytest.raises(ApiError):
        reserve(1)


def test_the_queue_knows_how_many_replies_a_request_asks_for(start_gateway, a, monkeypatch):
    choices, submit = [], Router.submit

    def noting(router, request):
        choices.append(request.choices)
        return submit(router, request)

    monkeypatch.setattr(Router, "submit", noting)
    gateway = start_gateway(a.config, tenants=teams())
    for n in (None, 4, "4", -1, [4], 10**400):
        assert ask(gateway, A, n=n).status_code == 200
    ask(gateway, A, "/inference/v1/generate", {"token_ids": [1], "sampling_params": {"n": 3}})
    assert choices == [1, 4, 4, 1, 1, 1, 3]
