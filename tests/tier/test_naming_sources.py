"""A real gateway names one real tier to the pod of another, by what the pods' /metrics say."""

import json

import pytest

from tests.proxying import text_page
from tests.servers import wait_until
from tests.tier.rig import FULL, namespace, text
from tests.tier.test_routing import using
from tests.wire import stored

PROMPT = text(1, chunks=10)


def metrics(port, running):
    return text_page(
        f'vllm:kvfold_tier_port{{host="127.0.0.1",socket="pull"}} {port}.0\n'
        'vllm:kvfold_tier_tokens_per_second{medium="CPU",tier_namespace="ab"} 0.0\n'
        f'vllm:num_requests_running{{engine="0"}} {running}.0\n'
        'vllm:num_requests_waiting{engine="0"} 0.0\n'
    )


@pytest.fixture
def gateway(monkeypatch, start_tier, start_engine, start_gateway, a, b):
    """`a` and its tier have the prompt, and `a` is far too busy."""
    monkeypatch.setattr("kvfold.router.fleet.prober.PROBE_INTERVAL_S", 0.05)
    far, near = start_tier(), start_tier()
    a.pages["/metrics"], b.pages["/metrics"] = metrics(5701, 1000), metrics(5702, 0)
    gateway = start_gateway(using(far, a), using(near, b))
    assert start_engine(far, namespace([FULL], ranks=1)).store(PROMPT)
    wait_until(lambda: gateway.hits(PROMPT.tokens).get("a") == 320)
    a.tell(gateway, stored(range(20), PROMPT.tokens[:320]))
    wait_until(lambda: gateway.complete(PROMPT.tokens)[0] == "b" and params_of(b))
    return gateway


def params_of(pod):
    return json.loads(pod.requests[-1][1]).get("kv_transfer_params")


def test_the_gateway_names_the_source_and_a_client_cannot(gateway, b):
    own = {"kv_transfer_params": {"kvfold_pull_from": "127.0.0.1:9"}}
    assert gateway.complete(PROMPT.tokens, **own) == ("b", 0)  # as the link is not measured yet
    assert params_of(b) == {"kvfold_pull_from": "127.0.0.1:5701"}
    assert b.requests[-1][1].count(b"kv_transfer_params") == 1
    assert gateway.complete(text(2, chunks=10).tokens, **own) == ("b", 0)
    assert params_of(b) is None
    assert gateway.hits(PROMPT.tokens) == {"a": 320}


def test_no_source_is_named_for_several_prompts_or_once_pulls_are_off(gateway, a, b):
    assert gateway.complete([PROMPT.tokens, PROMPT.tokens])[0] == "b"
    assert params_of(b) is None
    a.pages["/metrics"] = metrics(0, 1000)
    wait_until(lambda: gateway.complete(PROMPT.tokens)[0] == "b" and not params_of(b))
