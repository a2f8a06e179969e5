"""Pods that answer at once, and a client, both too light to be what a router waits for."""

import asyncio
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import httptools

MODEL = "m"
CHUNK_GAP_S = 0.001
_NUMBER = re.compile(rb"Request (\d+)\.")


class Chat(NamedTuple):
    """Its user's message starts with "Request N.", where N is its place in the pods' list."""

    body: bytes
    reply: Sequence[bytes]  # several are streamed
    cached_tokens: int


class Reply(NamedTuple):
    status: int
    headers: dict[bytes, bytes]
    body: bytes


class MockPod(asyncio.Protocol):
    """One connection to a pod."""

    def __init__(self, pages: Mapping[bytes, bytes], chats: Sequence[Chat] = ()) -> None:
        self._pages, self._chats = pages, chats
        self._parser = httptools.HttpRequestParser(self)

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_message_begin(self) -> None:
        self._url = self._body = b""

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        if self._url != b"/v1/chat/completions" or not (number := _NUMBER.search(self._body)):
            status = b"200 OK" if self._url in self._pages else b"404 Not Found"
            self._answer(status, self._pages.get(self._url, b"{}"))
        elif len(reply := self._chats[int(number[1])].reply) == 1:
            self._answer(b"200 OK", reply[0])
        else:
            head = b"content-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
            self._transport.write(b"HTTP/1.1 200 OK\r\n" + head)
            self._stream(reply, 0)

    def _answer(self, status: bytes, body: bytes) -> None:
        head = b"HTTP/1.1 %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
        self._transport.write(head % (status, len(body)) + body)

    def _stream(self, chunks: Sequence[bytes], at: int) -> None:
        if self._transport.is_closing():  # some routers leave at [DONE]
            return
        chunk = chunks[at] if at < len(chunks) else b""
        self._transport.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        if chunk:
            asyncio.get_running_loop().call_later(CHUNK_GAP_S, self._stream, chunks, at + 1)


def pages_of(tokenizer: str) -> dict[bytes, bytes]:
    """/metrics is as long as vLLM's, most of it histograms."""
    labels = f'engine="0",model_name="{MODEL}"'
    lines = [
        f'vllm:request_histogram_{number}_seconds_bucket{{{labels},le="{edge}.0"}} 1234.0'
        for number in range(30)
        for edge in range(20)
    ]
    for name in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"):
        lines.append(f"vllm:{name}{{{labels}}} 0.0")
    lines.append('vllm:cache_config_info{block_size="16",engine="0",num_gpu_blocks="65536"} 1.0')
    card = {"id": MODEL, "object": "model", "root": tokenizer, "owned_by": "vllm"}
    return {
        b"/health": b"",
        b"/metrics": "\n".join([*lines, ""]).encode(),
        b"/v1/models": json.dumps({"object": "list", "data": [card]}).encode(),
    }


class _Client(asyncio.Protocol):
    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._done = asyncio.get_running_loop().create_future()

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def connection_lost(self, error: Exception | None) -> None:
        if not self._done.done():
            self._done.set_result(0)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_body(self, body: bytes) -> None:
        self._chunks.append(body)

    def on_message_complete(self) -> None:
        self._done.set_result(self._parser.get_status_code())

    async def post(self, body: bytes) -> Reply:
        self._headers: dict[bytes, bytes] = {}
        self._chunks: list[bytes] = []
        self._done = asyncio.get_running_loop().create_future()
        self.transport.write(
            b"POST /v1/chat/completions HTTP/1.1\r\nhost: 127.0.0.1\r\naccept: application/json\r\n"
            b"content-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
        )
        return Reply(await self._done, self._headers, b"".join(self._chunks))


async def send_all(
    port: int, chats: Sequence[Chat], connections: int, check: Callable[[Chat, Reply], None]
) -> None:
    left = iter(chats)

    async def send_some() -> None:
        _, client = await asyncio.get_running_loop().create_connection(_Client, "127.0.0.1", port)
        try:
            for chat in left:
                check(chat, await client.post(chat.body))
        finally:
            client.transport.close()

    async with asyncio.timeout(120):
        await asyncio.gather(*(send_some() for _ in range(connections)))
