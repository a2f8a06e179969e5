"""Tenants on two replicas with a real Valkey, and behind a real Envoy."""

import asyncio
import contextlib
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import valkey.asyncio
import yaml

from kvfold.config import Settings
from kvfold.router.tenants.quotas import Limits, Quotas
from kvfold.router.tenants.shared_quotas import SharedQuotas
from tests.cluster import parts
from tests.proxying import (
    COMPLETION,
    answer,
    events,
    need_key,
    pause_streams,
    refusal,
    send_and_stay,
)
from tests.router.tenants.teams import CHAT, A, B, ask, headers_at, sent, teams
from tests.router.tenants.test_usage import DONE, KEY, TOKEN, USAGE, used
from tests.servers import Client, gateway_process, wait_until

pytestmark = pytest.mark.timeout(300)


@pytest.fixture
def store(tmp_path):
    with parts.valkey_server(tmp_path) as server:
        yield server


@pytest.fixture
def start_replicas(stack, store, tmp_path, a):
    def start(**limits):
        settings = {"pods": [a.url], "valkey": store.url, "tenants": teams(limits), "max_hold_s": 0}
        (file := tmp_path / "kvfold.yaml").write_text(yaml.safe_dump(settings))
        for name in "12":
            process = gateway_process(tmp_path / name, "--config", str(file))
            gateway, gateway.process = stack.enter_context(process)
            yield gateway

    return lambda **limits: list(start(**limits))


@pytest.fixture
def start_envoy(stack, tmp_path):
    def start(gateway, mode="FULL_DUPLEX_STREAMED"):
        port = gateway.get("/kv/v1/status").json()["picker_port"]
        server = stack.enter_context(parts.envoy(tmp_path, port, response_body_mode=mode))
        return stack.enter_context(contextlib.closing(Client(f"http://127.0.0.1:{server.port}")))

    return start


def open_streams(stack, gateway, pod, count):
    pause_streams(pod)
    for _ in range(count):
        send_and_stay(stack, gateway, COMPLETION | {"stream": True}, headers=KEY)
    wait_until(lambda: pod.running == count)
    pod.reply = pod.say_ok


def test_a_burst_on_two_replicas_gets_exactly_the_limit(start_replicas, a):
    gateways, go_on = start_replicas(max_in_flight=5), pause_streams(a)
    with ThreadPoolExecutor(20) as pool:
        replies = [pool.submit(ask, each, A, stream=True) for each in gateways * 10]
        wait_until(lambda: a.running + sum(reply.done() for reply in replies) == 20)
        go_on()
    assert Counter(reply.result().status_code for reply in replies) == {200: 5, 429: 15}
    assert len({sent_body.rpartition(b"cache_salt")[2] for _, sent_body in a.requests}) == 1


def test_a_request_that_has_ended_leaves_room_for_the_next(start_replicas):
    gateway, _ = start_replicas(max_in_flight=1)
    assert {ask(gateway, A).status_code for _ in range(200)} == {200}


def test_tokens_that_one_replica_served_count_on_the_other(start_replicas, a):
    first, second = start_replicas(tokens_per_minute=600)
    a.reply = answer(200, b'{"usage": {"prompt_tokens": 65, "completion_tokens": 5935}}')
    assert ask(first, A).status_code == 200
    assert refusal(ask(first, A)) == 429
    a.reply = answer(400)  # so that the other replica is charged nothing of its own
    wait_until(lambda: ask(second, A).status_code == 429)
    assert 400 < int(ask(second, A).headers["retry-after"]) < 560
    assert ask(second, B).status_code == 400


def test_a_request_that_leaves_while_valkey_is_asked_owes_nothing(store):
    async def owed_afterwards():
        client, quotas, limits = valkey.asyncio.from_url(store.url), Quotas(), Limits(1, 60)
        pipeline = client.pipeline

        def pipeline_once_it_has_left(**options):
            leaving.cancel()  # its ask is already among those to be sent
            return pipeline(**options)

        client.pipeline = pipeline_once_it_has_left
        quotas.shared = shared = SharedQuotas(lambda: client)
        leaving = asyncio.create_task(quotas.reserve("a", limits, 50, ""))
        running = asyncio.create_task(shared.run())
        await asyncio.wait([leaving])
        try:
            return (await quotas.reserve("a", limits, 1, "")).standing
        finally:
            running.cancel()

    assert asyncio.run(owed_afterwards()) == (1, 1)


def test_a_dead_replicas_requests_stop_counting(start_replicas, stack, a):
    first, second = start_replicas(max_in_flight=2)
    open_streams(stack, first, a, 2)
    assert refusal(ask(second, A)) == 429
    first.process.kill()
    wait_until(lambda: ask(second, A).is_success, 30)


@pytest.mark.parametrize("fault", ["dies", "freezes"])
def test_without_valkey_each_replica_keeps_the_limit_and_then_both_share_it_again(
    start_replicas, store, stack, a, fault
):
    first, second = start_replicas(max_in_flight=2)
    store.kill() if fault == "dies" else store.process.send_signal(signal.SIGSTOP)
    open_streams(stack, first, a, 2)
    assert (ask(first, A).status_code, ask(second, A).status_code) == (429, 200)
    store.start() if fault == "dies" else store.process.send_signal(signal.SIGCONT)
    wait_until(lambda: ask(second, A).status_code == 429, 30)


def test_the_picker_does_what_the_relay_does(start_gateway, start_envoy, a):
    a.reply = events(TOKEN, 0.02, USAGE[:20], 0.02, USAGE[20:], DONE)
    need_key(a, "pods")
    options = {"tenants": teams(b={"tokens_per_minute": 100}), "aliases": {"chat": "m"}}
    gateway = start_gateway(a.config, picker_port=0, drain_s=1, pod_api_key="pods", **options)
    envoy = start_envoy(gateway)
    twice = [("authorization", "Bearer other"), *A.items(), ("x-api-key", "key-a")]
    reply = ask(envoy, [*twice, ("x-vllm-priority", "-9")], model="chat", stream=True)
    assert reply.content == TOKEN + DONE
    assert headers_at(a).getall("authorization") == ["Bearer pods"]
    assert ("x-api-key" in headers_at(a), headers_at(a)["x-vllm-priority"]) == (False, "0")
    assert used(gateway.decisions(1)[0]) == ["reported", 65, 48, 3]
    through_envoy = sent(a)
    ask(gateway, A, model="chat", stream=True)
    assert sent(a) == through_envoy

    assert refusal(ask(envoy, {})) == envoy.get("/v1/models").status_code == 401
    assert envoy.get("/v1/models/chat", headers=B).status_code == 200
    assert ask(envoy, B, stream=True).headers["x-ratelimit-limit-tokens"] == "100"
    gateway.decisions(4)
    refused = ask(envoy, B, "/v1/messages", CHAT, padding="x" * 400)
    assert (refused.status_code, refused.json()["type"]) == (429, "error")
    assert int(refused.headers["retry-after"]) > 0


def test_a_picker_that_sees_no_reply_refuses_a_token_limit(start_gateway, start_envoy, a):
    tenants = teams(b={"tokens_per_minute": 1000})
    envoy = start_envoy(start_gateway(a.config, picker_port=0, drain_s=1, tenants=tenants), "NONE")
    assert ask(envoy, A, stream=True).status_code == 200
    assert ("stream_options" in sent(a), "authorization" in headers_at(a)) == (False, False)
    refused = ask(envoy, B)
    assert (refusal(refused), "FULL_DUPLEX_STREAMED" in refused.text) == (500, True)


def test_an_open_picker_gives_out_no_key_of_a_pod_that_was_posted(
    start_gateway, start_envoy, a, monkeypatch
):
    monkeypatch.setattr(Settings, "picker_is_open", lambda _: True)  # though it is on loopback
    gateway = start_gateway(picker_port=0, drain_s=1, tenants=teams())
    gateway.post("/kv/v1/pods", json=a.config | {"api_key": "of-a"})
    wait_until(lambda: gateway.pod("a")["healthy"])
    assert (refusal(ask(start_envoy(gateway), A)), a.requests) == (500, [])
