"""Requests and fleets that are slightly unusual, and must not get a wrong answer in silence."""

import pytest

from tests.proxying import complete, refusal, routed
from tests.scripted import source_of
from tests.wire import prompt, stored, tokens

each_form = pytest.mark.parametrize("form", ["tokens", "prompt"])


def score(gateway, form, **fields):
    return gateway.post("/kv/v1/score", json={"model": "m", form: prompt(4), **fields})


@each_form
@pytest.mark.parametrize(
    "key",
    ["lora", "loraName", "lora_path", "adapter", "cache_sallt", "Cache-Salt", "salt", "modle"],
)
def test_a_score_names_a_key_that_it_would_be_wrong_to_pass_over(gateway, form, key):
    reply = score(gateway, form, **{key: "x"})
    assert (refusal(reply), repr(key) in reply.json()["error"]["message"]) == (400, True)


def test_images_beside_a_prompt_are_refused(gateway):
    assert refusal(score(gateway, "prompt", mm=[{"hash": "h", "offset": 0}])) == 400


@each_form
def test_other_unknown_keys_change_no_score(gateway, a, form):
    a.cache(gateway, 4)
    others = {"user": "x", "modalities": ["text"], "mm_processor_kwargs": {"a": 1}, "lora": None}
    assert score(gateway, form, **others).json()["pods"][0]["hit_tokens"] == 64


@each_form
def test_an_adapter_may_be_named_in_either_form(gateway, a, b, form):
    a.cache(gateway, 4)
    b.cache(gateway, 2, lora_name="sql")
    pods = score(gateway, form, lora_name="sql").json()["pods"]
    assert [(pod["pod"], pod["hit_tokens"]) for pod in pods] == [("b", 32)]


def test_one_url_under_two_names_is_named(start_gateway, a, b):
    twin = {"name": "twin", "url": a.url.replace("127.0.0.1", "localhost") + "/"}
    gateway = start_gateway(a.config, b.config, twin)
    assert "pod twin has the same `url`" in gateway.pod("a")["problem"]
    assert "pod a has the same `url`" in gateway.pod("twin")["problem"]
    assert gateway.pod("b")["problem"] is None
    gateway.delete("/kv/v1/pods/twin")
    assert gateway.pod("a")["problem"] is None


def test_one_event_address_under_two_names_is_named(start_gateway, a, b):
    gateway = start_gateway(a.config)
    added = gateway.post("/kv/v1/pods", json=b.config | {"events": a.publisher.events})
    assert "pod a has the same `events`" in added.json()["pods"][0]["problem"]


def test_with_events_off_a_conversation_keeps_its_pod_and_others_spread(start_gateway, a, b):
    for pod in (a, b):
        del pod.pages["/kv_event_sources"]
    gateway, homes = start_gateway(a.config, b.config), set()
    for first in range(0, 20_000, 1000):
        (home,) = {routed(complete(gateway, prompt=tokens(turn, first))) for turn in (5, 5, 7, 9)}
        homes.add(home)
    assert homes == {("a", 0), ("b", 0)}
    assert {decision["reason"] for decision in gateway.decisions(80)} == {"conversation"}


@pytest.mark.parametrize(("front_end", "header"), [("vllm", "0"), ("vllm-frontend-rs", "2")])
def test_a_second_nodes_ranks_are_counted_as_its_front_end_does(
    start_gateway, start_publisher, a, front_end, header
):
    a.pages["/v1/models"] = {"data": [{"id": "m", "owned_by": front_end}]}
    a.pages["/kv_event_sources"] = {"2": source_of(a.publisher), "3": source_of(start_publisher())}
    gateway = start_gateway(a.config)
    a.publisher.wait_for_subscriber()
    a.tell(gateway, stored(range(1, 5), tokens(4)))
    assert routed(complete(gateway)) == ("a", 64)
    assert a.requests[0][0].headers["x-data-parallel-rank"] == header
