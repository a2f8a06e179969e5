"""Tenants, through `kvfold serve`, on a real vLLM pod that wants a key and stores responses.

There is one pod, so that only its salt keeps a tenant from another's blocks.
"""

import json
import random
import re
import secrets
from typing import NamedTuple

import anthropic
import openai
import pytest
import trustme

from kvfold.config import Settings
from kvfold.router.tenants.tenants import Tenants
from tests.engine.apis import APIS, MAX_TOKENS
from tests.engine.chats import anthropic_client, catch_up, openai_client, prose
from tests.engine.pods import running_pods
from tests.proxying import bearer, send_and_stay
from tests.servers import Client, gateway_process, wait_until

pytestmark = [pytest.mark.timeout(900), pytest.mark.filterwarnings("ignore:deprecated$")]

POD_KEY = "pod-key"
TENANTS = {
    "a": {},
    "b": {},
    "red": {"cache_group": "colours"},
    "blue": {"cache_group": "colours"},
    "small": {"tokens_per_minute": 600},
    "large": {"tokens_per_minute": 10**6},
}
SETTINGS = {
    "tenants": {name: {"keys": [f"key-{name}"], **more} for name, more in TENANTS.items()},
    "aliases": {"chat": "smol"},
    "pod_api_key": POD_KEY,
    "cache_secret": secrets.token_hex(),
    "log_requests": True,
    "log_format": "json",
}
PATHS = {
    "chat": "/v1/chat/completions",
    "completions": "/v1/completions",
    "responses": "/v1/responses",
    "messages": "/v1/messages",
    "generate": "/inference/v1/generate",
    "batch": "/v1/chat/completions/batch",
}
WAYS = [(api, stream) for api in PATHS for stream in (False, True) if (api, stream) != ("batch", 1)]
LONG_REPLY = 6000  # tokens, which take half a minute
READ_EVENTS = 30  # before a client leaves

each_way = pytest.mark.parametrize(("api", "stream"), WAYS)
each_client = pytest.mark.parametrize(
    ("api", "library"), [("chat", openai), ("messages", anthropic)], ids=["openai", "anthropic"]
)


class Tokens(NamedTuple):
    prompt: int
    cached: int
    output: int


@pytest.fixture(scope="module")
def pod(tmp_path_factory):
    with running_pods(
        ["full"],
        tmp_path_factory.mktemp("pods"),
        flags=["--api-key", POD_KEY, "--enable-scale-out"],
        environment={
            "VLLM_ENABLE_RESPONSES_API_STORE": "1",
            "STANDIN_STEP_MS": "5",
            "STANDIN_REPLY_TOKENS": "8",
        },
    ) as (pod,):
        yield pod


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("gateway") / "log"


@pytest.fixture(scope="module")
def gateway(pod, log):
    (config := log.with_name("settings.yaml")).write_text(json.dumps(SETTINGS))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        with gateway_process(log, "--config", config, "--pod", pod.url) as (gateway, _):
            wait_until(lambda: "loaded the tokenizer" in log.read_text(), 60)
            yield gateway


@pytest.fixture(autouse=True)
def _one_authority(monkeypatch, tmp_path):
    """Each new client would load all of the system's, which outlasts its request."""
    trustme.CA().cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))


@pytest.fixture
def dice(request):
    """Each test has its own prompts, since the pod keeps those of the others."""
    return random.Random(request.node.name)


@pytest.fixture
def text(dice):
    return prose(dice, 100, 200)


@pytest.fixture
def connect(gateway, stack):
    """Gives the official client, with the key sent as that does by default."""

    def connect(tenant, api="chat"):
        key = f"key-{tenant}"
        if api == "messages":
            client = anthropic.Anthropic(base_url=gateway.url, api_key=key, max_retries=0)
        else:
            client = openai_client(gateway, key)
        return stack.enter_context(client)

    return connect


@pytest.fixture
def hit(gateway, pod, connect, text):
    """Sends the test's prompt, and gives the engine's `cached_tokens`, which kvfold predicted."""

    def hit(tenant, api, stream, **fields):
        catch_up(gateway, [pod])
        before = counters(pod)
        headers, cached = ask(connect(tenant, api), api, body(api, text, stream, **fields))
        assert counters(pod).cached - before.cached == cached
        if api != "batch":  # which is routed by load
            assert int(headers["x-kvfold-hit-tokens"]) == cached
        return cached

    return hit


@pytest.fixture
def measure(gateway, pod, log):
    """Gives the access log's lines and the rise of the engine's counters, over some requests."""

    def lines():
        whole = log.read_text().rpartition("\n")[0].split("\n")
        return [json.loads(line) for line in whole if '"kvfold.requests"' in line]

    def is_idle():
        is_open = gateway.get("/kv/v1/decisions").json()["open"]
        return not (is_open or pod.metric("num_requests_running"))

    def measure(*requests):
        wait_until(is_idle)
        known, before = len(lines()), counters(pod)
        for request in requests:
            request()
            wait_until(is_idle)
        logged, pairs = lines()[known:], zip(counters(pod), before, strict=True)
        assert len(logged) == len(requests)
        return logged, Tokens(*(now - then for now, then in pairs))

    return measure


def body(api, text, stream=False, **fields):
    """The text comes first, or all would share a block of the template's own system prompt."""
    hello = [{"role": "user", "content": "Hello"}]
    messages = [{"role": "system", "content": text}, *hello]
    ids = random.Random(str(text)).choices(range(100, 10_000), k=200)
    sampling = {"max_tokens": MAX_TOKENS} | fields.pop("sampling", {})
    own = {
        "chat": {"messages": messages, **sampling},
        "completions": {"prompt": text, **sampling},
        "responses": {"instructions": text, "input": "Hello"},
        "messages": {"system": text, "messages": hello, **sampling},
        "generate": {"token_ids": ids, "sampling_params": sampling},
        "batch": {"messages": [messages], **sampling},
    }
    return {"model": "smol", "stream": stream, **own[api], **fields}


def ask(client, api, body):
    """The reply's headers and its cached tokens, as the official client reads them."""
    stream = body["stream"]
    if stream and api not in ("responses", "messages"):
        body = body | {"stream_options": {"include_usage": True}}
    if api not in APIS:
        with Client(str(client.base_url.join("/"))) as server:  # the clients have no such call
            reply = post(server, api, body, client.api_key)
        last = events_in(reply.text)[-1] if stream else reply.json()
        return reply.headers, last["usage"]["prompt_tokens_details"]["cached_tokens"]
    resource = client.chat.completions if api == "chat" else getattr(client, api)
    extra = {"cache_salt": body.pop("cache_salt")} if "cache_salt" in body else None
    reply = resource.with_raw_response.create(**body, extra_body=extra)
    read = APIS[api].read_stream(list(reply.parse())) if stream else APIS[api].read(reply.parse())
    return reply.headers, read[1]


def events_in(stream):
    lines = stream.splitlines()
    return [json.loads(line[len("data:") :]) for line in lines if line.startswith("data: {")]


def counters(pod):
    with Client(pod.url) as straight:
        page = straight.get("/metrics").text
    names = "prompt_tokens", "prompt_tokens_cached", "generation_tokens"
    found = (re.search(rf"^vllm:{name}_total{{.*}} (\S+)$", page, re.MULTILINE) for name in names)
    return Tokens(*(int(float(each[1])) for each in found))


def total(lines):
    return Tokens(*(sum(line[f"{kind}_tokens"] for line in lines) for kind in Tokens._fields))


def post(server, api, body, key="key-a"):
    return server.post(PATHS[api], json=body, headers=bearer(key)).raise_for_status()


@each_way
def test_no_salt_gives_a_tenant_anothers_blocks(hit, pod, text, api, stream):
    assert hit("a", api, stream) == 0
    assert (own := hit("a", api, stream)) >= 96

    salt = Tenants(Settings(**SETTINGS), "").by_name["a"].salt()
    with (anthropic_client if api == "messages" else openai_client)(pod, POD_KEY) as straight:
        assert ask(straight, api, body(api, text, stream, cache_salt=salt))[1] == own

    for fields in ({}, {"cache_salt": salt}, {"cache_salt": "a"}, {"cache_salt": "None"}):
        assert hit("b", api, stream, **fields) == 0
    assert hit("b", api, stream, cache_salt=salt) == own  # its own, from just now
    assert hit("a", api, stream, cache_salt="a user's") == 0


@each_way
def test_a_cache_group_shares_its_blocks(hit, api, stream):
    assert hit("red", api, stream) == 0
    assert hit("blue", api, stream) >= 96
    assert hit("a", api, stream) == 0


@pytest.mark.parametrize(
    "fields",
    ['"cache_salt": null', '"cache_salt": ""', '"cache_salt": "x", "cache\\u005fsalt": "SALT"'],
    ids=["null", "empty", "twice"],
)
@pytest.mark.parametrize("api", PATHS)
def test_an_odd_salt_reaches_neither_anothers_blocks_nor_unsalted_ones(
    gateway, pod, measure, text, api, fields
):
    post(gateway, api, body(api, text))
    with Client(pod.url) as straight:
        post(straight, api, body(api, text), POD_KEY)
    salt = Tenants(Settings(**SETTINGS), "").by_name["a"].salt()
    raw = f"{json.dumps(body(api, text))[:-1]}, {fields.replace('SALT', salt)}}}"
    headers = bearer("key-b") | {"content-type": "application/json"}
    _, used = measure(lambda: gateway.post(PATHS[api], content=raw, headers=headers))
    assert used.prompt > 100
    assert used.cached == 0


@each_way
def test_the_log_has_the_engines_own_counts(gateway, measure, text, api, stream):
    lines, used = measure(*[lambda: post(gateway, api, body(api, text, stream))] * 2)
    assert total(lines) == used
    assert min(used) > 0
    facts = {(each["tenant"], each["path"], each["status"], each["usage"]) for each in lines}
    assert facts == {("a", PATHS[api], 200, "reported")}


def test_the_log_has_the_engines_counts_for_a_batch(gateway, measure, dice):
    chats = [[{"role": "user", "content": prose(dice, 100, 200)}] for _ in range(3)]
    lines, used = measure(*[lambda: post(gateway, "batch", body("batch", "", messages=chats))] * 2)
    assert total(lines) == used


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", ["chat", "completions", "generate"])
def test_the_log_has_a_prompt_once_where_the_engine_counts_it_for_each_choice(
    gateway, measure, text, api, stream
):
    post(gateway, api, body(api, text))
    (line,), used = measure(lambda: post(gateway, api, body(api, text, stream, sampling={"n": 3})))
    assert used == (3 * line["prompt_tokens"], 3 * line["cached_tokens"], line["output_tokens"])


@pytest.mark.parametrize(
    ("api", "stream", "options"),
    [
        # No field of /v1/messages makes the stand-in's reply long.
        *((api, stream, None) for api, stream in WAYS if api != "messages"),
        ("chat", True, {"include_usage": True, "continuous_usage_stats": True}),
    ],
)
def test_an_aborted_request_is_marked_as_estimated(
    gateway, pod, stack, measure, text, api, stream, options
):
    endless = {"ignore_eos": True, "max_tokens": LONG_REPLY}
    more = {"ignore_eos": True} if api == "responses" else {"sampling": endless}
    request = body(api, text, stream, **more) | ({"stream_options": options} if options else {})

    def leave():
        catch_up(gateway, [pod])
        before = counters(pod).output
        key = b"authorization: Bearer key-a\r\ncontent-type: application/json\r\n"
        with send_and_stay(stack, gateway, request, PATHS[api], key) as client:
            wait_until(lambda: counters(pod).output > before + READ_EVENTS)
            read = b""
            while stream and read.count(b"data:") < READ_EVENTS:
                read += client.recv(1 << 16)

    (whole, left), used = measure(lambda: post(gateway, api, body(api, text, stream)), leave)
    assert (whole["usage"], left["usage"]) == ("reported", "estimated")
    if api == "batch":  # which kvfold does not render, so its prompt is a guess too
        assert left["prompt_tokens"] == len(json.dumps(request)) // 4
    else:
        assert total([whole, left])[:2] == used[:2]
    least = READ_EVENTS - 4 if stream else 0
    assert least <= left["output_tokens"] <= used.output - whole["output_tokens"] < LONG_REPLY


@pytest.mark.parametrize("stream", [False, True])
def test_the_log_has_the_engines_counts_for_several_prompts(gateway, pod, measure, dice, stream):
    request = body("completions", [prose(dice, 100, 200) for _ in range(3)], stream)

    def send():
        catch_up(gateway, [pod])
        post(gateway, "completions", request)

    lines, used = measure(send, send)
    assert total(lines) == used


@pytest.mark.parametrize("options", [None, {"continuous_usage_stats": True}])
@pytest.mark.parametrize("api", ["chat", "completions", "generate"])
def test_a_stream_without_usage_has_the_pods_own_events(gateway, pod, measure, text, api, options):
    long = {"min_tokens": MAX_TOKENS}  # so that however busy the pod is, it has several events
    request = body(api, text, True, stream_options=options, request_id="same", sampling=long)
    replies = []
    (line,), _ = measure(lambda: replies.append(post(gateway, api, request)))
    with Client(pod.url) as straight:
        replies.append(post(straight, api, request, POD_KEY))
    through, direct = (_merged(events_in(each.text)) for each in replies)
    assert through == direct
    assert replies[0].text.endswith("}\n\ndata: [DONE]\n\n")
    assert line["usage"] == "reported"


def _merged(events):
    """Its first event, its last, the shapes of all and its output: a busy pod joins some events."""
    shapes, output = set(), []
    for event in events:
        event.pop("created", None)
        (choice,) = event["choices"]
        output += choice.pop("text", None) or choice.get("delta", {}).pop("content", None) or []
        output += choice.pop("token_ids", None) or []
        choice.pop("usage", None)
        shapes.add(json.dumps(event, sort_keys=True))
    return events[-1], shapes - {json.dumps(events[-1], sort_keys=True)}, output


@pytest.mark.parametrize("stream", [False, True])
def test_a_stored_response_is_its_tenants_alone(connect, text, stream):
    owner = connect("red").responses
    made = owner.create(model="smol", input=text, stream=stream)
    made = list(made)[-1].response if stream else made
    for other in (connect("blue").responses, connect("b").responses):
        other.create(model="smol", input="Mine now", extra_body={"request_id": made.id})
        for call in (other.retrieve, other.cancel):
            with pytest.raises(openai.NotFoundError):
                call(made.id)
        with pytest.raises(openai.NotFoundError):
            other.create(model="smol", input="Go on", previous_response_id=made.id)
    assert owner.retrieve(made.id).usage == made.usage
    following = owner.create(model="smol", input="Go on", previous_response_id=made.id)
    assert following.usage.input_tokens_details.cached_tokens >= 96


@each_way
def test_an_alias_is_its_model(hit, gateway, api, stream):
    assert hit("a", api, stream) == 0
    assert hit("a", api, stream, model="chat") >= 96
    wait_until(lambda: gateway.decisions(1)[-1]["requested_model"] == "chat")
    assert gateway.decisions(1)[-1]["model"] == "smol"


@pytest.mark.parametrize("api", ["chat", "messages"])
def test_an_alias_is_listed(connect, api):
    assert {model.id for model in connect("a", api).models.list()} == {"smol", "chat"}


@each_client
def test_an_unknown_key_is_the_clients_authentication_error(connect, text, api, library):
    with pytest.raises(library.AuthenticationError):
        ask(connect("nobody", api), api, body(api, text))


@each_client
def test_a_limit_is_the_clients_rate_limit_error(connect, text, api, library):
    client = connect("small", api)

    def use_it_up():
        for _ in range(20):
            ask(client, api, body(api, text))

    with pytest.raises(library.RateLimitError) as raised:
        use_it_up()
    headers = raised.value.response.headers
    assert 0 < int(headers["retry-after"]) <= 60
    assert headers[_limit_header(api, "limit")] == "600"
    assert raised.value.body.get("error", raised.value.body)["type"] == "rate_limit_error"


@each_way
def test_a_reply_says_what_is_left_of_the_limit(connect, text, api, stream):
    headers, _ = ask(connect("large", api), api, body(api, text, stream))
    assert int(headers[_limit_header(api, "limit")]) == 10**6
    assert 0 < int(headers[_limit_header(api, "remaining")]) < 10**6
    assert headers[_limit_header(api, "reset")]


def _limit_header(api, name):
    is_anthropic = api == "messages"
    return f"anthropic-ratelimit-tokens-{name}" if is_anthropic else f"x-ratelimit-{name}-tokens"
