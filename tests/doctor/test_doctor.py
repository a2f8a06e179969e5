"""Faults that a stand-in can play. tests/engine/test_operating.py has those of real pods."""

import json
import ssl

import pytest
import trustme
import yaml
from aiohttp import web

from kvfold.replay.pod.server import SimulatedPod
from kvfold.replay.pod.vocabulary import CHAT_TEMPLATE, write_tokenizer
from tests.ports import free_ports
from tests.proxying import text_page
from tests.router.rendering.tiny_model import write_model
from tests.scripted import ScriptedPod, port_of, source_of, usage
from tests.servers import run_kvfold
from tests.wire import group, stored

CHECKS = [
    "reachable",
    "prefix_caching",
    "events_enabled",
    "publisher_listening",
    "events_arriving",
    "replay",
    "layout",
    "tokens",
    "prediction",
]


@pytest.fixture
def start_simulated(enter, tmp_path_factory):
    tokenizer = write_tokenizer(tmp_path_factory.mktemp("tokenizer"))
    return lambda **options: enter(SimulatedPod(tokenizer, **options))


@pytest.fixture
def doctor(tmp_path):
    def doctor(pod, *flags):
        (tmp_path / "pods.yaml").write_text(yaml.safe_dump({"pods": [pod]}))
        done = run_kvfold("doctor", "--json", "--config", tmp_path / "pods.yaml", *flags)
        found = {each["check"]: each for each in map(json.loads, done.stdout.splitlines())}
        assert list(found)[: len(CHECKS)] == CHECKS, done.stderr
        failed = [each for each in found.values() if each["status"] == "fail"]
        assert done.returncode == bool(failed)
        assert all(each["endpoint"] and each["detail"] and each["fix"] for each in failed)
        return found

    return doctor


def with_status(status, found):
    return {check for check, each in found.items() if each["status"] == status}


@pytest.mark.parametrize("layout", ["full", "swa", "mamba"])
def test_a_good_pod_passes_every_check(start_simulated, layout):
    done = run_kvfold("doctor", "--pod", start_simulated(layout=layout).url + "/v1/")
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "9 passed, 0 failed, 0 unknown")


def test_a_pod_that_is_not_there_leaves_the_rest_unknown(doctor):
    found = doctor(f"127.0.0.1:{free_ports(1)[0]}")
    assert with_status("fail", found) == {"reachable"}
    assert with_status("unknown", found) == set(CHECKS[1:])


def test_several_faults_are_all_named_in_one_run(doctor, start_simulated, tmp_path):
    pod, (closed,) = start_simulated(), free_ports(1)
    config = {"url": pod.url, "events": pod.publisher.events, "tier": f"127.0.0.1:{closed}"}
    found = doctor(config, "--tokenizer", write_model(tmp_path))
    assert with_status("fail", found) == {"replay", "tokens", "tier"}
    assert not with_status("unknown", found)
    assert "--tokenizer" in found["tokens"]["fix"]


def test_a_wrong_chat_template_is_told_from_a_wrong_tokenizer(doctor, start_simulated, tmp_path):
    (template := tmp_path / "t.jinja").write_text("{{ messages[0].content }}")
    found = doctor(start_simulated().url, "--chat-template", template)
    assert with_status("fail", found) == {"tokens"}
    assert "--chat-template" in found["tokens"]["fix"]


def test_another_pods_sockets_are_noticed(doctor, start_simulated):
    pod, other = start_simulated(), start_simulated()
    own, others = pod.publisher, other.publisher
    found = doctor({"url": pod.url, "events": others.events, "replay": others.replay})
    assert with_status("fail", found) == {"events_arriving"}
    found = doctor({"url": pod.url, "events": own.events, "replay": others.replay})
    assert with_status("fail", found) == {"replay"}


def test_a_closed_port_is_not_called_a_connecting_publisher(doctor, a):
    port, replay_port = free_ports(2)
    source = {"endpoint": f"tcp://*:{port}", "replay_endpoint": f"tcp://*:{replay_port}"}
    a.pages["/kv_event_sources"] = {"0": source}
    found = doctor(a.url)
    assert found["publisher_listening"]["detail"] == "no publisher answers: the port is closed"
    assert found["replay"]["detail"] == "the replay socket does not answer"


def test_an_endpoint_that_nobody_can_reach_is_a_failure(doctor, a):
    a.pages["/kv_event_sources"] = {"0": {"endpoint": "inproc://events"}}
    assert "unusable endpoint" in doctor(a.url)["publisher_listening"]["detail"]


def test_a_pod_with_a_key_or_of_an_old_release_is_told_what_to_set(doctor, a):
    a.pages["/v1/models"] = 401
    found = doctor(a.url)
    assert "KVFOLD_POD_API_KEY" in found["reachable"]["fix"]
    assert {"events_enabled", "publisher_listening", "replay"} == with_status("ok", found)
    a.pages = {"/health": {}, "/v1/models": {"data": [{"id": "m"}]}}
    assert "set the pod's `events`" in doctor(a.url)["events_enabled"]["fix"]


@pytest.mark.parametrize("model", ["another", "answered 401"])
def test_a_model_that_the_pod_does_not_serve_is_named(doctor, a, model):
    assert "--served-model-name" in doctor({"url": a.url, "model": model})["reachable"]["fix"]


def test_only_an_untrusted_certificate_calls_for_an_authority(doctor, enter, start_publisher, a):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
    pod = enter(ScriptedPod("secure", start_publisher()).serving(context))
    assert "`pod_ca`" in doctor(pod.url)["reachable"]["fix"]
    assert "`pod_ca`" not in doctor(f"{a.url}/certificate")["reachable"]["fix"]


@pytest.mark.parametrize(
    ("kind", "short_by", "check", "fix"),
    [
        ("chunked_local_attention", 0, "layout", "attention_chunk_size"),
        ("full_attention", 16, "prediction", "drop_last_block"),
    ],
)
def test_what_the_events_cannot_say_is_asked_for(doctor, a, kind, short_by, check, fix):
    async def reply(request):
        ids = (await request.json()).get("prompt")
        blocks = (len(ids) - 1) // 16 if isinstance(ids, list) else 0
        if blocks:
            a.publish(stored(range(1, blocks + 1), ids[: 16 * blocks], **group(0, kind)))
        return web.json_response({"usage": usage(0, 16 * blocks - short_by)})

    a.reply = reply
    found = doctor(a.url)
    assert with_status("fail", found) - {"tokens"} == {check}
    assert fix in found[check]["fix"]


def test_each_rank_gets_a_probe_of_its_own(a, start_publisher):
    a.pages["/kv_event_sources"] = {"2": source_of(a.publisher), "3": source_of(start_publisher())}
    assert "events arriving, rank 3" in run_kvfold("doctor", "--pod", a.url).stdout
    ranks = [request.headers.get("x-data-parallel-rank") for request, _ in a.requests]
    assert sorted(filter(None, ranks)) == list("0011")


def test_one_ipc_endpoint_for_two_ranks_is_named(doctor, a, tmp_path):
    a.pages["/kv_event_sources"]["1"] = source_of(a.publisher)
    found = doctor(a.config | {"events": f"ipc://{tmp_path}/e"})
    assert found["publisher_listening"]["status"] == "fail"
    assert "no TCP port for data-parallel rank 1" in found["publisher_listening"]["detail"]


def test_a_wrong_port_in_the_settings_is_not_blamed_on_the_pod(doctor, start_simulated):
    found = doctor({"url": start_simulated().url, "events": f"127.0.0.1:{free_ports(1)[0]}"})
    assert "correct the pod's `events`" in found["publisher_listening"]["fix"]
    assert with_status("fail", found) == {"publisher_listening"}


@pytest.mark.parametrize("stores_probe", [True, False])
def test_a_tier_passes_only_if_the_pod_is_connected_to_it(doctor, a, b, stores_probe):
    async def reply(request):
        ids = (await request.json()).get("prompt")
        if isinstance(ids, list):
            b.publish(stored([1], ids[:16] if stores_probe else list(range(16)), medium="CPU"))
        return web.json_response({})

    a.reply = reply
    tier = doctor(a.config | {"tier": b.publisher.events})["tier"]
    assert tier["status"] == ("ok" if stores_probe else "fail")
    assert stores_probe or "--kv-transfer-config" in tier["fix"]


@pytest.mark.parametrize(("host", "status"), [("0.0.0.0", "ok"), ("elsewhere", "fail")])
def test_the_tier_that_a_pod_names_is_checked(doctor, a, b, host, status):
    async def reply(request):
        if isinstance(ids := (await request.json()).get("prompt"), list):
            for pod in (a, b):
                pod.publish(stored([1], ids[:16]))
        return web.json_response({})

    sample = f'vllm:kvfold_tier_port{{host="{host}",socket="events"}} {port_of(b.publisher.events)}'
    a.reply, a.pages["/metrics"] = reply, text_page(sample)
    tier = doctor(a.url)["tier"]
    assert tier["status"] == status
    assert status == "ok" or "elsewhere, which is not the pod's host" in tier["detail"]


@pytest.mark.parametrize(
    ("queries", "role", "status"), [(257, "both", "fail"), (257, "decode", "ok"), (0, "both", None)]
)
def test_a_connector_that_the_gateway_was_not_told_of_is_named(doctor, a, queries, role, status):
    page = f'vllm:external_prefix_cache_queries_total{{engine="0"}} {queries}.0\n'
    a.pages["/metrics"] = text_page(page)
    assert doctor(a.config | {"role": role}).get("tier", {}).get("status") == status


@pytest.mark.parametrize(
    ("tokens", "render", "status"), [(9, {}, "ok"), (9, 403, "fail"), (0, 403, None)]
)
def test_a_pod_that_takes_images_must_render_them(doctor, a, tokens, render, status):
    async def tokenize(request):
        return web.json_response({"tokens": [1] * (1 + tokens * ("image" in await request.text()))})

    a.pages["/tokenize"], a.pages["/v1/chat/completions/render"] = tokenize, render
    images = doctor(a.url).get("images", {})
    assert images.get("status") == status
    assert status != "fail" or "--enable-scale-out" in images["fix"]


def test_a_template_that_differs_only_with_tools_is_noticed(doctor, start_simulated, tmp_path):
    (template := tmp_path / "t.jinja").write_text("{% if tools %}!{% endif %}" + CHAT_TEMPLATE)
    found = doctor(start_simulated().url, "--chat-template", template)
    assert (with_status("fail", found), "tools" in found["tokens"]["detail"]) == ({"tokens"}, True)
