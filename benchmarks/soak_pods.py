"""The soak's pods, which lose batches, and can be made to pass /health and yet not serve."""

import asyncio
import json
import random
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self
from unittest.mock import patch

import msgpack
from aiohttp import web
from aiohttp.typedefs import Handler

from kvfold.replay.pod import SimulatedPod
from kvfold.replay.pod.block_pool import Request
from kvfold.tier.publisher import Publisher
from tests.publishing import publish_lost

LOST_SHARE = 0.02  # of batches
PROBE_TOKENS = 16  # the gateway's own test of an engine is shorter, and no client's prompt is


class Ailment(NamedTuple):
    label: str
    status: int = 0
    share: float = 1.0  # of requests
    patience_s: float = 0.0  # if requests hang: after this long, none may be left there
    least_s: float = 0.0  # for which it lasts


WRONG_KEY = Ailment("answers 401", 401)
IN_STREAM = Ailment("answers 200 and then an error", 500)
ASLEEP = Ailment("is asleep", patience_s=6)
AILMENTS = (
    Ailment("answers 429", 429),
    Ailment("gives no token", patience_s=30, least_s=40),
    Ailment("answers 503", 503),
    WRONG_KEY,
    Ailment("answers 500 to two in three", 500, share=2 / 3),
    ASLEEP,
    IN_STREAM,
)


class Pod(SimulatedPod):
    lost = 0

    def __init__(self, tokenizer: Path, **options: Any) -> None:
        super().__init__(tokenizer, **options)
        self.ailment: Ailment | None = None
        self.struck = 0  # clients' requests that met the ailment
        self.hanging = 0  # of those
        self._running = 0
        self._cured = asyncio.Event()

    def sicken(self, ailment: Ailment) -> None:
        self.ailment, self.struck = ailment, 0
        self._cured.clear()

    def cure(self) -> None:
        """The requests that still hang go on."""
        self.ailment = None
        self._cured.set()

    def copies(self) -> int:
        return sum(map(len, self.engine._copies.values()))

    def hit(self, prompt: list[int]) -> int:
        self.engine._extend_hashes(request := Request(prompt, None, len(prompt)))
        return self.engine._find_hit(request)[0] * self.engine.block_size

    async def __aenter__(self) -> Self:
        with patch.object(web, "Application", partial(web.Application, middlewares=[self._front])):
            return await super().__aenter__()

    @web.middleware
    async def _front(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        ailment = self.ailment
        if request.path == "/metrics":
            return web.Response(text=self._metrics())
        if ailment is WRONG_KEY and request.path.startswith("/v1/"):
            self.struck += request.method == "POST"
            return web.json_response({"error": "Unauthorized"}, status=401)
        is_inference = request.path == "/v1/completions"
        if not (is_inference and ailment and ailment.status and random.random() < ailment.share):
            return await handler(request)
        error = {"error": {"message": "made up", "type": "Error", "code": ailment.status}}
        if (await self._read(request)).get("stream") and ailment is IN_STREAM:
            self.struck += 1
            return await _failed_stream(request, error)
        self.struck += ailment is not IN_STREAM
        return web.json_response(error, status=ailment.status)

    def _metrics(self) -> str:
        awake = int(self.ailment is not ASLEEP)
        return (
            f'vllm:num_requests_running{{engine="0"}} {self._running}\n'
            f'vllm:num_requests_waiting{{engine="0"}} {self.hanging}\n'
            f'vllm:engine_sleep_state{{engine="0",sleep_state="awake"}} {awake}\n'
        )

    async def _generate(self, job: Any, prompt: list[int]) -> AsyncGenerator[tuple[str, bool]]:
        if self.ailment and self.ailment.patience_s:
            is_a_clients = len(prompt) > PROBE_TOKENS
            self.struck += is_a_clients
            self.hanging += is_a_clients
            try:
                await self._cured.wait()
            finally:
                self.hanging -= is_a_clients
        self._running += 1
        try:
            async with aclosing(super()._generate(job, prompt)) as words:
                async for word in words:
                    yield word
        finally:
            self._running -= 1

    def _publish(self) -> None:
        if events := self.engine.take_events():
            lose = random.random() < LOST_SHARE
            Pod.lost += lose
            publish = publish_lost if lose else Publisher.publish
            publish(self.publisher, msgpack.packb([time.time(), events, 0]))


async def _failed_stream(request: web.Request, error: object) -> web.StreamResponse:
    """vLLM sends the head before its engine has the request."""
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
    with suppress(ConnectionError):
        await response.prepare(request)
        await asyncio.sleep(random.uniform(0, 0.05))
        await response.write(f"data: {json.dumps(error)}\n\n".encode())
        await response.write(b"data: [DONE]\n\n")
    return response
