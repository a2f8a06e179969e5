"""A gateway at its defaults, before two real vLLM pods that want a key.

A client without it learns nothing. A pod that sleeps, freezes or is full costs no request whose
client has had no token.
"""

import contextlib
import itertools
import json
import random
import resource
import socket
import threading
import time

import httpx
import pytest

from kvfold.config.settings import MAX_HELD
from tests.engine.chats import catch_up, prose, serving
from tests.engine.pods import running_pods
from tests.engine.traffic import PATHS, SHAPES, ask, body_of
from tests.servers import NO_AUTHORITIES, Client, wait_until

pytestmark = pytest.mark.timeout(900)

KEY, SECOND_KEY = "pod-key", "second-key"  # the pods take both, and the gateway has the first
MAX_RUNNING, MAX_QUEUED = 40, 48  # requests on a pod; the second counts those that run
STEP_MS = 20
SHORT_REPLY, LONG_REPLY, ENDLESS_REPLY = 8, 300, 8000  # tokens
STALL_S = 30  # within which a frozen pod must lose its traffic
PATIENCE_S = 90
TRAFFIC_GAP_S = 0.1
GENERATE = "/inference/v1/generate"
ORIGIN = "https://app.example"

each_refused_key = pytest.mark.parametrize("key", [None, "wrong"])


@pytest.fixture(scope="module")
def pods(tmp_path_factory):
    flags = (
        f"--api-key {KEY} {SECOND_KEY} --enable-scale-out "
        f"--max-num-seqs {MAX_RUNNING} --max-num-queued-reqs {MAX_QUEUED}"
    )
    with running_pods(
        ["full", "full"],
        tmp_path_factory.mktemp("pods"),
        flags=[*flags.split(), "--allowed-origins", json.dumps([ORIGIN])],
        environment={
            "VLLM_SERVER_DEV_MODE": "1",
            "STANDIN_STEP_MS": str(STEP_MS),
            "STANDIN_REPLY_TOKENS": str(ENDLESS_REPLY),
        },
    ) as pair:
        yield pair


@pytest.fixture(scope="module")
def gateway(pods, tmp_path_factory):
    with serving(pods, tmp_path_factory, KEY) as gateway:
        yield gateway


@pytest.fixture
def dice(request):
    """Each test has its own prompts, since the pods keep those of the others."""
    return random.Random(request.node.name)


@pytest.fixture
def scene(pods, tmp_path_factory, portal, enter, stack, dice):
    """With a gateway of its own, which holds nothing against either pod."""
    wait_until(lambda: not any(map(requests_on, pods)), PATIENCE_S)
    return Scene(
        stack.enter_context(serving(pods, tmp_path_factory, KEY)), pods, portal, enter, dice
    )


def bearer(key):
    return {"authorization": f"Bearer {key}"} if key else {}


def post(server, path, body, key=KEY):
    with Client(server.url) as client:
        return client.post(path, json=body, headers=bearer(key))


def requests_on(pod):
    return pod.metric("num_requests_running") + pod.metric("num_requests_waiting")


def assert_none(outcomes):
    assert not outcomes, "\n".join(["these requests were lost:", *map(str, outcomes)])


class Scene:
    """Clients of one gateway, whose `bad` pod is about to fail."""

    def __init__(self, gateway, pods, portal, enter, dice):
        self.gateway, (self.bad, self.good) = gateway, pods
        self._portal, self._dice = portal, dice
        options = {
            "headers": bearer(KEY),
            "timeout": PATIENCE_S,
            "limits": httpx.Limits(max_connections=None, max_keepalive_connections=0),
            "verify": NO_AUTHORITIES,
            "trust_env": False,
        }
        self._clients = {
            server: enter(httpx.AsyncClient(base_url=server.url, **options))
            for server in (gateway, *pods)
        }

    def start(self, api, stream, prompt, tokens=SHORT_REPLY, server=None):
        """The future of an `Outcome`. Cancelling it is the client's leaving."""
        client = self._clients[server or self.gateway]
        return self._portal.start_task_soon(ask, client, api, stream, prompt, tokens)

    def one_of_each(self, tokens=SHORT_REPLY):
        return [self.start(*shape, prose(self._dice, 30, 60), tokens) for shape in SHAPES]

    def cached_on_bad_pod(self, shapes=SHAPES, words=600):
        """Requests that the gateway would rather send there."""
        requests = [(*shape, prose(self._dice, words, words)) for shape in shapes]
        assert_none(lost([self.start(*request, 1, self.bad) for request in requests]))
        catch_up(self.gateway, [self.bad])
        return requests

    @contextlib.contextmanager
    def traffic(self, requests):
        """Those requests in turn, at a steady rate. Gives a growing list of futures."""
        futures, is_over = [], threading.Event()

        def send():
            for request in itertools.cycle(requests):
                futures.append(self.start(*request))
                if is_over.wait(TRAFFIC_GAP_S):
                    return

        (sender := threading.Thread(target=send)).start()
        try:
            yield futures
        finally:
            is_over.set()
            sender.join()

    @contextlib.contextmanager
    def filled(self, pod, count):
        """By clients that go straight to the pod."""
        futures = [self.start("completions", False, "Hi", ENDLESS_REPLY, pod) for _ in range(count)]
        try:
            wait_until(lambda: requests_on(pod) == count, PATIENCE_S)
            yield
        finally:
            for future in futures:
                future.cancel()

    @contextlib.contextmanager
    def only_the_bad_pod(self):
        """So that requests go there, whatever its load. Afterwards the other can take them."""
        with self.good.asleep():
            wait_until(lambda: not self.is_healthy(self.good))
            yield
        wait_until(lambda: self.is_healthy(self.good))

    def is_healthy(self, pod):
        return self.gateway.pod(pod.name)["healthy"]

    def wait_for_rounds(self, futures, rounds=2):
        """Until the traffic has gone through every shape so many more times."""
        wanted = len(futures) + rounds * len(SHAPES)
        wait_until(lambda: len(futures) >= wanted, PATIENCE_S)

    def assert_is_avoided(self, requests):
        outcomes = wait_for([self.start(*each) for each in requests])
        assert_none([each for each in outcomes if not each.is_whole])
        assert {each.pod for each in outcomes} == {self.good.name}
        assert self.gateway.pod(self.bad.name)["problem"]

    def assert_gets_its_traffic_back(self):
        wait_until(lambda: self.is_healthy(self.bad) and not requests_on(self.bad), PATIENCE_S)

        def serves_what_it_has_cached():
            outcome = self.start(*self.cached_on_bad_pod(SHAPES[:1])[0]).result()
            assert outcome.is_whole, str(outcome)
            return outcome.pod == self.bad.name

        wait_until(serves_what_it_has_cached, PATIENCE_S)
        wait_until(lambda: self.gateway.pod(self.bad.name)["problem"] is None)


def wait_for(futures):
    return [future.result() for future in futures]


def lost(futures):
    """The outcomes that are neither whole nor streams that had begun."""
    return [each for each in wait_for(futures) if not (each.is_whole or each.had_begun)]


def is_cut_unseen(outcome):
    """vLLM calls an aborted response `completed`, so with some text it is like a whole one."""
    return outcome.api == "responses" and outcome.tokens > 0


@each_refused_key
@pytest.mark.parametrize("api", PATHS)
def test_a_refusal_is_the_same_whether_or_not_the_prompt_is_cached(gateway, pods, dice, api, key):
    cached, unknown = (prose(dice, 100, 200) for _ in range(2))
    post(gateway, PATHS[api], body_of(api, cached)).raise_for_status()
    catch_up(gateway, pods)
    assert int(post(gateway, PATHS[api], body_of(api, cached)).headers["x-kvfold-hit-tokens"]) > 90

    bodies = [body_of(api, each, stream=s) for each in (cached, unknown) for s in (False, True)]
    refusals = [post(gateway, PATHS[api], body, key) for body in bodies]
    for refusal in refusals:
        told = {name for name in refusal.headers if name.startswith("x-kvfold-")}
        assert (refusal.status_code, told - {"x-kvfold-request-id"}) == (401, set())
        assert not any(pod.name in refusal.text for pod in pods)
    assert len({refusal.text for refusal in refusals}) == 1
    assert [pod["problem"] for pod in gateway.pods()] == [None, None]


@each_refused_key
@pytest.mark.parametrize("path", ["/v1/models", "/v1/models/smol", "/v1/models/nobody"])
def test_the_models_are_not_shown_without_a_key(gateway, path, key):
    refusal = gateway.get(path, headers=bearer(key))
    assert (refusal.status_code, "smol" in refusal.text) == (401, False)


@pytest.mark.parametrize("key", [KEY, SECOND_KEY])
def test_any_of_the_pods_keys_shows_the_models(gateway, key):
    (card,) = gateway.get("/v1/models", headers=bearer(key)).json()["data"]
    assert card["id"] == gateway.get("/v1/models/smol", headers=bearer(key)).json()["id"] == "smol"
    assert gateway.get("/v1/models/nobody", headers=bearer(key)).status_code == 404


@pytest.mark.parametrize("api", PATHS)
def test_a_key_that_the_gateway_was_not_given_is_routed_by_prefix(gateway, pods, dice, api):
    for pod in pods:
        body = body_of(api, prose(dice, 100, 200))
        post(pod, PATHS[api], body, SECOND_KEY).raise_for_status()
        catch_up(gateway, pods)
        reply = post(gateway, PATHS[api], body, SECOND_KEY)
        assert reply.status_code == 200
        assert int(reply.headers["x-kvfold-hit-tokens"]) > 90


@pytest.mark.parametrize("key", [None, "wrong", KEY])
def test_the_gateways_own_api_needs_the_admin_key(gateway, pods, key):
    score = {"model": "smol", "tokens": [1, 2, 3]}
    reads = ("v1/pods", "v1/status", "v1/decisions", "v1/history", "v1/snapshot", "compat/workers")
    calls = [("GET", path, None) for path in reads] + [
        ("POST", "v1/score", score),
        ("POST", "v1/pods", {"url": pods[0].url, "name": "another"}),
        ("DELETE", f"v1/pods/{pods[0].name}", None),
    ]
    with Client(gateway.url, headers=bearer(key)) as client:
        for method, path, body in calls:
            assert client.request(method, f"/kv/{path}", json=body).status_code == 401, path
    assert [pod["name"] for pod in gateway.pods()] == [pod.name for pod in pods]
    assert gateway.post("/kv/v1/score", json=score).status_code == 200


def test_a_flood_without_the_key_takes_no_room_from_a_client_with_it(scene, pods, stack, dice):
    def long_prompt():
        return dice.choices(range(100, 1000), k=6000)

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2 * MAX_HELD), limits[1]))
    stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
    url = httpx.URL(scene.gateway.url)
    body = json.dumps(body_of("completions", long_prompt(), stream=True))
    head = "POST /v1/completions HTTP/1.1\r\nhost: gateway\r\ncontent-type: application/json"
    request = f"{head}\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()

    with scene.filled(pods[0], MAX_RUNNING), scene.filled(pods[1], MAX_RUNNING):
        # Behind these prefills, the gateway holds whatever it lets in.
        keyed = [scene.start("completions", True, long_prompt()) for _ in range(4)]
        wait_until(lambda: any(pod["in_flight"] for pod in scene.gateway.pods()))
        flood = []
        for _ in range(MAX_HELD + 100):
            flood.append(stack.enter_context(socket.create_connection((url.host, url.port), 60)))
            flood[-1].sendall(request)
        keyed += [scene.start("completions", True, long_prompt()) for _ in pods]
        statuses = {each.recv(12)[9:] for each in reversed(flood)}
    assert_none([each for each in wait_for(keyed) if not each.is_whole])
    assert statuses == {b"401"}


def test_text_is_tokenized_and_detokenized(gateway, pods, dice):
    body = {"model": "smol", "prompt": prose(dice, 10, 20)}
    tokens = post(gateway, "/tokenize", body).json()["tokens"]
    assert tokens == post(pods[0], "/tokenize", body).json()["tokens"]
    reply = post(gateway, "/detokenize", {"model": "smol", "tokens": tokens})
    assert reply.json()["prompt"] == body["prompt"]


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/models"])
@pytest.mark.parametrize(("origin", "status"), [(ORIGIN, 200), ("https://other.example", 400)])
def test_a_preflight_gets_the_pods_answer(gateway, path, origin, status):
    asked = {"access-control-request-method": "POST", "access-control-request-headers": "x-api-key"}
    reply = gateway.options(path, headers={"origin": origin, **asked})
    assert reply.status_code == status
    assert reply.headers.get("access-control-allow-origin") == (origin if status == 200 else None)
    assert reply.headers["access-control-allow-headers"] == "x-api-key"
    assert "x-kvfold-pod" not in reply.headers


@pytest.mark.parametrize("key", [KEY, None])
def test_a_page_may_read_the_replies_that_follow_its_preflight(gateway, key):
    headers = {"origin": ORIGIN, **bearer(key)}
    chat = gateway.post(PATHS["chat"], json=body_of("chat", "Hi"), headers=headers)
    for reply in (chat, gateway.get("/v1/models", headers=headers)):
        assert reply.status_code == (200 if key else 401)
        assert reply.headers["access-control-allow-origin"] == ORIGIN


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_vllms_own_route_is_predicted_exactly(gateway, pods, dice, stream):
    def generate(server, tokens):
        body = {"model": "smol", "token_ids": tokens, "sampling_params": {"max_tokens": 2}}
        body |= {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
        reply = post(server, GENERATE, body).raise_for_status()
        last = json.loads(reply.text.split("data: ")[-2]) if stream else reply.json()
        return reply.headers, last["usage"]["prompt_tokens_details"]["cached_tokens"]

    for pod in pods:
        tokens = dice.choices(range(100, 1000), k=3000)
        generate(pod, tokens[:2000])
        for length, wanted in ((2500, 2000), (3000, 2496), (3000, 2992)):
            catch_up(gateway, pods)
            headers, cached = generate(gateway, tokens[:length])
            assert headers["x-kvfold-pod"] == pod.name
            assert int(headers["x-kvfold-hit-tokens"]) == cached == wanted
    assert post(gateway, GENERATE, {"token_ids": tokens}, key=None).status_code == 401


@pytest.mark.parametrize("level", [0, 1])
def test_a_pod_that_sleeps_under_traffic_costs_no_request(scene, level):
    requests, later = scene.cached_on_bad_pod(), scene.cached_on_bad_pod()
    with scene.traffic(requests) as futures:
        scene.wait_for_rounds(futures)
        with scene.bad.asleep(level):
            futures += [scene.start(*request) for request in later]  # before the gateway knows
            wait_until(lambda: not scene.is_healthy(scene.bad), STALL_S)
            scene.wait_for_rounds(futures)
            scene.assert_is_avoided(later)
            assert "asleep" in scene.gateway.pod(scene.bad.name)["problem"]
            wait_for(futures.copy())  # none of them waits for it to wake
        scene.assert_gets_its_traffic_back()
    assert scene.gateway.metric("retries_total") > 0
    assert_none([each for each in lost(futures) if not is_cut_unseen(each)])


def test_requests_that_wait_on_a_pod_when_it_sleeps_are_served_by_another(scene):
    with scene.filled(scene.bad, MAX_RUNNING):
        with scene.only_the_bad_pod():
            futures = scene.one_of_each()
            wait_until(lambda: scene.bad.metric("num_requests_waiting") == len(SHAPES))
            time.sleep(1)  # a response's first events come at once, long before any token
        with scene.bad.asleep():
            assert_none(lost(futures))
    assert {each.pod for each in wait_for(futures)} == {scene.good.name}


def test_of_requests_that_run_on_a_pod_when_it_sleeps_only_the_streams_are_cut(scene):
    with scene.only_the_bad_pod():
        futures = scene.one_of_each(LONG_REPLY)
        wait_until(lambda: scene.bad.metric("num_requests_running") == len(SHAPES))
        generated = scene.bad.metric("generation_tokens_total") + 5 * len(SHAPES)
        wait_until(lambda: scene.bad.metric("generation_tokens_total") > generated)
    with scene.bad.asleep():
        assert_none([each for each in lost(futures) if not is_cut_unseen(each)])
    for outcome in wait_for(futures):
        if outcome.stream:
            assert (outcome.pod, outcome.tokens < LONG_REPLY) == (scene.bad.name, True)
    # All count as the pod's failures, but the two responses.
    wait_until(lambda: not any(pod["in_flight"] for pod in scene.gateway.pods()))
    assert scene.gateway.metric("pod_failures_total", kind="aborted") == len(SHAPES) - 2


@pytest.mark.parametrize("only_engine", [True, False], ids=["engine", "whole pod"])
def test_a_pod_that_freezes_under_traffic_costs_no_request(scene, only_engine):
    requests, later = scene.cached_on_bad_pod(), scene.cached_on_bad_pod()
    with contextlib.ExitStack() as busy, contextlib.ExitStack() as freezing:
        with scene.only_the_bad_pod():
            futures = busy.enter_context(scene.traffic(requests))
            scene.wait_for_rounds(futures, 1)
            freezing.enter_context(scene.bad.frozen(only_engine=only_engine))
            deadline = time.monotonic() + STALL_S
            caught = scene.one_of_each()
            wait_until(lambda: scene.gateway.pod(scene.bad.name)["in_flight"] >= len(SHAPES))
        wait_until(lambda: not scene.is_healthy(scene.bad), deadline - time.monotonic())
        scene.assert_is_avoided(later)
        wait_for(caught)  # none of them waits for it to thaw
        freezing.close()
        scene.assert_gets_its_traffic_back()
    assert_none(lost(caught + futures))


def test_a_pod_whose_queue_is_full_costs_no_request(scene):
    requests = scene.cached_on_bad_pod(words=4000)  # worth more than its load costs
    with scene.filled(scene.bad, MAX_QUEUED):
        for api, stream, prompt in requests:
            assert post(scene.bad, PATHS[api], body_of(api, prompt, 1, stream)).status_code == 503
        with scene.traffic(requests) as futures:
            scene.wait_for_rounds(futures, 3)
        assert_none(lost(futures))
        assert scene.gateway.metric("retries_total", kind="busy") > 0
    scene.assert_gets_its_traffic_back()
