"""Hot spots and herding."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvfold.replay.pod import SimulatedPod
from kvfold.replay.pod.vocabulary import write_tokenizer
from tests.proxying import complete, count_calls, gauges, never_answer, routed, send_and_stay
from tests.servers import wait_until
from tests.wire import prompt, tokens


@pytest.fixture
def four(start_pod):
    return [start_pod(name) for name in "abcd"]


@pytest.mark.parametrize("at_once", [6, 32])
def test_chats_on_one_system_prompt_are_shared_out_and_stay_put(
    enter, start_gateway, tmp_path, at_once
):
    tokenizer = write_tokenizer(tmp_path)
    timing = {"prefill_seconds_per_token": 1e-5, "decode_seconds_per_token": 0.005}
    pods = [enter(SimulatedPod(tokenizer, model="m", blocks=20_000, **timing)) for _ in range(4)]
    gateway = start_gateway(*(pod.url for pod in pods))
    wait_until(lambda: all(pod["subscribed"] for pod in gateway.pods()))
    dice = random.Random(0)
    system = dice.choices(range(300), k=4000)
    chats = [system.copy() for _ in range(200)]
    turns = []
    with ThreadPoolExecutor(at_once) as pool:
        for _ in range(3):
            chats = [chat + dice.choices(range(300), k=200) for chat in chats]
            turns.append(list(pool.map(lambda ids: gateway.complete(ids, max_tokens=8)[0], chats)))
            wait_until(lambda last=chats[-1]: max(gateway.hits(last).values()) > len(last) - 32)
    shares = Counter(turns[0])
    assert len(shares) == 4
    assert min(shares.values()) >= 25, shares
    assert sum(len(set(homes)) == 1 for homes in zip(*turns, strict=True)) >= 180


def test_unrelated_requests_that_arrive_at_once_are_spread(start_gateway, stack, four):
    for pod in four:
        pod.reply = never_answer
    gateway = start_gateway(*(pod.config for pod in four))
    for number in range(64):
        send_and_stay(stack, gateway, {"prompt": prompt(8, 1000 * number)})
    wait_until(lambda: sum(pod.running for pod in four) == 64)
    assert all(14 <= pod.running <= 18 for pod in four)


def test_requests_on_one_new_prefix_are_kept_together(start_gateway, stack, four):
    for pod in four:
        pod.reply = never_answer
    gateway = start_gateway(*(pod.config for pod in four))
    for number in range(8):
        send_and_stay(stack, gateway, {"prompt": tokens(250) + prompt(2, number)})
    wait_until(lambda: sum(pod.running for pod in four) == 8)
    assert max(pod.running for pod in four) >= 7


@pytest.mark.parametrize("page", [gauges(blocks=50_000), 404], ids=["idle", "no metrics"])
def test_a_new_prompt_avoids_a_pod_that_others_keep_busy(start_gateway, a, b, page):
    a.pages["/metrics"], b.pages["/metrics"] = gauges(12, 5, 0.9, blocks=500), page
    read_again = count_calls(a, "/metrics")
    gateway = start_gateway(a.config, b.config)
    read_again(2)
    assert {routed(complete(gateway, prompt=prompt(8, n)))[0] for n in range(6)} == {"b"}
    a.pages["/metrics"] = gauges()
    wait_until(lambda: routed(complete(gateway, prompt=prompt(8, 99)))[0] == "a")
