"""`kvfold simulate` on one recording of real vLLM pods, against its traffic on other fleets."""

import contextlib
import json
import random
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from kvfold.decoder.log import read_log
from kvfold.decoder.records import ResultRecord
from kvfold.replay.log.player import Player
from kvfold.replay.log.requests import Requests
from tests.engine.chats import catch_up, pod_flags, prose
from tests.engine.pods import EnginePod, wait_until_up
from tests.engine.traffic import PATHS, SHAPES, body_of
from tests.ports import free_ports
from tests.servers import gateway_process, run_kvfold, wait_until

pytestmark = pytest.mark.timeout(900)

BLOCKS = 320  # of 16 tokens, on each pod of the recorded fleet
CHATS = 200
HYBRID_BLOCKS, HYBRID_CHATS = 480, 120
SYSTEM_PROMPTS = 4
CLIENTS = 4
THINKING = 20  # between a chat's turns, on average; a new chat begins in each unit of that time
TOLERANCE = 0.03


@contextlib.contextmanager
def pods_of(layout, sizes, logs, *more):
    ports, started = free_ports(3 * len(sizes)), []
    try:
        for number, blocks in enumerate(sizes):
            pod = EnginePod(layout, ports[number :: len(sizes)], logs / f"{number}.log")
            flags = ["--max-model-len", "2048", "--num-gpu-blocks-override", str(blocks), *more]
            pod.start(flags=flags, environment={"VLLM_SERVER_DEV_MODE": "1"})
            started.append(pod)
        wait_until_up(*started)
        yield started
    finally:
        for pod in started:
            pod.kill()


@pytest.fixture(scope="module")
def pods(tmp_path_factory):
    """Three pods of the recorded size, and two of twice that."""
    with pods_of("full", [BLOCKS] * 3 + [2 * BLOCKS] * 2, tmp_path_factory.mktemp("pods")) as pods:
        yield pods


def turns(chats=CHATS):
    """Each turn's chat, its new messages and the most tokens of its reply, in order of arrival."""
    dice, timed = random.Random(0), []
    systems = [prose(dice, 60, 160) for _ in range(SYSTEM_PROMPTS)]
    for chat in range(chats):
        now, new = chat, [{"role": "system", "content": dice.choice(systems)}]
        for _ in range(dice.randint(3, 8)):
            new.append({"role": "user", "content": prose(dice, 20, 80)})
            timed.append((now, chat, new, dice.randint(12, 32)))
            now, new = now + dice.expovariate(1 / THINKING), []
    return [turn[1:] for turn in sorted(timed)]


def ask(gateway, before, new, max_tokens, stream):
    """Return the messages with the reply, which the next turn repeats."""
    messages = [*(before.result() if before else ()), *new]
    body = {"model": "smol", "messages": messages, "max_tokens": max_tokens, "stream": stream}
    usage = {"stream_options": {"include_usage": True}} if stream else {}
    reply = gateway.post(PATHS["chat"], json=body | usage).raise_for_status()
    if stream:
        events = [json.loads(line[5:]) for line in reply.text.splitlines() if "{" in line]
        parts = [choice["delta"] for event in events for choice in event["choices"]]
    else:
        parts = [reply.json()["choices"][0]["message"]]
    text = "".join(part.get("content") or "" for part in parts)
    return [*messages, {"role": "assistant", "content": text}]


def counts(pods):
    """The tokens that hit and those that were looked up, as the engines count them."""
    names = "prefix_cache_hits_total", "prefix_cache_queries_total"
    return [sum(pod.metric(name) for pod in pods) for name in names]


def run(pods, log, chats=CHATS):
    """Record the traffic from empty caches. Return the engines' own counts for it."""
    for pod in pods:
        httpx.post(f"{pod.url}/reset_prefix_cache", trust_env=False, timeout=60).raise_for_status()
    before, stderr, latest = counts(pods), log.with_suffix(".stderr"), {}
    with gateway_process(stderr, *pod_flags(pods), "--record", log) as (gateway, process):
        wait_until(lambda: "loaded the tokenizer" in stderr.read_text(), 120)
        catch_up(gateway, pods)
        with ThreadPoolExecutor(CLIENTS) as pool:
            for chat, *turn in turns(chats):
                latest[chat] = pool.submit(ask, gateway, latest.get(chat), *turn, chat % 2 == 0)
        assert all(last.result() for last in latest.values())
        process.terminate()
        process.wait(60)
    return [round(after - first) for after, first in zip(counts(pods), before, strict=True)]


@pytest.mark.parametrize("retention", ["0", "None"])
@pytest.mark.parametrize("layout", ["swa", "mamba"])
def test_a_hybrid_models_recording_predicts_twice_the_cache(layout, retention, tmp_path):
    log, sizes = tmp_path / "first.jsonl.zst", [HYBRID_BLOCKS] * 2 + [2 * HYBRID_BLOCKS] * 2
    with pods_of(layout, sizes, tmp_path, "--prefix-cache-retention-interval", retention) as pods:
        runs = run(pods[:2], log, HYBRID_CHATS), run(pods[2:], tmp_path / "twice", HYBRID_CHATS)
    measured, simulated = [hit / total for hit, total in runs], []
    for flags in [], ["--cache-tokens", "2x"]:
        line = json.loads(run_kvfold("simulate", log, "--json", *flags, check=True).stdout)
        simulated.append(line["hit_ratio"])
    print(f"hit ratios: {measured=}, {simulated=}")

    assert measured[1] > measured[0] + 2 * TOLERANCE
    assert simulated == pytest.approx(measured, abs=TOLERANCE)


def test_one_recording_predicts_twice_the_cache_and_another_pod(pods, tmp_path):
    log, measured, simulated = tmp_path / "first.jsonl.zst", [], []
    hit, total = run(pods[:2], log)
    requests = list(Requests(Player()).read(read_log(log)))
    classes = [request.decision.token_classes() for request in requests]
    assert (sum(each.hit for each in classes), sum(map(sum, classes))) == (hit, total)
    assert [each.result.output_tokens > 0 for each in requests] == [True] * len(turns())
    assert sum(each.reply_blocks > 0 for each in requests) > len(requests) / 2

    measured.append(hit / total)
    for name, fleet in {"twice": pods[3:], "three": pods[:3]}.items():
        hit, total = run(fleet, tmp_path / f"{name}.jsonl.zst")
        measured.append(hit / total)
    for flags in [], ["--cache-tokens", "2x"], ["--pods", "3"]:
        line = json.loads(run_kvfold("simulate", log, "--json", *flags, check=True).stdout)
        assert line["recorded"]["hit_ratio"] == pytest.approx(measured[0], abs=1e-6)
        simulated.append(line["hit_ratio"])
    print(f"hit ratios: {measured=}, {simulated=}")

    assert min(measured[1:]) > measured[0] + 2 * TOLERANCE
    assert simulated == pytest.approx(measured, abs=TOLERANCE)


def test_a_recording_has_the_length_of_each_output_in_every_api(pods, tmp_path):
    log, stderr = tmp_path / "events.jsonl", tmp_path / "stderr"
    with gateway_process(stderr, *pod_flags(pods[:1]), "--record", log) as (gateway, process):
        wait_until(lambda: "loaded the tokenizer" in stderr.read_text(), 120)
        for tokens, (api, stream) in enumerate(SHAPES, start=5):
            body = body_of(api, "harbour lantern", tokens, stream)
            if stream and api in ("completions", "chat"):
                body["stream_options"] = {"include_usage": True}
            gateway.post(PATHS[api], json=body).raise_for_status()
        gateway.post(PATHS["chat"], json=body_of("chat", "no usage", 20, True)).raise_for_status()
        gateway.decisions(len(SHAPES) + 1)
        process.terminate()
        process.wait(60)
    *results, last = [record for _, record in read_log(log) if isinstance(record, ResultRecord)]
    assert [result.output_tokens for result in results] == list(range(5, 5 + len(SHAPES)))
    assert last.output_tokens is None
    assert 2 < last.stream_events <= 20 + 3  # a slow reader gets several tokens in one
