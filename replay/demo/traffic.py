"""Seeded multi-turn chats, and a client that streams them and times each turn."""

import asyncio
import json
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass

import aiohttp

from ..pod.vocabulary import WORDS

SYSTEM_PROMPTS = 6
SYSTEM_WORDS = 600
QUESTION_WORDS = (80, 320)
TURNS = (3, 8)
REPLY_TOKENS = 12
CHATS_PER_SECOND = 7
THINK_SECONDS = (0.1, 0.4)
SILENCE_SECONDS = 20  # a reply that stalls for this long has failed


class TrafficError(Exception):
    """A request was refused, or its reply was broken."""


@dataclass(frozen=True)
class Chat:
    system: str
    questions: list[tuple[float, str]]  # each with the seconds to wait before asking it


@dataclass(frozen=True)
class Turn:
    """What the client saw of one request."""

    reply: str
    ttft: float  # seconds
    prompt_tokens: int
    cached_tokens: int
    predicted_tokens: int | None  # None where no gateway was in the way


def make_chats(
    count: int,
    seed: int = 0,
    per_second: float = CHATS_PER_SECOND,
    think_seconds: tuple[float, float] = THINK_SECONDS,
) -> list[Chat]:
    """Chats that start at random moments and share a few system prompts."""
    rng = random.Random(seed)

    def text(words: int) -> str:
        return "".join(rng.choices(WORDS, k=words))

    systems = [text(SYSTEM_WORDS) for _ in range(SYSTEM_PROMPTS)]
    chats, start = [], 0.0
    for _ in range(count):
        waits = [start] + [rng.uniform(*think_seconds) for _ in range(rng.randint(*TURNS) - 1)]
        questions = [(wait, text(rng.randint(*QUESTION_WORDS))) for wait in waits]
        chats.append(Chat(rng.choice(systems), questions))
        start += rng.expovariate(per_second)
    return chats


async def send_chats(chats: list[Chat], model: str, urls: Iterator[str]) -> list[Turn]:
    """Run all the chats at once, sending each turn to the next of `urls`."""
    turns: list[Turn] = []

    async def converse(chat: Chat) -> None:
        messages = [{"role": "system", "content": chat.system}]
        for wait, question in chat.questions:
            await asyncio.sleep(wait)
            messages.append({"role": "user", "content": question})
            url = next(urls)
            try:
                turn = await _ask(session, url, model, messages)
            except (aiohttp.ClientError, TimeoutError) as error:
                raise TrafficError(f"a request to {url} failed: {error!r}") from error
            messages.append({"role": "assistant", "content": turn.reply})
            turns.append(turn)

    timeout = aiohttp.ClientTimeout(sock_read=SILENCE_SECONDS)
    try:
        async with aiohttp.ClientSession(timeout=timeout) as session, asyncio.TaskGroup() as group:
            for chat in chats:
                group.create_task(converse(chat))
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return turns


async def _ask(
    session: aiohttp.ClientSession, url: str, model: str, messages: list[dict[str, str]]
) -> Turn:
    body = {
        "model": model,
        "messages": messages,
        "max_completion_tokens": REPLY_TOKENS,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    reply, ttft, usage = "", None, None
    sent = time.perf_counter()
    async with session.post(f"{url}/v1/chat/completions", json=body) as response:
        if response.status != 200:
            raise TrafficError(f"{url} answered {response.status}: {await response.text()}")
        async for line in response.content:
            if line.startswith(b"data: {"):
                chunk = json.loads(line.removeprefix(b"data: "))
                usage = chunk.get("usage")
                reply += "".join(choice["delta"]["content"] for choice in chunk["choices"])
                if reply and ttft is None:
                    ttft = time.perf_counter() - sent
    if ttft is None or usage is None:
        raise TrafficError(f"a stream from {url} ended early")
    predicted = response.headers.get("x-kvfold-hit-tokens")
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return Turn(reply, ttft, usage["prompt_tokens"], cached, int(predicted) if predicted else None)
