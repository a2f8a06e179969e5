"""The routes of Dynamo's indexer. The expected shapes are those that its 1.6.1 gave."""

import pytest

from tests.servers import wait_until
from tests.wire import batch, offloaded, prompt, stored, tokens


@pytest.fixture
def call(start_gateway):
    gateway = start_gateway()

    def call(route, **fields):
        reply = gateway.post(f"/kv/compat/{route}", json={"model_name": "m", **fields})
        return reply.status_code, reply.json()

    call.gateway = gateway
    return call


@pytest.fixture
def register(call, start_publisher):
    def register(*events, **fields):
        publisher = start_publisher()
        publisher.publish(batch(*events))
        ends = {"endpoint": publisher.events, "replay_endpoint": publisher.replay}
        assert call("register", block_size=16, **ends, **fields) == (201, {"status": "ok"})
        wait_until(lambda: all(pod["last_seq"] == 0 for pod in call.gateway.pods()))

    return register


def test_a_query_has_gpu_scores_by_rank_and_cumulative_tiers(call, register):
    register(stored([1, 2], tokens(2)), stored([3], tokens(3)[32:], 2, medium="CPU"), instance_id=1)
    register(stored([1], tokens(1)), offloaded([9]), instance_id=1, dp_rank=5)
    register(stored([1], tokens(1, 0)), instance_id=2**64 - 1)
    by_rank = {"0": 32, "5": 16}
    matched = {"longest_matched": 48, "gpu": 32, "cpu": 48, "disk": 48, "dp": by_rank}
    answer = {"scores": {"1": by_rank}, "frequencies": [], "instances": {"1": matched}}
    assert call("query", token_ids=prompt(3)) == (200, answer)
    for miss in ({"lora_name": "x"}, {"cache_salt": "x"}, {"token_ids": []}):
        assert call("query", **{"token_ids": prompt(3)} | miss)[1]["instances"] == {}
    workers = call.gateway.get("/kv/compat/workers").json()
    assert [(w["instance_id"], list(w["endpoints"]), w["status"]) for w in workers] == [
        (1, ["0", "5"], "active"),
        (2**64 - 1, ["0"], "active"),
    ]


def test_unregistering_takes_one_rank_or_all(call, register):
    for rank in (1, 2, 3):
        register(stored([1], tokens(1)), instance_id=7, dp_rank=rank)
    assert call("register", instance_id=7, dp_rank=1, endpoint="127.0.0.1:1")[0] == 409
    assert call("unregister", instance_id=7, dp_rank=2) == (200, {"status": "ok"})
    wait_until(lambda: call("query", token_ids=prompt(1))[1]["scores"] == {"7": {"1": 16, "3": 16}})
    assert call("unregister", instance_id=7, dp_rank=2)[0] == 404
    assert call("unregister", instance_id=7)[0] == 200
    assert call("unregister", instance_id=7) == (404, {"error": "instance 7 not found"})
    assert call.gateway.pods() == []


def test_routing_groups_are_kept_apart(call, register):
    register(stored([1], tokens(1)), instance_id=1)
    register(stored([1, 2], tokens(2)), instance_id=1, routing_group="g")
    assert call("query", token_ids=prompt(2))[1]["scores"] == {"1": {"0": 16}}
    assert call("query", token_ids=prompt(2), routing_group="g")[1]["scores"] == {"1": {"0": 32}}
    assert call("query", token_ids=prompt(2), routing_group="h")[0] == 404


@pytest.mark.parametrize(
    ("route", "fields", "said"),
    [
        ("query", {}, "token_ids"),
        ("query", {"token_ids": [-1]}, "token_ids.0"),
        ("register", {"instance_id": 1}, "endpoint"),
        ("register", {"instance_id": 1, "endpoint": "tcp://*:5557"}, "names no host"),
        ("unregister", {"instance_id": None}, "instance_id"),
    ],
)
def test_a_bad_body_is_refused_by_name(call, route, fields, said):
    status, reply = call(route, **fields)
    assert (status, said in reply["error"], call.gateway.pods()) == (400, True, [])


def test_it_is_guarded_like_the_rest(start_gateway, a):
    gateway, body = start_gateway(a.config, admin_key="k"), {"model_name": "m", "token_ids": [1]}
    for route in ("query", "register", "unregister"):
        assert gateway.post(f"/kv/compat/{route}", json=body).status_code == 401
    assert gateway.get("/kv/compat/workers").status_code == 401
    assert gateway.post(
        "/kv/compat/query", json=body, headers={"Authorization": "Bearer k"}
    ).is_success
