"""What clients send to the gateway, and what pods answer it."""

import asyncio
import contextlib
import functools
import json
import random
from array import array
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import get_args

from starlette.requests import Request
from yarl import URL

from kvfold.cext.net.requests import BadRequest
from kvfold.cext.wire.json_object import parse_object
from kvfold.replay.pod.vocabulary import write_tokenizer
from kvfold.router.engines.failures import Kind, failure_in, is_preamble
from kvfold.router.engines.load import loads_by_rank, total_of
from kvfold.router.engines.usage import UsageReader
from kvfold.router.net.blocked_fields import BLOCKED_FIELDS, EXTRAS, has_blocked
from kvfold.router.net.bodies import read_body, read_form
from kvfold.router.net.errors import ApiError
from kvfold.router.net.upstream import Connection
from kvfold.router.rendering.conversation import conversation_of
from kvfold.router.rendering.errors import RenderError
from kvfold.router.rendering.prompt import Api, render
from kvfold.router.rendering.quirks import Quirks
from kvfold.router.rendering.tokenize_request import as_tokenize_request, is_equivalent
from kvfold.router.rendering.tokenizer import Tokenizer
from tests.cext.net import test_requests, test_scanning
from tests.cext.wire import test_json_object, test_token_ids
from tests.router.net.test_upstream import CHUNKED, OK, SIZED
from tests.samples import DATA

FORM = b"multipart/form-data; boundary=x"


def ids_seeds():
    return [b"1,22, 333 ,4444,4294967295]", str(list(range(99_990, 100_020))).encode()[1:]]


def ids(data):
    text = b"[" + data
    try:
        expected = test_token_ids.oracle(text)
    except RecursionError:
        expected = None
    assert test_token_ids.native(text) == expected


def json_seeds():
    rng = random.Random(1)
    with_ids = b'{"ids":[7],"a":-1.5e3,"\\u0069ds":[%b,"b":{"ids":[1]}}' % ids_seeds()[1]
    return [with_ids, *(test_json_object.random_body(rng) for _ in range(50))]


def json_object(data):
    """No limit on its size changes what an object means."""
    for max_bytes in (len(data), len(data) // 2):
        if (found := parse_object(data, max_bytes, "ids")) is not None:
            if isinstance(found.get("ids"), array):
                found["ids"] = found["ids"].tolist()
            test_json_object.assert_as_loaded(found, data)


def head_seeds():
    sent = test_requests.SIZED, test_requests.CHUNKED, test_requests.UPGRADING
    return [*sent, b"".join(sent), b"GET http://h/ HTTP/1.0\r\nexpect: 100-continue\r\n\r\n"]


def head(data):
    """How a client's bytes are cut up changes nothing, and no header can end a line."""
    try:
        at_once = test_requests.read([data])
        in_pieces = test_requests.read([data[at : at + 7] for at in range(0, len(data), 7)])
    except BadRequest:
        return
    assert at_once == in_pieces
    for scope, *_ in at_once:
        for name, value in scope["headers"]:
            assert name == name.lower()
            assert not set(b"\r\n\0") & set(name + value)


def usage_seeds():
    return [b'"usage":{%b}' % part for part in test_scanning.PARTS]


def usage(data):
    test_scanning.check(data)


def request_seeds():
    cases = (line for file in DATA.glob("render/*.jsonl") for line in file.read_text().splitlines())
    bodies = [case["body"] for case in map(json.loads, cases)]
    bodies += [
        {"prompt": [1, 2, 3], "kv_transfer_params": {}, EXTRAS: {"kv_cache_report_mode": "full"}},
        {"prompt": [4, 5], "model": "m", "truncate_prompt_tokens": 1},
    ]
    form = b'--x\r\nContent-Disposition: form-data; name="model"\r\n\r\nm\r\n--x--'
    return [*(json.dumps(body).encode() for body in bodies), form]


def request(data):
    """A body means what it means to the engine's parser, and rendering fails only as it says."""
    _run(read_form(_carrying(data), len(data)))
    try:
        expected = json.loads(data)
    except (ValueError, RecursionError):
        expected = None
    try:
        body = _run(read_body(_carrying(data), len(data), "prompt"))
    except ApiError as error:
        refusal = str(error)
        assert not isinstance(expected, dict) or "too deeply" in refusal
        return
    raw, fields = body.raw, body.fields
    assert raw == data or has_blocked(expected)
    for members in (expected, expected.get(EXTRAS)):
        for name in BLOCKED_FIELDS if isinstance(members, dict) else ():
            members.pop(name, None)
    with contextlib.suppress(RecursionError):
        assert json.dumps(fields, default=array.tolist) == json.dumps(expected)
        assert json.dumps(json.loads(raw)) == json.dumps(expected)
    conversation_of(fields)
    for api in get_args(Api):
        with contextlib.suppress(RenderError):
            assert all(render(fields, api, _tokenizer(), context=64))
        if (plain := as_tokenize_request(fields, api)) is not None:
            is_equivalent(plain, fields, api, Quirks(prints_whole_calls=True))


def _carrying(body):
    async def receive():
        return {"type": "http.request", "body": body}

    return Request({"type": "http", "headers": [(b"content-type", FORM)]}, receive)


@functools.cache
def _tokenizer():
    with TemporaryDirectory() as folder:
        return Tokenizer.load(str(write_tokenizer(Path(folder))), DATA / "render/tools.jinja")


def _run(coroutine):
    with asyncio.Runner() as runner:
        return runner.run(coroutine)


def reply_seeds():
    usage = b'data: {"usage":{"prompt_tokens":9,"prompt_tokens_details":{"cached_tokens":4}}}\n\n'
    gauges = b'vllm:num_requests_running{engine="0"} 2.0\nvllm:kv_cache_usage_perc 0.5\n'
    gauges += b'vllm:cache_config_info{block_size="16",num_gpu_blocks="9"} 1.0\n'
    gauges += b'vllm:engine_sleep_state{engine="0",sleep_state="awake"} 0\n'
    gauges += b'vllm:generation_tokens_total{engine="0"} 7.0\n'
    events = [
        b'{"choices":[{"delta":{"role":"assistant","content":""}}]}',
        b'{"choices":[{"finish_reason":"abort"}]}',
        b'{"error":{"message":"m","type":"InternalServerError","code":500}}',
        b'{"type":"error","error":{"type":"overloaded_error"}}',
        b'{"type":"response.failed","response":{"error":{"code":"server_error"}}}',
        b'{"object":"error","code":400}',
    ]
    bodies = [usage, gauges, *(b"data: %b\n\n" % event for event in events)]
    hints = b"HTTP/1.1 103 Hints\r\nx: y\r\n\r\n"
    return [SIZED, CHUNKED, hints + SIZED, *(OK + b"\r\n" + body for body in bodies)]


def reply(data):
    """How its bytes are cut up changes nothing, and looking for a failure in them never raises."""

    async def both_ways():
        return _receive([data]), _receive([data[at : at + 7] for at in range(0, len(data), 7)])

    at_once, in_pieces = _run(both_ways())
    assert at_once == in_pieces
    for load in (loads := loads_by_rank(data, 2)).values():
        assert 0 <= load.waiting <= load.requests
    total_of(loads.values())
    for body in (data, at_once[2] if at_once else b""):
        is_preamble(body)
        for is_stream in (False, True):
            failure = failure_in(body, is_stream=is_stream)
            assert failure is None or failure.kind in get_args(Kind)


class _Transport:
    is_closed = False

    def is_closing(self):
        return self.is_closed

    def abort(self):
        self.is_closed = True

    def write(self, data):
        pass


def _receive(pieces):
    """The status, headers and body, if it was whole."""
    connection, usage, body = Connection("", URL("http://pod")), UsageReader(), b""
    connection.transport = transport = _Transport()
    connection.request(b"GET", b"/", [], b"")
    for piece in pieces:
        if not transport.is_closed:
            connection.data_received(piece)
            usage.feed(connection.status, chunk := connection.take())
            body += chunk
    connection.connection_lost(None)
    usage.usage()
    assert not connection.can_be_reused()
    assert 200 <= connection.status < 600 or not connection.is_whole
    assert not any(set(b"\r\n\0") & set(name + value) for name, value in connection.headers)
    return (connection.status, connection.headers, body) if connection.is_whole else None
