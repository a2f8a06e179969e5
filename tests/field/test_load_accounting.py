"""Counts of load, through aborts and health checks."""

import pytest

from kvfold.router.fleet import prober
from tests.proxying import (
    COMPLETION,
    complete,
    cost,
    count_calls,
    hang_up,
    held,
    in_flight,
    never_answer,
    pause_streams,
    routed,
    send_and_stay,
)
from tests.servers import wait_until
from tests.wire import prompt


@pytest.mark.parametrize("moment", ["at once", "before headers", "mid-stream", "in a retry"])
def test_aborted_requests_leave_no_count_behind(start_gateway, stack, a, b, moment):
    async def hang_up_once(request):
        body = await request.read()
        if body in seen:
            return await never_answer(request)
        seen.add(body)
        return await hang_up(request)

    seen = set()
    for pod in (a, b):
        pod.reply = hang_up_once if moment == "in a retry" else never_answer
        if moment == "mid-stream":
            pause_streams(pod)
    gateway = start_gateway(a.config, b.config)
    clients = []
    for number in range(100):
        body = {"prompt": prompt(2, number), "stream": True}
        clients.append(send_and_stay(stack, gateway, body))
        if moment == "at once":
            clients.pop().close()
    if moment == "at once":  # one more, which comes after them all
        clients.append(send_and_stay(stack, gateway, {}))
        wait_until(lambda: any(body == b"{}" for _, body in a.requests + b.requests))
    else:
        arrivals = 200 if moment == "in a retry" else 100
        wait_until(lambda: len(a.requests + b.requests) == arrivals)
        wait_until(lambda: a.running + b.running == in_flight(gateway) == 100)
    for client in clients:
        assert moment != "mid-stream" or client.recv(12) == b"HTTP/1.1 200"
        client.close()
    wait_until(lambda: a.running + b.running == in_flight(gateway) == held(gateway) == 0)
    for name in "ab":  # only the best pod is shown, so it goes next
        assert cost(gateway, name)["backlog"] == cost(gateway, name)["sharing"] == 0
        gateway.delete(f"/kv/v1/pods/{name}")


def test_open_streams_stay_counted_across_health_checks(start_gateway, stack, a, monkeypatch):
    monkeypatch.setattr(prober, "PROBE_INTERVAL_S", 0.01)
    monkeypatch.setattr(prober, "DESCRIBE_INTERVAL_S", 0)
    pause_streams(a)
    probed = count_calls(a, "/health")
    gateway = start_gateway(a.config)
    for _ in range(10):
        send_and_stay(stack, gateway, COMPLETION)
    wait_until(lambda: a.running == 10)
    probed(30)
    assert in_flight(gateway) == 10
    a.pages["/health"] = 503
    wait_until(lambda: not gateway.pod("a")["healthy"])
    a.pages["/health"] = {}
    wait_until(lambda: gateway.pod("a")["healthy"])
    assert (in_flight(gateway), a.running) == (10, 10)


@pytest.mark.parametrize(
    "long", [prompt(2000), "word" * 32_000], ids=["ids", "text with no tokenizer"]
)
def test_a_long_prompt_is_load_before_its_first_byte(start_gateway, stack, a, b, long):
    a.reply = b.reply = never_answer
    gateway = start_gateway(a.config, b.config)
    send_and_stay(stack, gateway, {"prompt": long})
    busy = wait_until(lambda: next((pod for pod in (a, b) if pod.running), None))
    idle = b if busy is a else a
    send_and_stay(stack, gateway, COMPLETION)  # so that counting requests would not tell
    wait_until(lambda: idle.running == 1)
    a.reply = b.reply = idle.say_ok
    assert {routed(complete(gateway, prompt=prompt(4, n)))[0] for n in range(6)} == {idle.name}
