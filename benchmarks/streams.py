"""Streams through the official clients, and when each was sent, began and ended."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import anthropic
import openai

from benchmarks.routers import MODEL

WORDS = "red green blue river stone light water north south table paper house"  # a token each
TIMEOUT_S = 600


class Shape(NamedTuple):
    prompt_tokens: int
    reply_tokens: tuple[int, int]  # at least, and at most


@dataclass
class Stream:
    sent_at: float
    began_at: float | None = None
    ended_at: float | None = None
    prompt_tokens: int = 0
    output_tokens: int = 0
    ended: asyncio.Event = field(default_factory=asyncio.Event)


Ask = Callable[[Stream, str, int], Awaitable[None]]


@asynccontextmanager
async def by_openai(url: str, key: str) -> AsyncIterator[Ask]:
    async def ask(stream: Stream, text: str, max_tokens: int) -> None:
        chunks = await client.chat.completions.create(
            model=MODEL,
            messages=[{"role": "user", "content": text}],
            max_tokens=max_tokens,
            stream=True,
            stream_options={"include_usage": True},
        )
        async with chunks:
            async for chunk in chunks:
                stream.began_at = stream.began_at or time.monotonic()
                if usage := chunk.usage:
                    stream.prompt_tokens = usage.prompt_tokens
                    stream.output_tokens = usage.completion_tokens

    options = {"api_key": key, "max_retries": 0, "timeout": TIMEOUT_S}
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", **options) as client:
        yield ask


@asynccontextmanager
async def by_anthropic(url: str, key: str) -> AsyncIterator[Ask]:
    async def ask(stream: Stream, text: str, max_tokens: int) -> None:
        messages = [{"role": "user", "content": text}]
        events = await client.messages.create(
            model=MODEL, messages=messages, max_tokens=max_tokens, stream=True
        )
        async with events:
            async for event in events:
                if event.type == "content_block_delta":
                    stream.began_at = stream.began_at or time.monotonic()
                elif event.type == "message_delta":
                    usage = event.usage
                    cached = usage.cache_read_input_tokens, usage.cache_creation_input_tokens
                    stream.prompt_tokens = usage.input_tokens + sum(each or 0 for each in cached)
                    stream.output_tokens = usage.output_tokens

    options = {"api_key": key, "max_retries": 0, "timeout": TIMEOUT_S}
    async with anthropic.AsyncAnthropic(base_url=url, **options) as client:
        yield ask


class Team:
    """Sends prompts that share nothing, and keeps their streams."""

    def __init__(self, ask: Ask, shape: Shape, seed: str) -> None:
        self.streams: list[Stream] = []
        self._ask, self._shape, self._dice = ask, shape, random.Random(seed)

    async def send(self) -> None:
        text = " ".join(self._dice.choices(WORDS.split(), k=self._shape.prompt_tokens))
        self.streams.append(stream := Stream(time.monotonic()))
        await self._ask(stream, text, self._dice.randint(*self._shape.reply_tokens))
        stream.ended_at = time.monotonic()
        stream.ended.set()

    @asynccontextmanager
    async def flooding(self, streams: int) -> AsyncIterator[None]:
        """Keep so many open, and abandon them at the end of the block."""

        async def keep_sending() -> None:
            while True:
                await self.send()

        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(keep_sending()) for _ in range(streams)]
            yield
            for task in tasks:
                task.cancel()
