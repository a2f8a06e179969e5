"""The gateway's prompt is the engine's prompt, or the gateway says why it has none."""

import threading

import pytest

from kvfold.replay.pod import SimulatedPod
from kvfold.replay.pod.vocabulary import write_tokenizer
from kvfold.router.rendering import loader, template
from kvfold.router.rendering.tokenizer import Tokenizer
from tests.captures import DATA, captures, explained, rendering, write_smollm2
from tests.publishing import wait_for_subscriber
from tests.servers import wait_until
from tests.wire import BLOCK, stored

CHAT = "/v1/chat/completions"
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def chat(*texts, system="Be brief."):
    turns = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]
    return {"messages": [{"role": "system", "content": system}, *turns], "max_tokens": 1}


def routed(reply):
    assert reply.status_code == 200, reply.text
    return reply.headers["x-kvfold-pod"], int(reply.headers["x-kvfold-hit-tokens"])


def ready(gateway):
    wait_until(lambda: gateway.get("/ready").is_success)
    return gateway


@pytest.fixture
def local(start_gateway, a, b, tmp_path):
    return ready(start_gateway(a.config, b.config, tokenizer=str(write_tokenizer(tmp_path))))


def test_a_chat_with_tools_and_reasoning_matches_the_engines_blocks(start_gateway, a, tmp_path):
    cases = {case["name"]: case for case in captures("apis.jsonl", "verbatim.jinja")}
    case = cases["chat: tool calls, reasoning and template arguments"]
    (ids,), body = case["prompts"], case["body"] | {"model": "m"}
    blocks = (len(ids) - 1) // BLOCK
    options = {"tokenizer": write_smollm2(tmp_path), "chat_template": DATA / "verbatim.jinja"}
    gateway = ready(start_gateway(a.config, **options))
    a.publisher.wait_for_subscriber()
    a.tell(gateway, stored(range(1, blocks + 1), ids[: blocks * BLOCK]))
    assert routed(gateway.post(CHAT, json=body)) == ("a", blocks * BLOCK)
    more_tools = [*body["tools"], {"type": "function", "function": {"name": "g"}}]
    _, hit = routed(gateway.post(CHAT, json=body | {"tools": more_tools}))
    assert 0 < hit < blocks * BLOCK // 2


def test_chats_that_first_differ_after_20000_tokens_each_go_home(start_gateway, enter, tmp_path):
    folder, system = write_tokenizer(tmp_path), " river" * 20_100
    pods = {name: enter(SimulatedPod(folder)) for name in "ab"}
    configs = [{"name": name, "url": pod.url} for name, pod in pods.items()]
    gateway = ready(start_gateway(*configs, tokenizer=str(folder)))
    firsts = {"a": " stone" * 100, "b": " snow" * 100}
    for name, pod in pods.items():
        wait_for_subscriber(pod.publisher)
        gateway.post(pod.url + CHAT, json=chat(firsts[name], system=system)).raise_for_status()
        wait_until(lambda name=name: gateway.pod(name)["blocks"].get("GPU", 0) > 20_200 // BLOCK)
    for name in "bbaab":
        body = chat(firsts[name], "Yes.", "Why?", system=system)
        home, hit = routed(gateway.post(CHAT, json=body))
        assert (home, hit > 20_200) == (name, True)


def test_every_shape_is_forwarded_and_those_not_matched_are_counted(local, a, b):
    parts = [{"type": "text", "text": "Hi"}]
    requests = [
        ("/v1/completions", {"prompt": "Hi"}),
        ("/v1/completions", {"prompt": ["Hi", "there"]}),
        ("/v1/completions", {"prompt": [1, 2, 3]}),
        (CHAT, chat(parts)),
        ("/v1/messages", chat(parts) | {"system": parts}),
        ("/v1/responses", {"input": "Hi"}),
        (CHAT, chat([PICTURE])),
        (CHAT, chat("Hi") | {"chat_template": "own"}),
        (CHAT, {"messages": 7}),
    ]
    for route, body in requests:
        routed(local.post(route, json=body))
    assert len(a.requests + b.requests) == len(requests)
    status = rendering(local)
    assert status["sources"] == {"local": 6, "conversation": 2, "none": 1}
    assert status["unrendered"] == {"multimodal": 1, "unsupported": 1, "invalid": 1}


def test_chats_that_nobody_can_render_still_keep_to_their_pods(gateway):
    def homes(*later):
        bodies = [chat([PICTURE, f"Question {number}"], *later) for number in range(20)]
        return [routed(gateway.post(CHAT, json=body))[0] for body in bodies]

    first = homes()
    assert set(first) == {"a", "b"}
    assert homes("Yes.", "Why?") == first


def test_a_stuck_tokenizer_delays_one_request_and_shows_in_the_status(local, monkeypatch, stack):
    unstuck, calls, encode = threading.Event(), [], Tokenizer.token_ids
    stack.callback(unstuck.set)

    def stall(self, text):
        calls.append(text)
        unstuck.wait()
        return encode(self, text)

    monkeypatch.setattr(Tokenizer, "token_ids", stall)
    for number in range(10):
        routed(local.post(CHAT, json=chat(f"Question {number}")))
    status = rendering(local)
    assert len(calls) <= 2  # the second is a probe, which nobody waits for
    assert (len(status["degraded"]["slow_tokenizers"]), status["unrendered"]) == (1, {"slow": 10})
    assert explained(local, {"prompt": [1, 2]}, "completions")["prompts"] == [[1, 2]]
    unstuck.set()
    wait_until(lambda: explained(local, chat("Hi"))["prompts"], timeout=30)
    assert rendering(local)["degraded"]["slow_tokenizers"] == []


def test_only_short_work_of_a_proven_tokenizer_runs_on_the_event_loop(local, monkeypatch):
    monkeypatch.setattr(loader, "QUICK_S", 60)  # however busy the machine is
    monkeypatch.setattr(template, "MAX_RUN_ON_LOOP_S", 60)
    in_thread, encode = [], Tokenizer.token_ids

    def noting(self, text):
        if "Question" in text:
            in_thread.append(threading.current_thread().name == "kvfold-render")
        return encode(self, text)

    def ask(text, **options):
        return explained(local, chat(f"Question {len(in_thread)}{text}") | options)["prompt_tokens"]

    monkeypatch.setattr(Tokenizer, "token_ids", noting)
    for _ in range(loader.QUICK_STREAK + 2):
        ask("")
    assert ask(" river" * 4000) > 4000
    assert in_thread == [True] * loader.QUICK_STREAK + [False, False, True]
    monkeypatch.setattr(template, "MAX_RUN_ON_LOOP_S", -1)
    monkeypatch.setattr(loader, "QUICK_S", 0)
    assert ask("", add_generation_prompt=False)  # a new form, so the template must run
    monkeypatch.setattr(template, "MAX_RUN_ON_LOOP_S", 60)
    assert ask("")
    assert in_thread[-2:] == [True, True]
    assert rendering(local)["fallbacks"] == {}


def test_a_prompt_of_128k_tokens_is_rendered(local):
    assert explained(local, chat(" river" * 131_072))["prompt_tokens"] > 131_072
