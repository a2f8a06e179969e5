import asyncio
import contextlib

import pytest
from aiohttp import web

from kvfold.replay.publisher import Publisher
from tests.wire import batch, stored, tokens


class ScriptedPod:
    """A pod that records what it gets, and whose every answer a test can replace."""

    def __init__(self, name, publisher):
        self.name = name
        self.publisher = publisher
        self.requests = []  # (request, body)
        self.running = 0
        self.reply = self.say_ok
        self.pages = {
            "/health": {},
            "/v1/models": {"data": [{"id": "m", "root": "m"}]},
            "/kv_event_sources": {"0": source_of(publisher)},
        }

    @property
    def config(self):
        return {"name": self.name, "url": self.url}

    def cache(self, gateway, blocks, **fields):
        event = stored(range(1, blocks + 1), tokens(blocks), **fields)
        gateway.wait_for_seq(self.name, self.publisher.publish(batch(event)))

    async def say_ok(self, request):
        return web.json_response({"from": self.name})

    async def _page(self, request):
        page = self.pages.get(request.path, 404)
        if callable(page):
            return await page(request)
        return web.Response(status=page) if isinstance(page, int) else web.json_response(page)

    async def _generate(self, request):
        self.requests.append((request, await request.read()))
        self.running += 1
        try:
            return await self.reply(request)
        finally:
            self.running -= 1

    @contextlib.asynccontextmanager
    async def serving(self):
        app = web.Application(client_max_size=1 << 30)
        app.router.add_post("/v1/{route:.*}", self._generate)
        app.router.add_route("*", "/{page:.*}", self._page)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        loop = asyncio.get_running_loop()
        self.call_soon = loop.call_soon_threadsafe
        self.stop = lambda: asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result(10)
        try:
            yield self
        finally:
            await runner.cleanup()


def source_of(publisher: Publisher):
    """As vLLM reports a publisher that is bound to every interface."""
    return {
        "endpoint": publisher.events.replace("127.0.0.1", "*"),
        "replay_endpoint": publisher.replay.replace("127.0.0.1", "*"),
    }


@pytest.fixture
def a(enter, start_publisher):
    return enter(ScriptedPod("a", start_publisher()).serving())


@pytest.fixture
def b(enter, start_publisher):
    return enter(ScriptedPod("b", start_publisher()).serving())


@pytest.fixture
def gateway(start_gateway, a, b):
    client = start_gateway(a.config, b.config)
    for pod in (a, b):
        pod.publisher.wait_for_subscriber()
    return client
