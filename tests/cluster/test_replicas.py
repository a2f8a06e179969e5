"""Two gateways, as processes, and a real Valkey."""

import asyncio
import contextlib
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import valkey
from aiohttp import web

from kvfold.replay.pod import SimulatedPod
from kvfold.replay.pod.vocabulary import write_tokenizer
from kvfold.router.routing.replicas import LOADS, OWNERS
from tests.cluster.parts import valkey_server
from tests.proxying import never_answer, send_and_stay
from tests.servers import gateway_process, run_kvfold, wait_until
from tests.wire import prompt

pytestmark = pytest.mark.timeout(300)


@pytest.fixture
def store(tmp_path):
    with valkey_server(tmp_path) as server, valkey.from_url(server.url) as server.client:
        yield server


@pytest.fixture
def start_replica(stack, store, tmp_path):
    def start(name, pods, *flags):
        flags = [*flags, "--valkey", store.url, *(f"--pod={pod.url}" for pod in pods)]
        gateway, gateway.process = stack.enter_context(gateway_process(tmp_path / name, *flags))
        wait_until(lambda: not sharing(gateway)["problem"])
        return gateway

    return start


def sharing(gateway):
    return gateway.get("/kv/v1/status").json()["replicas"]


def total(gateway, field):
    return sum(pod[field] for pod in gateway.pods())


@contextlib.contextmanager
def under_load(*gateways):
    """Gives each one's statuses, of which 0 is a broken connection."""
    statuses, stop = [[] for _ in gateways], threading.Event()

    def send(number, worker):
        for turn in range(100_000):
            body = {"prompt": [3 + (worker + turn) % 50] * 200, "max_tokens": 8, "stream": True}
            try:
                statuses[number].append(
                    gateways[number].post("/v1/completions", json=body).status_code
                )
            except httpx.TransportError:
                return statuses[number].append(0)
            if stop.is_set():
                break
        return None

    with ThreadPoolExecutor(8) as pool:
        work = [pool.submit(send, n, worker) for n in range(len(gateways)) for worker in range(3)]
        try:
            yield statuses
        finally:
            stop.set()
    for each in work:
        each.result()


def goes_on(statuses):
    before = len(statuses)
    wait_until(lambda: len(statuses) > before + 20, 60)


@pytest.fixture
def pods(enter, tmp_path):
    tokenizer = write_tokenizer(tmp_path)
    return [enter(SimulatedPod(tokenizer, decode_seconds_per_token=0.01)) for _ in range(3)]


def test_a_chat_that_alternates_between_replicas_under_load_stays_on_its_pod(start_replica, pods):
    pair, ids, turns = [start_replica(name, pods) for name in "xy"], [5, 6, 7] * 700, []
    with under_load(*pair) as statuses:
        for turn in range(12):
            gateway = pair[turn % 2]
            if turn:
                wait_until(lambda: gateway.hits(ids, model="sim"))  # noqa: B023
            turns.append(gateway.complete(ids, model="sim", max_tokens=4))
            ids = [*ids, *[8 + turn] * 40]
        wait_until(lambda: all(total(each, "shared_in_flight") for each in pair))
    assert len({pod for pod, _ in turns}) == 1, turns
    assert all(hit > 2000 for _, hit in turns[1:])
    assert {status for each in statuses for status in each} == {200}


@pytest.mark.parametrize("victim", ["replica", "valkey", "frozen valkey"])
def test_a_death_fails_no_request_on_the_survivor_and_leaks_no_count(
    start_replica, pods, store, victim
):
    survivor, other = (start_replica(name, pods) for name in "xy")
    with under_load(survivor, other) as (statuses, _):
        wait_until(lambda: total(survivor, "shared_in_flight"))
        process = other.process if victim == "replica" else store.process
        process.send_signal(signal.SIGSTOP if victim == "frozen valkey" else signal.SIGKILL)
        goes_on(statuses)
        wait_until(lambda: sharing(survivor)["others"] == total(survivor, "shared_in_flight") == 0)
        goes_on(statuses)
        if victim != "replica":
            assert survivor.metric("connected", part="replicas") == 0
            store.kill()
            store.start()
            wait_until(lambda: total(survivor, "shared_in_flight"))
    assert set(statuses) == {200}
    wait_until(lambda: total(survivor, "in_flight") == total(survivor, "shared_in_flight") == 0)
    wait_until(lambda: store.client.hlen(LOADS) == (1 if victim == "replica" else 2))


def test_a_pod_that_another_replica_keeps_busy_is_passed_over(start_replica, a, b):
    one, other, may_answer = start_replica("x", [a]), start_replica("y", [a, b]), asyncio.Event()

    async def slowly(request):
        await may_answer.wait()
        return await a.say_ok(request)

    a.reply = slowly
    with ThreadPoolExecutor() as pool:
        pool.submit(one.complete, prompt(100))
        try:
            wait_until(lambda: total(other, "shared_in_flight") == 1)
            for start in range(4):
                other.complete(prompt(2, start))
            assert (len(a.requests), len(b.requests)) == (1, 4)
        finally:
            a.call_soon(may_answer.set)


def test_a_drain_needs_every_replica_and_sees_their_requests(start_replica, stack, a, b):
    other, a.reply = start_replica("y", [a]), never_answer
    one, name = start_replica("x", [a, b]), a.url.removeprefix("http://")
    with send_and_stay(stack, other, {"prompt": [1]}):
        wait_until(lambda: total(one, "shared_in_flight") == 1)
        drain = "drain", name, "--url", one.url
        refused, forced = run_kvfold(*drain), run_kvfold(*drain, "--force", "--timeout", 0)
    assert (refused.returncode, "there are 2 replicas" in refused.stderr) == (1, True)
    assert (forced.returncode, "1 from other replicas" in forced.stderr) == (1, True)
    other.post("/kv/v1/pods", json={"url": b.url})
    assert run_kvfold(*drain, "--url", other.url).returncode == 0


def test_a_responses_home_reaches_a_later_replica_even_after_an_outage(start_replica, a, b, store):
    async def respond(request):
        return web.json_response({"id": "resp_1"})

    first, a.reply, b.reply = start_replica("x", [a, b]), respond, respond
    store.kill()
    wait_until(lambda: sharing(first)["problem"])
    home = first.post("/v1/responses", json={"input": "hi"}).headers["x-kvfold-pod"]
    store.start()
    wait_until(lambda: store.client.xlen(OWNERS))
    store.client.hset(LOADS, "stranger", b"\xc1")
    later, body = start_replica("y", [a, b]), {"input": "more", "previous_response_id": "resp_1"}
    # Neither pod would own up to it if asked, and without a home, idle pods take turns.
    assert {later.post("/v1/responses", json=body).headers["x-kvfold-pod"] for _ in range(4)} == {
        home
    }
