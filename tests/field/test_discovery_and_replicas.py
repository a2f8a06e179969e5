"""Pods that come and go, and gateways that are replaced. tests/cluster has the real servers."""

import asyncio
import json

import pytest
import zmq
from aiohttp import web

from kvfold.router.discovery import inbound, kubernetes
from tests.ports import free_ports
from tests.scripted import port_of
from tests.servers import run_kvfold, wait_until
from tests.wire import batch, prompt, stored, tokens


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


@pytest.fixture
def connect(stack):
    """A publisher that connects to the gateway, as vLLM does given an address with no *."""
    context = stack.enter_context(zmq.Context())

    def connect(gateway, topic):
        socket = stack.enter_context(context.socket(zmq.XPUB))
        socket.linger, socket.rcvtimeo = 0, 10_000
        socket.connect(gateway.get("/kv/v1/status").json()["events_listen"][0])
        socket.recv()

        def publish(seq, *events, **fields):
            socket.send_multipart([topic.encode(), seq.to_bytes(8), batch(*events, **fields)])

        return publish

    return connect


@pytest.fixture
def listening(start_gateway):
    return lambda *pods, **options: start_gateway(*pods, events_listen="127.0.0.1:0", **options)


@pytest.mark.parametrize("name", ["a", "127.0.0.1", "127.0.0.1:{port}"])
def test_a_pod_that_connects_is_known_by_its_name_or_address(listening, connect, a, name):
    a.pages["/kv_event_sources"] = {}
    gateway = listening(a.config)
    publish = connect(gateway, f"kv@{name.format(port=port_of(a.url))}@org/m")
    publish(0, stored([1], tokens(1)))
    publish(1, stored([2], tokens(2)[16:], parent=1))
    pod = gateway.caught_up("a", 1)
    assert (names_in(gateway), pod["history"], pod["problem"]) == (["a"], "complete", None)
    assert gateway.complete(prompt(2)) == ("a", 32)
    publish(0, stored([7], tokens(1)), ts=2.0)  # it has restarted
    wait_until(lambda: gateway.hits(prompt(2)) == {"a": 16})


def test_a_pod_that_reports_no_ranks_has_those_of_its_batches(listening, connect, a):
    del a.pages["/kv_event_sources"]
    gateway = listening(a.config)
    connect(gateway, "kv@a@m")(0, dp_rank=3)
    wait_until(lambda: [pod["dp_rank"] for pod in gateway.pods()] == [3])


def test_a_pod_that_connects_gets_its_snapshot_back(run_gateway, connect, start_pod, tmp_path):
    pod, options = start_pod("a", buffer_steps=2), {"events_listen": "127.0.0.1:0"}
    pod.pages["/kv_event_sources"]["0"]["endpoint"] = f"tcp://127.0.0.1:{free_ports(1)[0]}"
    for events in ([[stored([1], tokens(1))], [], []], [[]]):
        with run_gateway(pod.config, state_dir=tmp_path, **options) as gateway:
            publish = connect(gateway, "kv@a@m")
            for each in events:
                publish(seq := pod.publisher.publish(batch(*each)), *each)
                gateway.caught_up("a", seq)
            assert gateway.hits(prompt(1)) == {"a": 16}


def test_an_unknown_sender_is_scored_until_it_has_long_been_silent(listening, connect, monkeypatch):
    gateway = listening()
    connect(gateway, "no topic of ours")(0, stored([1], tokens(1)))
    publish = connect(gateway, "kv@10.0.0.7@org/m@2")
    for rank in (0, 1):
        publish(0, stored([1], tokens(1)), dp_rank=rank)
    wait_until(lambda: [pod["last_seq"] for pod in gateway.pods()] == [0, 0])
    assert gateway.hits(prompt(1), model="org/m@2") == {"10.0.0.7": 16}
    assert gateway.pod("10.0.0.7")["url"] is None
    monkeypatch.setattr(inbound, "FORGOTTEN_S", 0)
    wait_until(lambda: not gateway.pods())


def test_a_sender_moves_to_its_pod_once_that_is_posted(listening, connect, a):
    gateway = listening()
    publish = connect(gateway, "kv@127.0.0.1@m")
    publish(0)
    wait_until(gateway.pods)
    a.pages["/kv_event_sources"] = {}
    gateway.post("/kv/v1/pods", json=a.config)
    wait_until(lambda: names_in(gateway) == ["a"])
    publish(1, stored([1], tokens(1)))
    wait_until(lambda: gateway.hits(prompt(1)) == {"a": 16})


def test_a_batch_just_after_a_removal_does_not_bring_the_pod_back(listening, connect, a):
    gateway = listening()
    publish = connect(gateway, "kv@gone@m")
    publish(0, stored([1], tokens(1)))
    wait_until(gateway.pods)
    gateway.delete("/kv/v1/pods/gone")
    publish(1, stored([1], tokens(1)))
    for name in ("x", "y"):  # by the time that these are in, the late batch has been looked at
        connect(gateway, f"kv@{name}@m")(0)
        wait_until(lambda: name in names_in(gateway))  # noqa: B023
    assert (names_in(gateway), gateway.hits(prompt(1))) == (["x", "y"], {})
    gateway.post("/kv/v1/pods", json=a.config | {"name": "gone"})  # nor does it reach a successor
    connect(gateway, "kv@z@m")(0)
    wait_until(lambda: "z" in names_in(gateway))
    assert gateway.hits(prompt(1)) == {}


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
