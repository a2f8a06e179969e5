"""Pods that come and go, and gateways that are replaced. tests/cluster has the real servers."""

import asyncio
import json

import pytest
from aiohttp import web

from kvfold.router.discovery import kubernetes
from tests.ports import free_ports
from tests.scripted import port_of
from tests.servers import run_kvfold, wait_until
from tests.wire import prompt


def names_in(gateway):
    return [pod["name"] for pod in gateway.pods()]


def described(pod):
    metadata = {"name": pod.name, "annotations": {"kvfold/port": str(port_of(pod.url))}}
    ready = [{"type": "Ready", "status": "True"}]
    return {"metadata": metadata, "status": {"podIP": "127.0.0.1", "conditions": ready}}


@pytest.mark.parametrize("fault", ["silence", "410", "junk", "no address"])
def test_a_fresh_listing_removes_what_the_watch_missed(start_gateway, a, b, fault, monkeypatch):
    """`b` plays the API server."""
    monkeypatch.setattr(kubernetes, "WATCH_S", 1 if fault == "silence" else 300)
    monkeypatch.setattr(kubernetes, "GRACE_S", 1)
    listed, has_gone = [described(a)], asyncio.Event()
    events = {
        "410": {"type": "ERROR", "object": {"kind": "Status", "code": 410}},
        "no address": {"type": "MODIFIED", "object": described(a) | {"status": {}}},
    }

    async def pods(request):
        if "watch" not in request.query:
            return web.json_response({"metadata": {"resourceVersion": "7"}, "items": listed})
        await (reply := web.StreamResponse()).prepare(request)
        await has_gone.wait()
        if fault != "silence":
            await reply.write(json.dumps(events.get(fault, "junk")).encode() + b"\n")
        return await asyncio.sleep(300)

    b.pages["/api/v1/namespaces/n/pods"] = pods
    gateway = start_gateway(k8s_selector="app=vllm", k8s_namespace="n", k8s_api_url=b.url)
    wait_until(lambda: names_in(gateway))
    a.cache(gateway, 3)
    listed.clear()
    b.call_soon(has_gone.set)
    wait_until(lambda: not names_in(gateway))
    assert [gateway.get(f"/ready?needs_pod={x}").status_code for x in (True, False)] == [503, 200]
    gateway.post("/kv/v1/pods", json={"model": "other", "events": b.publisher.events})
    asked = ({"model": model, "prompt": [1]} for model in ("m", "never"))
    assert [gateway.post("/v1/completions", json=x).status_code for x in asked] == [503, 404]


def test_the_first_request_finds_the_pods_that_a_slow_api_server_lists(start_gateway, a, b):
    async def pods(request):
        await asyncio.sleep(300 if "watch" in request.query else 0.3)
        return web.json_response({"metadata": {"resourceVersion": "7"}, "items": [described(a)]})

    b.pages["/api/v1/namespaces/n/pods"] = pods
    gateway = start_gateway(k8s_selector="app=vllm", k8s_namespace="n", k8s_api_url=b.url)
    assert gateway.complete([1]) == ("a", 0)


def test_a_new_gateway_takes_its_peers_index_and_scatters_nothing(
    run_gateway, start_pod, b, tmp_path
):
    a, dead = start_pod("a", buffer_steps=2), f"127.0.0.1:{free_ports(1)[0]}"
    with run_gateway(a.config, b.config, admin_key="k") as old:
        old.headers["Authorization"] = "Bearer k"
        a.cache(old, 3)
        for _ in range(3):  # until the replay buffer no longer has it
            last = a.tell(old)["last_seq"]
        with run_gateway(a.config, b.config, peer=[dead, old.url], admin_key="k") as new:
            new.headers["Authorization"] = "Bearer k"
            assert new.caught_up("a", last)["history"] == "complete"
            assert new.complete(prompt(3)) == old.complete(prompt(3)) == ("a", 48)
        with run_gateway(a.config, peer=old.url) as keyless:
            assert keyless.caught_up("a", last)["blocks"] == {}


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--k8s-selector app=vllm", "needs `k8s_api_url`"),
        ("--k8s-namespace n", "needs `k8s_selector`"),
        ("--events-listen 127.0.0.1:{busy}", "events_listen: cannot bind"),
        ("--valkey http://:secret@127.0.0.1", "valkey: write it as"),
        ("--picker-port {busy}", "picker_port: cannot listen"),
    ],
)
def test_a_part_that_cannot_start_is_named(a, flags, said, monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    done = run_kvfold("serve", "--port", 0, *flags.format(busy=port_of(a.url)).split())
    assert (done.returncode, said in done.stderr.splitlines()[-1]) == (2, True), done.stderr
    assert "Traceback" not in done.stderr
    assert "secret" not in done.stderr
