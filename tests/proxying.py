"""Ways for a scripted pod to answer, and for a client to ask."""

import asyncio
import json
import socket

from aiohttp import web

from tests.servers import wait_until
from tests.wire import prompt

COMPLETION = {"model": "m", "prompt": prompt(4)}


def complete(gateway, **fields):
    return gateway.post("/v1/completions", json=COMPLETION | fields)


def routed(reply):
    assert reply.status_code == 200, reply.text
    return reply.headers["x-kvfold-pod"], int(reply.headers["x-kvfold-hit-tokens"])


def refusal(reply):
    """The status of an error that kvfold made."""
    assert set(reply.json()["error"]) == {"message", "type", "param", "code"}
    return reply.status_code


def in_flight(gateway):
    return sum(pod["in_flight"] for pod in gateway.pods())


def held(gateway):
    return gateway.get("/kv/v1/status").json()["held"]


def cost(gateway, pod, tokens=()):
    """The terms of a request's cost there. The pod must be the best, or have a hit."""
    reply = gateway.post("/kv/v1/score?explain=true", json={"tokens": list(tokens)})
    return next(entry["cost"] for entry in reply.json()["pods"] if entry["pod"] == pod)


def send_and_stay(stack, gateway, body, route="/v1/completions", headers=b""):
    """The socket of a request that has been sent, and of which nothing has been read."""
    client = stack.enter_context(socket.create_connection(("127.0.0.1", gateway.base_url.port), 15))
    raw = json.dumps(body).encode()
    head = b"POST %b HTTP/1.1\r\nhost: x\r\n%bcontent-length: %d\r\n\r\n"
    client.sendall(head % (route.encode(), headers, len(raw)) + raw)
    return client


def count_calls(pod, path):
    """Gives a function that waits until the pod has been asked for that page so many more times."""
    page, calls = pod.pages[path], []

    async def counted(request):
        calls.append(request)
        return await page(request) if callable(page) else web.json_response(page)

    def wait_for(count):
        wanted = len(calls) + count
        wait_until(lambda: len(calls) >= wanted)

    pod.pages[path], wait_for.calls = counted, calls
    return wait_for


def gauges(running=0, waiting=0, used=0.0, blocks=4096):
    """A /metrics page."""

    async def page(request):
        labels = 'engine="0",model_name="m"'
        return web.Response(
            text=f"vllm:num_requests_running{{{labels}}} {running}\n"
            f"vllm:num_requests_waiting{{{labels}}} {waiting}\n"
            f"vllm:kv_cache_usage_perc{{{labels}}} {used}\n"
            f'vllm:cache_config_info{{block_size="16",engine="0",num_gpu_blocks="{blocks}"}} 1\n'
        )

    return page


async def start_stream(request):
    reply = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await reply.prepare(request)
    await reply.write(b"data: 1\n\n")
    return reply


def pause_streams(pod):
    """Make the pod stop after a first chunk, until the function returned is called."""
    go_on = asyncio.Event()

    async def stream(request):
        reply = await start_stream(request)
        await go_on.wait()
        await reply.write(b"data: [DONE]\n\n")
        return reply

    pod.reply = stream
    return lambda: pod.call_soon(go_on.set)


def events(*parts):
    """A stream of those. A number among them is a pause, and an exception cuts the connection."""

    async def reply(request):
        stream = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await stream.prepare(request)
        for part in parts:
            if part is ConnectionError:
                request.transport.close()
            elif isinstance(part, bytes):
                await stream.write(part)
            else:
                await asyncio.sleep(part)
        return stream

    return reply


def need_key(pod, *keys):
    """As with vLLM's --api-key."""

    def guarded(handler):
        async def reply(request):
            if request.headers.get("authorization") in [f"Bearer {key}" for key in keys]:
                return await handler(request)
            return web.json_response({"error": "Unauthorized"}, status=401)

        return reply

    cards = pod.pages["/v1/models"]
    pod.pages["/v1/models"] = guarded(answer(200, json.dumps(cards).encode()))
    pod.reply = guarded(pod.reply)


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def text_page(text):
    async def page(request):
        return web.Response(text=text)

    return page


async def never_answer(request):
    await asyncio.Event().wait()


async def hang_up(request):
    request.transport.close()
    return web.Response()


def answer(status, body=b"{}"):
    async def reply(request):
        return web.Response(status=status, body=body, content_type="application/json")

    return reply
