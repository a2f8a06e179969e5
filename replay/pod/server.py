"""A stand-in for `vllm serve`: vLLM 0.35's HTTP routes and KV events, with no model behind them."""

import asyncio
import json
import random
import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import msgpack
from aiohttp import web

from ...router.rendering.errors import RenderError
from ...router.rendering.prompt import Api, render
from ...router.rendering.tokenizer import Tokenizer
from ...tier.publisher import SEND_LIMIT, Publisher
from .block_pool import BlockPool, Layout
from .vocabulary import WORDS

Json = dict[str, Any]
VLLM_VERSION = "0.35.0"
REPLY_TOKENS = 32  # where the request sets no limit
MAX_BODY_BYTES = 1 << 30  # vLLM has no limit; aiohttp's default is 1 MiB
SHUTDOWN_SECONDS = 0.05  # open streams are then cut, as when a pod dies


@dataclass
class _Call:
    """One inference request: what it asks for, and how its reply is spelled."""

    api: Api
    model: str
    prompts: list[list[int]]
    max_tokens: int
    finish_reason: str
    cache_salt: str | None
    cached_tokens: int = 0
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    created: int = field(default_factory=lambda: int(time.time()))

    def reply(self, choices: list[Json], *, streamed: bool) -> Json:
        prefix, kind = "cmpl", "text_completion"
        if self.api == "chat":
            prefix, kind = "chatcmpl", "chat.completion.chunk" if streamed else "chat.completion"
        head = {"id": f"{prefix}-{self.id}", "object": kind, "created": self.created}
        return {**head, "model": self.model, "choices": choices}

    def choice(self, index: int, content: Json, *, last: bool) -> Json:
        reason = self.finish_reason if last else None
        return {"index": index, **content, "logprobs": None, "finish_reason": reason}

    def usage(self) -> Json:
        prompt, completion = sum(map(len, self.prompts)), self.max_tokens * len(self.prompts)
        return {
            "prompt_tokens": prompt,
            "total_tokens": prompt + completion,
            "completion_tokens": completion,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }


class SimulatedPod:
    """Serves on 127.0.0.1 while entered. Replies are filler words that depend only on the prompt.

    Prefills run one at a time, in order of arrival; decodes overlap freely.
    """

    url: str
    publisher: Publisher

    def __init__(
        self,
        tokenizer: Path,
        *,
        model: str = "sim",
        layout: Layout = "full",
        blocks: int = 4096,
        block_size: int = 16,
        prefill_seconds_per_token: float = 0.0,
        decode_seconds_per_token: float = 0.0,
        port: int = 0,
    ) -> None:
        self.model = model
        self.engine = BlockPool(layout, blocks, block_size)
        self._root = str(tokenizer)
        self._tokenizer = Tokenizer.load(self._root)
        spelled = self._render({"prompt": list(WORDS), "add_special_tokens": False}, "completions")
        self._words = [(ids[0], w) for ids, w in zip(spelled, WORDS, strict=True) if len(ids) == 1]
        self._prefill_seconds = prefill_seconds_per_token
        self._decode_seconds = decode_seconds_per_token
        self._port = port
        self._prefilling = asyncio.Lock()
        self._blocks_freed = asyncio.Event()

    async def __aenter__(self) -> Self:
        app = web.Application(client_max_size=MAX_BODY_BYTES)
        app.router.add_get("/health", self._health)
        app.router.add_get("/version", self._version)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/kv_event_sources", self._event_sources)
        app.router.add_post("/tokenize", self._tokenize)
        app.router.add_post("/v1/chat/completions", self._complete)
        app.router.add_post("/v1/completions", self._complete)
        runner = web.AppRunner(
            app, access_log=None, handler_cancellation=True, shutdown_timeout=SHUTDOWN_SECONDS
        )
        async with AsyncExitStack() as stack:
            self.publisher = stack.enter_context(Publisher())
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            await web.TCPSite(runner, "127.0.0.1", self._port).start()
            self.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
            self._resources = stack.pop_all()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._resources.aclose()

    async def _health(self, request: web.Request) -> web.Response:
        return web.Response()

    async def _version(self, request: web.Request) -> web.Response:
        return web.json_response({"version": VLLM_VERSION})

    async def _models(self, request: web.Request) -> web.Response:
        card = {
            "id": self.model,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "vllm",
            "root": self._root,
            "parent": None,
            "max_model_len": self.engine.max_model_len,
        }
        return web.json_response({"object": "list", "data": [card]})

    async def _event_sources(self, request: web.Request) -> web.Response:
        source = {
            "enable_kv_cache_events": True,
            "publisher": "zmq",
            "endpoint": self.publisher.events,
            "replay_endpoint": self.publisher.replay,
            "buffer_steps": self.publisher.buffer_steps,
            "hwm": SEND_LIMIT,
            "topic": "",
        }
        return web.json_response({"0": source})

    async def _tokenize(self, request: web.Request) -> web.Response:
        body = await self._read(request)
        tokens = self._render(body, "chat" if "messages" in body else "completions")[0]
        limit = self.engine.max_model_len
        return web.json_response({"count": len(tokens), "max_model_len": limit, "tokens": tokens})

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        body = await self._read(request)
        call = self._plan(body, "chat" if request.path == "/v1/chat/completions" else "completions")
        if body.get("stream"):
            options = body.get("stream_options")
            with_usage = isinstance(options, dict) and bool(options.get("include_usage"))
            return await self._stream(request, call, with_usage)
        choices = []
        for index, prompt in enumerate(call.prompts):
            text = "".join([word async for word, _ in self._generate(call, prompt)])
            message = {"role": "assistant", "content": text}
            content: Json = {"message": message} if call.api == "chat" else {"text": text}
            choices.append(call.choice(index, content, last=True))
        return web.json_response({**call.reply(choices, streamed=False), "usage": call.usage()})

    async def _stream(
        self, request: web.Request, call: _Call, with_usage: bool
    ) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})

        async def send(choices: list[Json], **more: Json) -> None:
            chunk = json.dumps({**call.reply(choices, streamed=True), **more})
            await response.write(f"data: {chunk}\n\n".encode())

        # A write can find the client gone before aiohttp has cancelled this handler.
        with suppress(ConnectionError):
            await response.prepare(request)
            role_is_due = call.api == "chat"
            for index, prompt in enumerate(call.prompts):
                async with aclosing(self._generate(call, prompt)) as words:
                    async for word, last in words:
                        if role_is_due:  # vLLM too sends it only once the first token exists
                            role = {"delta": {"role": "assistant", "content": ""}}
                            await send([call.choice(index, role, last=False)])
                            role_is_due = False
                        delta = {"content": word}
                        content: Json = {"delta": delta} if call.api == "chat" else {"text": word}
                        await send([call.choice(index, content, last=last)])
            if with_usage:
                await send([], usage=call.usage())
            await response.write(b"data: [DONE]\n\n")
        return response

    async def _generate(self, call: _Call, prompt: list[int]) -> AsyncGenerator[tuple[str, bool]]:
        """Each word of the reply, once its step's events are out, and whether it is the last."""
        sampler = random.Random(hash(tuple(prompt)))
        request = None
        try:
            async with self._prefilling:
                while not (request := self.engine.admit(prompt, call.max_tokens, call.cache_salt)):
                    self._blocks_freed.clear()
                    await self._blocks_freed.wait()
                call.cached_tokens = request.cached_tokens  # of several prompts, vLLM reports one
                await asyncio.sleep((len(prompt) - request.cached_tokens) * self._prefill_seconds)
            for done in range(call.max_tokens):
                if done:
                    await asyncio.sleep(self._decode_seconds)
                token, word = sampler.choice(self._words)
                self.engine.step(request, token)
                self._publish()
                yield word, done + 1 == call.max_tokens
        finally:
            if request:
                self.engine.finish(request)
                self._blocks_freed.set()
                self._publish()

    def _publish(self) -> None:
        if events := self.engine.take_events():
            self.publisher.publish(msgpack.packb([time.time(), events, 0]))

    async def _read(self, request: web.Request) -> Json:
        try:
            body = json.loads(await request.read())
        except (ValueError, RecursionError) as error:
            raise _refusal(f"the body is not JSON: {error}") from None
        if not isinstance(body, dict):
            raise _refusal("the body must be a JSON object")
        if body.get("model") not in (None, "", self.model):
            raise _refusal(f"no model {body['model']!r} here; try {self.model!r}", "model", 404)
        return body

    def _render(self, body: Json, api: Api) -> list[list[int]]:
        try:
            return [list(ids) for ids in render(body, api, self._tokenizer)]
        except RenderError as error:
            raise _refusal(str(error)) from None

    def _plan(self, body: Json, api: Api) -> _Call:
        prompts = self._render(body, api)
        salt, asked = body.get("cache_salt"), body.get("max_completion_tokens")
        if asked is None:
            asked = body.get("max_tokens")
        if salt is not None and not (isinstance(salt, str) and salt):
            raise _refusal("cache_salt must be a string that is not empty", "cache_salt")
        if asked is not None and not (isinstance(asked, int) and asked >= 1):
            raise _refusal(f"max_tokens must be at least 1, not {asked!r}", "max_tokens")
        limit, longest = self.engine.max_model_len, max(map(len, prompts))
        if longest + (asked or 1) > limit:
            wanted = f"{longest} prompt tokens and {asked or 1} more"
            raise _refusal(f"{wanted} exceed the maximum context length, {limit}", "input_tokens")
        max_tokens = asked or min(REPLY_TOKENS, limit - longest)
        return _Call(api, self.model, prompts, max_tokens, "length" if asked else "stop", salt)


def _refusal(message: str, param: str | None = None, code: int = 400) -> web.HTTPException:
    kind = "NotFoundError" if code == 404 else "BadRequestError"
    text = json.dumps({"error": {"message": message, "type": kind, "param": param, "code": code}})
    status = web.HTTPNotFound if code == 404 else web.HTTPBadRequest
    return status(text=text, content_type="application/json")
