"""Requests and fleets that are slightly unusual, and must not get a wrong answer in silence."""

import socket

import pytest

from kvfold.replay.pod.vocabulary import write_tokenizer
from tests.ports import free_ports
from tests.proxying import complete, refusal, routed
from tests.scripted import source_of
from tests.servers import wait_until
from tests.wire import prompt, stored, tokens

each_form = pytest.mark.parametrize("form", ["tokens", "prompt"])


def score(gateway, form, **fields):
    return gateway.post("/kv/v1/score", json={"model": "m", form: prompt(4), **fields})


@each_form
@pytest.mark.parametrize(
    "key",
    ["lora", "loraName", "lora_path", "adapter", "cache_sallt", "Cache-Salt", "salt", "extra_body"],
)
def test_a_score_names_a_key_that_it_would_be_wrong_to_pass_over(gateway, form, key):
    reply = score(gateway, form, **{key: "x"})
    assert (refusal(reply), repr(key) in reply.json()["error"]["message"]) == (400, True)


def test_so_it_does_a_misspelt_model_and_so_does_dynamos_route(gateway):
    assert refusal(gateway.post("/kv/v1/score", json={"modle": "sql", "tokens": [1]})) == 400
    query = {"model_name": "m", "token_ids": [1], "cache_sallt": "x"}
    reply = gateway.post("/kv/compat/query", json=query)
    assert (reply.status_code, "cache_sallt" in reply.text) == (400, True)


def test_images_beside_a_prompt_are_refused(gateway):
    assert refusal(score(gateway, "prompt", mm=[{"hash": "h", "offset": 0}])) == 400


@each_form
def test_other_unknown_keys_change_no_score(gateway, a, form):
    a.cache(gateway, 4)
    others = {"mode": "x", "modalities": ["text"], "mm_processor_kwargs": {"a": 1}, "lora": None}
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


def test_so_it_is_beside_another_problem(start_gateway, a):
    del a.pages["/kv_event_sources"]
    problem = start_gateway(a.config, a.config | {"name": "twin"}).pod("a")["problem"]
    assert ("pod twin" in problem, "cache is unknown" in problem) == (True, True)


def test_a_complaint_about_an_event_port_ends_when_nothing_listens_there(start_gateway, a):
    with socket.create_server(("127.0.0.1", *free_ports(1))) as listener:
        listener.settimeout(15)
        gateway = start_gateway(a.config | {"events": f"127.0.0.1:{listener.getsockname()[1]}"})
        wait_until(lambda: listener.accept()[0].close() or gateway.pod("a")["problem"])
    wait_until(lambda: gateway.pod("a")["problem"] is None)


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


@pytest.mark.parametrize("pods_without_events", [0, 1, 2])
def test_a_conversation_keeps_its_pod_when_a_turn_has_no_token_ids(
    start_gateway, a, b, tmp_path, pods_without_events
):
    for pod in (a, b)[:pods_without_events]:
        del pod.pages["/kv_event_sources"]
    gateway = start_gateway(a.config, b.config, tokenizer=str(write_tokenizer(tmp_path)))
    wait_until(lambda: gateway.get("/ready").is_success)
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    later = [{"role": "assistant", "content": "Yes"}, {"role": "user", "content": [image]}]
    for number in range(20):
        first = [{"role": "user", "content": f"Hello {number}"}]
        bodies = ({"messages": messages} for messages in (first, first + later))
        assert len({routed(gateway.post("/v1/chat/completions", json=b)) for b in bodies}) == 1
    assert {each["fallback"] for each in gateway.decisions(40)} == {None, "multimodal"}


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
