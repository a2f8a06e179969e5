"""Requests that wait at a real gateway for a pod that is busy with prefill."""

import asyncio
import json

import pytest
from aiohttp import web

from tests.proxying import complete, held, in_flight, never_answer, refusal, send_and_stay
from tests.servers import wait_until
from tests.wire import prompt

BLOCKS = 25_000  # over a minute of prefill, at the speed that a new pod is taken to have


@pytest.fixture
def occupy(start_gateway, stack, a):
    """Gives a gateway whose pod is prefilling a huge prompt, and a queue of its reply's chunks."""

    def occupy(route="/v1/completions", body=None, **options):
        chunks = asyncio.Queue()

        async def stream(request):
            a.reply = never_answer
            reply = web.StreamResponse()
            await reply.prepare(request)
            while True:
                await reply.write(await chunks.get())

        a.reply = stream
        gateway = start_gateway(a.config, **{"max_hold_s": 600} | options)
        a.publisher.wait_for_subscriber()
        client = send_and_stay(stack, gateway, {"prompt": prompt(BLOCKS), **(body or {})}, route)
        assert client.recv(12) == b"HTTP/1.1 200"
        return gateway, client, lambda chunk: a.call_soon(chunks.put_nowait, chunk)

    return occupy


def hold(stack, gateway, blocks, headers=b"", **fields):
    before = held(gateway)
    body = {"prompt": prompt(blocks, start=blocks), **fields}
    client = send_and_stay(stack, gateway, body, headers=headers)
    wait_until(lambda: held(gateway) == before + 1)
    return client


def test_a_request_is_held_until_the_first_token_of_the_one_before(occupy, stack, a):
    gateway, client, say = occupy(body={"stream": True})
    hold(stack, gateway, 4)
    say(b": keep-alive\n\n")
    wait_until(lambda: b"keep-alive" in client.recv(4096))
    assert (held(gateway), len(a.requests)) == (1, 1)
    say(b"data: 1\n\n")
    wait_until(lambda: len(a.requests) == 2)


def test_events_show_that_an_unstreamed_prompt_has_been_prefilled(occupy, stack, a):
    gateway, _, _ = occupy()
    hold(stack, gateway, 4)
    a.cache(gateway, BLOCKS)
    wait_until(lambda: len(a.requests) == 2)


def test_held_requests_go_by_priority_and_then_shortest_first(occupy, stack, a):
    gateway, client, _ = occupy()
    hold(stack, gateway, 3000, name="last", priority=1)
    hold(stack, gateway, 4000, name="long")
    hold(stack, gateway, 3001, name="short")
    hold(stack, gateway, 4001, name="urgent", priority=-1)
    hold(stack, gateway, 4002, b"x-vllm-priority: -2\r\n", name="by header", priority=5)
    a.reply = a.say_ok
    client.close()
    wait_until(lambda: len(a.requests) == 6)
    order = [json.loads(body)["name"] for _, body in a.requests[1:]]
    assert order == ["by header", "urgent", "short", "long", "last"]


@pytest.mark.parametrize("priority", ["soon", [], 1e999, 10**400, None])
def test_a_bad_priority_is_left_to_the_pod(gateway, priority):
    body = json.dumps({"prompt": [1], "priority": priority})
    assert gateway.post("/v1/completions", content=body).status_code == 200


def test_no_request_is_held_beyond_the_cap(occupy, a):
    gateway, _, _ = occupy(max_hold_s=0.2)
    a.reply = a.say_ok
    assert complete(gateway).status_code == 200


def test_a_full_queue_refuses_until_a_held_client_leaves(occupy, stack, a):
    gateway, _, _ = occupy(max_held_requests=2)
    clients = [hold(stack, gateway, 4), hold(stack, gateway, 5)]
    reply = complete(gateway)
    assert (refusal(reply), reply.headers["retry-after"]) == (429, "1")
    a.reply = a.say_ok
    assert gateway.post("/v1/embeddings", json={}).status_code == 200
    clients[0].close()
    wait_until(lambda: held(gateway) == 1)
    hold(stack, gateway, 6)
    assert (len(a.requests), in_flight(gateway)) == (2, 1)


def test_a_held_request_takes_a_pod_that_joins(occupy, stack, b):
    gateway, _, _ = occupy()
    client = hold(stack, gateway, 4)
    gateway.post("/kv/v1/pods", json=b.config)
    assert (client.recv(12), len(b.requests)) == (b"HTTP/1.1 200", 1)


def test_a_held_request_is_refused_once_no_pod_is_left(occupy, stack):
    gateway, _, _ = occupy()
    client = hold(stack, gateway, 4)
    gateway.delete("/kv/v1/pods/a")
    assert (client.recv(12), held(gateway)) == (b"HTTP/1.1 503", 0)


def test_a_full_queue_of_one_model_refuses_nothing_of_another(occupy, stack, b):
    gateway, _, _ = occupy(body={"stream": True}, max_held_requests=1)
    hold(stack, gateway, 4)
    assert refusal(complete(gateway, prompt=prompt(5))) == 429
    b.pages["/v1/models"], b.reply = {"data": [{"id": "other"}]}, never_answer
    gateway.post("/kv/v1/pods", json=b.config)
    send_and_stay(stack, gateway, {"model": "other", "prompt": prompt(BLOCKS), "stream": True})
    wait_until(lambda: b.running)
    hold(stack, gateway, 4, model="other")
    assert refusal(complete(gateway, model="other", prompt=prompt(5))) == 429
