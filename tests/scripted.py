"""Pods whose replies and events a test writes."""

import asyncio
import contextlib
import time

from aiohttp import web

from kvfold.router.api.inference import BY_LOAD
from tests.ports import free_ports
from tests.publishing import ScriptedPublisher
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

    def publish(self, *events, lose=False):
        return self.publisher.publish(batch(*events, ts=time.time()), lose=lose)

    def tell(self, gateway, *events):
        """Publish one batch. The gateway's entry for this pod, once it has caught up."""
        return gateway.caught_up(self.name, self.publish(*events))

    def cache(self, gateway, blocks, **fields):
        return self.tell(gateway, stored(range(1, blocks + 1), tokens(blocks), **fields))

    def report(self, cached_tokens, *events):
        """From now on, publish these events for each request and answer with this usage."""

        async def reply(request):
            if events:
                self.publish(*events)
            prompt = (await request.json())["prompt"]
            return web.json_response({"usage": usage(len(prompt), cached_tokens)})

        self.reply = reply

    async def say_ok(self, request):
        return web.json_response({"from": self.name})

    async def _page(self, request):
        page = self.pages.get(request.path, 404)
        if callable(page):
            return await page(request)
        return web.Response(status=page) if isinstance(page, int) else web.json_response(page)

    async def generate(self, request):
        self.requests.append((request, await request.read()))
        self.running += 1
        try:
            return await self.reply(request)
        finally:
            self.running -= 1

    @contextlib.asynccontextmanager
    async def serving(self, tls=None):
        app = web.Application(client_max_size=1 << 30)
        app.router.add_post("/v1/{route:(?!.*/render$).*}", self.generate)
        for route in {*BY_LOAD, "/generate", "/inference/v1/generate"} - {"/tokenize"}:
            app.router.add_post(route, self.generate)
        app.router.add_route("*", "/{page:.*}", self._page)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", *free_ports(1), ssl_context=tls).start()
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{runner.addresses[0][1]}"
        loop = asyncio.get_running_loop()
        self.call_soon = loop.call_soon_threadsafe
        self.stop = lambda: asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result(10)
        try:
            yield self
        finally:
            await runner.cleanup()


def usage(prompt_tokens, cached_tokens):
    details = None if cached_tokens is None else {"cached_tokens": cached_tokens}
    return {"prompt_tokens": prompt_tokens, "prompt_tokens_details": details}


def port_of(endpoint):
    return int(endpoint.rpartition(":")[2])


def source_of(publisher: ScriptedPublisher):
    """As vLLM reports a publisher that is bound to every interface."""
    return {
        "endpoint": publisher.events.replace("127.0.0.1", "*"),
        "replay_endpoint": publisher.replay.replace("127.0.0.1", "*"),
    }
