"""A simulated pod, seen through its sockets."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any

import aiohttp
import msgpack
import openai
import pytest
import zmq

from kvfold.config.settings import PodConfig, Settings
from kvfold.replay.pod.block_pool import Layout
from kvfold.replay.pod.server import SimulatedPod
from kvfold.replay.pod.vocabulary import WORDS, write_tokenizer
from kvfold.router.app.server import serving
from kvfold.router.rendering.tokenizer import Tokenizer
from tests.publishing import ScriptedPublisher, wait_for_subscriber
from tests.router.rendering.tiny_model import encode

# The openai client deprecates /v1/completions, which vLLM still serves.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
CHAT: Any = [{"role": "user", "content": "Tell me about rivers, stones and snow."}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return write_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@contextmanager
def connected(kind: int, endpoint: str) -> Iterator["zmq.Socket[bytes]"]:
    with zmq.Context() as context, context.socket(kind) as socket:
        socket.rcvtimeo, socket.linger = 10_000, 0
        if kind == zmq.SUB:
            socket.subscribe(b"")
        socket.connect(endpoint)
        yield socket


@asynccontextmanager
async def running(
    folder: Path, **options: Any
) -> AsyncIterator[tuple[SimulatedPod, openai.AsyncOpenAI]]:
    async with (
        SimulatedPod(folder, **options) as pod,
        openai.AsyncOpenAI(base_url=f"{pod.url}/v1", api_key="none", max_retries=0) as client,
    ):
        yield pod, client


async def until(condition: Callable[[], object]) -> None:
    for _ in range(2000):
        if condition():
            return
        await asyncio.sleep(0.005)
    pytest.fail("the condition never held")


def seq(number: int) -> bytes:
    return number.to_bytes(8, "big")


def test_a_lost_batch_is_missing_live_but_comes_back_in_a_replay() -> None:
    with ScriptedPublisher(buffer_steps=2) as publisher:
        with connected(zmq.SUB, publisher.events) as live:
            publisher.wait_for_subscriber()
            sent = [
                publisher.publish(payload, lose=payload == b"b") for payload in (b"a", b"b", b"c")
            ]
            assert (sent, publisher.last_seq) == ([0, 1, 2], 2)
            assert live.recv_multipart() == [b"", seq(0), b"a"]
            assert live.recv_multipart() == [b"", seq(2), b"c"]
        with connected(zmq.DEALER, publisher.replay) as replay:
            replay.send(b"not a request")
            replay.send_multipart([b"", seq(0)])
            assert [replay.recv_multipart() for _ in range(3)] == [
                [b"", b"", seq(1), b"b"],
                [b"", b"", seq(2), b"c"],
                [b"", b"", b"\xff" * 8, b""],
            ]


def test_a_publisher_restarts_at_the_same_address_and_counts_from_zero() -> None:
    with ScriptedPublisher() as old:
        old.publish(b"old")
        with pytest.raises(TimeoutError):
            old.wait_for_subscriber(timeout=0)
    with ScriptedPublisher(old.events, old.replay) as new:
        assert (new.events, new.replay, new.publish(b"new")) == (old.events, old.replay, 0)


def test_filler_words_are_one_token_and_any_other_text_keeps_its_bytes(folder: Path) -> None:
    tokenizer = Tokenizer.load(str(folder))
    assert len(set(encode(tokenizer, "".join(WORDS), add_special_tokens=False))) == len(WORDS)
    text = " rivers\0 é 世界 😀"
    assert bytes(encode(tokenizer, text, add_special_tokens=False)) == text.encode()


def test_a_pod_describes_itself_and_publishes_the_tokens_that_it_computes(folder: Path) -> None:
    async def scenario() -> None:
        async with running(folder) as (pod, client), aiohttp.ClientSession(pod.url) as http:
            assert (await http.get("/health")).status == 200
            assert await (await http.get("/version")).json() == {"version": "0.35.0"}
            (card,) = (await (await http.get("/v1/models")).json())["data"]
            assert (card["id"], card["root"]) == ("sim", str(folder))
            source = (await (await http.get("/kv_event_sources")).json())["0"]
            assert source["replay_endpoint"] == pod.publisher.replay
            tokens = (await (await http.post("/tokenize", json={"messages": CHAT})).json())[
                "tokens"
            ]
            with connected(zmq.SUB, source["endpoint"]) as live:
                wait_for_subscriber(pod.publisher)
                await client.chat.completions.create(model="sim", messages=CHAT, max_tokens=1)
                _, (event,), rank = msgpack.unpackb(live.recv_multipart()[2])
            assert (event["type"], rank) == ("BlockStored", 0)
            assert event["token_ids"] == tokens[: len(tokens) // 16 * 16]

    asyncio.run(scenario())


def test_the_next_turn_hits_the_earlier_reply_too(folder: Path) -> None:
    async def scenario() -> None:
        async with running(folder) as (_, client):
            first = await client.chat.completions.create(
                model="sim", messages=CHAT, max_completion_tokens=50
            )
            reply = {"role": "assistant", "content": first.choices[0].message.content}
            second = await client.chat.completions.create(
                model="sim", messages=[*CHAT, reply, *CHAT]
            )
        assert (first.usage.completion_tokens, first.choices[0].finish_reason) == (50, "length")
        assert first.usage.prompt_tokens_details.cached_tokens == 0
        computed = first.usage.total_tokens - 1
        assert second.usage.prompt_tokens_details.cached_tokens == computed // 16 * 16
        assert second.choices[0].finish_reason == "stop"

    asyncio.run(scenario())


@pytest.mark.parametrize("usage", [False, True])
def test_a_stream_has_the_same_words_and_usage_only_on_request(folder: Path, usage: bool) -> None:
    async def scenario() -> None:
        async with running(folder) as (_, client):
            whole = await client.chat.completions.create(model="sim", messages=CHAT)
            stream = await client.chat.completions.create(
                model="sim", messages=CHAT, stream=True, stream_options={"include_usage": usage}
            )
            chunks = [chunk async for chunk in stream]
        choices = [choice for chunk in chunks for choice in chunk.choices]
        assert "".join(c.delta.content for c in choices) == whole.choices[0].message.content
        assert (choices[0].delta.role, choices[-1].finish_reason) == ("assistant", "stop")
        totals = [chunk.usage.total_tokens for chunk in chunks if chunk.usage]
        assert totals == ([whole.usage.total_tokens] if usage else [])

    asyncio.run(scenario())


def test_each_prompt_of_a_completion_gets_a_choice(folder: Path) -> None:
    async def scenario() -> None:
        async with running(folder) as (_, client):
            ask: Any = {"model": "sim", "prompt": [[1, 2], [3]], "max_tokens": 4}
            whole = await client.completions.create(**ask)
            streamed = ["", ""]
            async for chunk in await client.completions.create(**ask, stream=True):
                streamed[chunk.choices[0].index] += chunk.choices[0].text
        assert streamed == [choice.text for choice in whole.choices]
        assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (3, 8)

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("body", "status", "kind"),
    [
        ('{"model": "other", "prompt": "a"}', 404, "NotFoundError"),
        ("{", 400, "BadRequestError"),
        ("[]", 400, "BadRequestError"),
        ('{"prompt": ""}', 400, "BadRequestError"),
        ('{"prompt": "a", "max_tokens": 0}', 400, "BadRequestError"),
        ('{"prompt": "a", "max_tokens": 1000000}', 400, "BadRequestError"),
        ('{"prompt": "a", "cache_salt": 5}', 400, "BadRequestError"),
    ],
)
def test_errors_have_the_shape_of_vllms(folder: Path, body: str, status: int, kind: str) -> None:
    async def scenario() -> None:
        async with SimulatedPod(folder) as pod, aiohttp.ClientSession(pod.url) as http:
            response = await http.post("/v1/completions", data=body)
            error = (await response.json())["error"]
        assert (response.status, error["code"], error["type"]) == (status, status, kind)

    asyncio.run(scenario())


def test_prefills_queue_behind_each_other(folder: Path) -> None:
    async def scenario() -> float:
        async with running(folder, prefill_seconds_per_token=0.001) as (_, client):
            ask = client.completions.create
            await ask(model="sim", prompt=[0], max_tokens=1)  # the client's own warm-up
            start = time.monotonic()
            await asyncio.gather(
                *(ask(model="sim", prompt=[n] * 100, max_tokens=1) for n in (1, 2, 3))
            )
            return time.monotonic() - start

    assert asyncio.run(scenario()) > 0.29


def test_requests_wait_for_memory_and_are_all_served(folder: Path) -> None:
    async def scenario() -> list[int]:
        async with running(folder, blocks=10) as (_, client):
            asked = [client.completions.create(model="sim", prompt=[n] * 100) for n in range(4)]
            return [reply.usage.completion_tokens for reply in await asyncio.gather(*asked)]

    assert asyncio.run(scenario()) == [32] * 4


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("slow", ["prefill_seconds_per_token", "decode_seconds_per_token"])
def test_a_client_that_leaves_frees_its_blocks(folder: Path, slow: str, stream: bool) -> None:
    async def scenario() -> None:
        async with (
            running(folder, **{slow: 60}) as (pod, _),
            aiohttp.ClientSession(pod.url) as http,
        ):

            async def ask() -> None:
                body = {"prompt": [1] * 100, "stream": stream}
                async with http.post("/v1/completions", json=body) as response:
                    await response.read()

            asking = asyncio.create_task(ask())
            await until(lambda: pod.engine.pinned_blocks > 0)
            asking.cancel()
            await until(lambda: pod.engine.pinned_blocks == 0)

    asyncio.run(scenario())


async def caught_up(gateway: aiohttp.ClientSession, pods: list[SimulatedPod]) -> None:
    published = {pod.url: (True, "complete", pod.publisher.last_seq) for pod in pods}
    for _ in range(2000):
        async with gateway.get("/ready") as ready, gateway.get("/kv/v1/pods") as listing:
            listed = (await listing.json())["pods"]
        seen = {pod["url"]: (pod["healthy"], pod["history"], pod["last_seq"]) for pod in listed}
        if ready.ok and seen == published:
            return
        await asyncio.sleep(0.005)
    pytest.fail(f"the gateway stayed at {seen}, not {published}")


@pytest.mark.parametrize("layout", ["full", "swa", "mamba"])
def test_the_gateway_predicts_each_hit_under_eviction(folder: Path, layout: Layout) -> None:
    rng = random.Random(0)

    def says(role: str, words: int) -> dict[str, str]:
        return {"role": role, "content": "".join(rng.choices(WORDS, k=words))}

    async def converse(gateway: aiohttp.ClientSession, pods: list[SimulatedPod]) -> Counter[str]:
        systems = [says("system", 150), says("system", 40)]
        chats = [[rng.choice(systems)] for _ in range(10)]
        last_prompt = [0] * len(chats)
        seen: Counter[str] = Counter()
        for _ in range(150):
            n = rng.randrange(len(chats))
            if last_prompt[n] > 450:
                chats[n], last_prompt[n] = [rng.choice(systems)], 0
            messages = [*chats[n], says("user", rng.randint(1, 60))]
            body = {"model": "sim", "messages": messages, "max_tokens": rng.randint(1, 40)}
            if n == 0:
                body["cache_salt"] = "tenant"
            for _ in range(rng.choice([1, 1, 1, 2])):  # a repeat stores second copies
                await caught_up(gateway, pods)
                async with gateway.post("/v1/chat/completions", json=body) as response:
                    reply = await response.json()
                cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
                assert int(response.headers["x-kvfold-hit-tokens"]) == cached
                if last_prompt[n]:
                    seen["evicted" if cached < last_prompt[n] // 16 * 16 else "kept"] += 1
            chats[n] = [*messages, reply["choices"][0]["message"]]
            last_prompt[n] = reply["usage"]["prompt_tokens"]
        return seen

    async def scenario() -> Counter[str]:
        options: Any = {"layout": layout, "blocks": 60 if layout == "full" else 100}
        async with SimulatedPod(folder, **options) as a, SimulatedPod(folder, **options) as b:
            settings = Settings(pods=[PodConfig(url=a.url), PodConfig(url=b.url)], port=0)
            settings.tokenizer = str(folder)
            async with serving(settings) as url, aiohttp.ClientSession(url) as gateway:
                return await converse(gateway, [a, b])

    seen = asyncio.run(scenario())
    assert min(seen["evicted"], seen["kept"]) >= 10
