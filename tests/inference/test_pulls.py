"""A prompt that one node computed is pulled by the other, through Mooncake."""

import contextlib
import json
from http.client import HTTPConnection

import pytest

from tests.inference.nodes import pulling_from, two_nodes
from tests.inference.pods import BLOCK, answer_in, ask, complete, new_prompt
from tests.inference.test_tier import ROUNDING, gap, own_hit
from tests.servers import wait_until

pytestmark = pytest.mark.timeout(900)

HITS = {"tiny-hybrid": 60 * BLOCK, "smollm2": 10 * BLOCK}  # long enough for a gateway to time
QUEUED = 40  # requests


@pytest.fixture(scope="module", params=HITS)
def model(request):
    return request.param


@pytest.fixture(scope="module")
def nodes(model, tmp_path_factory):
    longest = HITS[model] + BLOCK
    with two_nodes(model, tmp_path_factory.mktemp("n"), 256, longest) as nodes:
        yield nodes


@contextlib.contextmanager
def with_a_queue(gateway, busy, other, length):
    """Requests wait on the `busy` pod, so the gateway would rather use the other."""
    with busy.frozen(only_engine=True), contextlib.ExitStack() as connections:
        gateway.post(f"/kv/v1/pods/{other.name}/cordon").raise_for_status()
        for _ in range(QUEUED):
            connection = HTTPConnection(gateway.url.removeprefix("http://"))
            connections.callback(connection.close)
            body, headers = json.dumps(streamed(length)), {"content-type": "application/json"}
            connection.request("POST", "/v1/completions", body, headers)
        wait_until(lambda: gateway.metric("pod_in_flight", pod=busy.name) == QUEUED)
        gateway.post(f"/kv/v1/pods/{other.name}/uncordon").raise_for_status()
        yield
    wait_until(lambda: not gateway.metric("pod_in_flight", pod=busy.name))


def streamed(length):
    return {"model": "smol", "prompt": new_prompt(length), "max_tokens": 1, "stream": True}


def test_a_prompt_comes_from_another_node_as_the_gateway_predicts(model, nodes, start_gateway):
    (source, puller), hit = nodes, HITS[model]
    pods = (
        {"url": pod.url, "events": pod.events, "replay": pod.replay}
        | {"tier": tier.events, "tier_replay": tier.replay}
        for tier, pod in nodes
    )
    gateway, length = start_gateway(*pods, max_hold_s=0), hit + 10
    for _ in range(4):  # so that the gateway and both engines know how fast they compute
        gateway.post("/v1/completions", json=streamed(length)).raise_for_status()

    def is_pulled_as_predicted():
        """The gateway expects no pull until the link has been measured, which the first starts."""
        prompt = new_prompt(length)
        expected = own_hit(source.pod, prompt)
        wait_until(lambda: gateway.hits(prompt, model="smol").get(source.pod.name) == hit)
        with with_a_queue(gateway, source.pod, puller.pod, length):
            reply = complete(gateway, prompt)
        answer, predicted = answer_in(reply), int(reply.headers["x-kvfold-hit-tokens"])
        assert reply.headers["x-kvfold-pod"] == puller.pod.name
        assert reply.json()["kv_transfer_params"] is None
        assert answer == expected if answer.cached == hit else gap(answer, expected) < ROUNDING
        return predicted == answer.cached == hit

    assert any(is_pulled_as_predicted() for _ in range(10))
    assert source.tier.pulls().counters.served_bytes >= puller.tier.pulls().counters.read_bytes > 0


@pytest.mark.parametrize("model", ["tiny-hybrid"], indirect=True)
def test_a_bad_source_or_a_corrupt_pull_changes_no_answer(nodes):
    source, puller = nodes
    puller.tier.set(tokens_per_s=1, flip=True)
    ask(puller.pod, new_prompt(10 * BLOCK), max_tokens=1)  # so that it knows how fast it computes
    before = puller.tier.pulls().counters
    for named in (7, {"a": []}, "", "x" * 5000, "\u00e9:1", "192.0.2.1:1", source.tier.name):
        prompt = new_prompt(2 * BLOCK + 10)
        expected = ask(source.pod, prompt)
        wait_until(lambda: not source.tier.status().leases)
        answer = ask(puller.pod, prompt, **pulling_from(named))
        assert (answer.cached, gap(answer, expected) < ROUNDING) == (0, True)
    after = puller.tier.pulls().counters
    assert after.refused_sources - before.refused_sources == 1
    assert after.corrupt_reads - before.corrupt_reads == 1
    assert len(puller.tier.clients()) == 2
