import pytest

from kvfold.replay.pod.vocabulary import write_tokenizer
from tests.scripted import source_of
from tests.servers import wait_until
from tests.wire import batch, offloaded, prompt, removed, stored, tokens


def test_a_score_has_the_best_pod_first_and_then_every_other_hit(gateway, a, b):
    a.cache(gateway, 1)
    events = stored(range(8), tokens(8)), offloaded(range(8)), removed([6, 7])
    gateway.wait_for_seq("b", b.publisher.publish(batch(*events)))
    split = {"GPU": 96, "CPU": 32}
    assert gateway.score(prompt(8)) == {
        "best": "b",
        "prompt_tokens": 129,
        "pods": [
            {"pod": "b", "dp_rank": 0, "hit_tokens": 128, "by_medium": split, "score": 121.6},
            {"pod": "a", "dp_rank": 0, "hit_tokens": 16, "by_medium": {"GPU": 16}, "score": 16},
        ],
    }


def test_a_miss_goes_by_name_and_books_no_load(gateway, b):
    b.cache(gateway, 1)
    miss = {"pod": "a", "dp_rank": 0, "hit_tokens": 0, "by_medium": {}, "score": 0}
    for ids, keys in [([], {}), (prompt(1, start=0), {}), (prompt(1), {"lora_name": "new"})]:
        assert gateway.score(ids, **keys) == {
            "best": "a",
            "prompt_tokens": len(ids),
            "pods": [miss],
        }


def test_a_prefill_pod_is_best_only_among_its_kind(start_gateway, a, b):
    gateway = start_gateway(a.config | {"role": "prefill"}, b.config | {"role": "decode"})
    a.cache(gateway, 2)
    assert [pod["pod"] for pod in gateway.score(prompt(2))["pods"]] == ["b", "a"]
    gateway.delete("/kv/v1/pods/b")
    assert gateway.score(prompt(2))["best"] == "a"


def test_the_weights_are_a_setting(start_gateway, a):
    gateway = start_gateway(a.config, medium_weights={"cpu": 0.25})
    a.cache(gateway, 2, medium="cpu")
    assert gateway.score(prompt(2))["pods"][0]["score"] == 8


def test_a_request_body_can_be_scored_and_explained(gateway, b):
    b.cache(gateway, 2)
    reply = gateway.post("/kv/v1/score?explain=true", json={"prompt": prompt(3)}).json()
    assert (reply["best"], reply["prompts"]) == ("b", [prompt(3)])
    others = dict.fromkeys(["backlog", "recompute", "sharing", "memory"], 0)
    assert reply["pods"][0]["cost"] == {"prefill": 17, **others}
    assert reply["pods"][0]["ended_by_group"] == 0


def test_text_that_cannot_be_tokenized_is_scored_by_load_and_says_why(gateway):
    reply = gateway.post("/kv/v1/score", json={"model": "m", "prompt": "text"}).json()
    assert reply["best"] == "a"
    assert "tokenizer" in reply["unscored"]


@pytest.mark.parametrize(
    ("query", "body", "status", "message"),
    [
        ("", {"tokens": [1, -1]}, 400, "tokens.1"),
        ("", {"tokens": [2**32]}, 400, "tokens.0"),
        ("", {"tokens": ["1"]}, 400, "tokens.0"),
        ("", {"tokens": [True]}, 400, "tokens.0"),
        ("", {"tokens": [1], "mm": [{"hash": "x"}]}, 400, "mm.0.offset"),
        ("", {"prompt": {}}, 400, "prompt"),
        ("", {}, 400, "`tokens`, `prompt`, `messages` or `input`"),
        ("?api=poetry", {"prompt": [1]}, 400, "api"),
        ("", {"model": "nope", "tokens": [1]}, 404, "'nope'"),
    ],
)
def test_a_bad_score_request_names_its_fault(start_gateway, a, query, body, status, message):
    reply = start_gateway(a.config).post(f"/kv/v1/score{query}", json=body)
    assert reply.status_code == status
    assert message in reply.json()["error"]["message"]


def test_a_url_is_all_that_a_pod_needs(start_gateway, a):
    a.publisher.publish(batch(stored([1, 2], tokens(2))))
    gateway, name = start_gateway(a.url), a.url.removeprefix("http://")
    wait_until(lambda: gateway.pod(name)["history"] == "complete")
    assert gateway.pod(name) == {
        "name": name,
        "dp_rank": 0,
        "url": a.url,
        "model": "m",
        "healthy": True,
        "problem": None,
        "in_flight": 0,
        "events": a.publisher.events,
        "subscribed": True,
        "last_seq": 0,
        "history": "complete",
        "blocks": {"GPU": 2},
        "role": "both",
        "shared_in_flight": 0,
        "cordoned": False,
        "received_events": 1,
        "stored_blocks": 2,
        "removed_blocks": 0,
        "tier": None,
        "gaps": 0,
        "restarts": 0,
        "dropped_blocks": 0,
        "orphans": 0,
        "malformed_batches": 0,
        "ignored_events": 0,
        "checks": {
            **dict.fromkeys(["requests", "checked", "agreed", "over", "under"], 0),
            "checked_share": None,
        },
    }


@pytest.mark.parametrize(
    ("sources", "advice"),
    [(404, "set this pod's `events`"), ({}, "--kv-events-config"), ([], "odd answer")],
)
def test_a_pod_without_events_is_served_and_says_what_to_do(start_gateway, a, sources, advice):
    a.pages["/kv_event_sources"] = sources
    gateway = start_gateway(a.config)
    assert advice in gateway.pod("a")["problem"]
    assert gateway.post("/v1/completions", json={"prompt": [1]}).json() == {"from": "a"}


def test_what_a_pod_does_not_report_can_be_configured(start_gateway, a):
    a.pages = {"/health": 200, "/v1/models": 401}
    gateway = start_gateway(a.config | {"model": "m", "events": source_of(a.publisher)["endpoint"]})
    a.publisher.wait_for_subscriber()
    a.cache(gateway, 1)
    assert (gateway.hits(prompt(1)), gateway.pod("a")["problem"]) == ({"a": 16}, None)


def test_a_pod_that_starts_late_or_comes_back_changed_is_followed(
    start_gateway, start_publisher, a
):
    a.pages["/health"] = 503
    gateway = start_gateway(a.config)
    assert (gateway.pod("a")["healthy"], gateway.pod("a")["model"]) == (False, None)
    assert [gateway.get(route).status_code for route in ("/health", "/ready")] == [200, 503]
    a.pages["/health"] = 200
    a.cache(gateway, 2)
    assert gateway.get("/ready").status_code == 200

    a.pages["/health"] = 503
    wait_until(lambda: not gateway.pod("a")["healthy"])
    a.publisher = start_publisher()
    a.publisher.publish(batch())
    a.pages |= {"/health": 200, "/kv_event_sources": {"0": source_of(a.publisher)}}
    a.cache(gateway, 1)
    assert gateway.hits(prompt(2)) == {"a": 16}


def test_pods_can_be_added_and_removed(start_gateway, a, b):
    gateway = start_gateway()
    assert gateway.post("/kv/v1/pods", json=a.config | {"name": "x/y"}).status_code == 201
    assert gateway.post("/kv/v1/pods", json=b.config | {"name": "x/y"}).status_code == 409
    a.name = "x/y"
    a.cache(gateway, 1)
    assert [gateway.delete("/kv/v1/pods/x/y").status_code for _ in range(2)] == [204, 404]
    assert gateway.post("/kv/v1/pods", json=b.config | {"name": "x/y"}).status_code == 201
    assert ([pod["url"] for pod in gateway.pods()], gateway.hits(prompt(1))) == ([b.url], {})
    reply = gateway.post("/kv/v1/pods", json={"ulr": a.url})
    assert reply.status_code == 400
    assert "did you mean 'url'" in reply.json()["error"]["message"]


def test_ready_waits_for_a_tokenizer_that_the_settings_name(start_gateway, a, tmp_path):
    lacking = start_gateway(a.config, models={"m": {"tokenizer": str(tmp_path)}})
    wait_until(lambda: "cannot load the tokenizer" in lacking.get("/ready").text)
    assert lacking.get("/ready").status_code == 503
    whole = start_gateway(a.config, tokenizer=str(write_tokenizer(tmp_path)))
    wait_until(lambda: whole.get("/ready").status_code == 200)


def test_the_api_documents_itself(start_gateway):
    paths = start_gateway().get("/openapi.json").json()["paths"]
    assert {"/kv/v1/score", "/kv/v1/pods", "/v1/chat/completions", "/ready"} <= set(paths)
