"""Two pods that share a tier. A load is right if it answers exactly as a pod's own hit does."""

import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvfold.tier.pool import fetch_pool, pool_socket_path
from tests.inference.conftest import BLOCKS
from tests.inference.pods import BLOCK, answer_in, ask, complete, new_prompt, reset
from tests.servers import KVFOLD, run_kvfold, wait_until
from tests.tier.disk.rig import FOR_EVER, Delays

pytestmark = pytest.mark.timeout(900)

HIT = 8 * BLOCK  # twice tiny-hybrid's window
LENGTH = HIT + 10
ROUNDING = 1e-3  # between logprobs that were computed in different batches
DIES_AT_A_LOAD = """
import os, runpy
from kvfold.tier import protocol as p
decode = p.decode_request
p.decode_request = lambda m: os._exit(9) if type(r := decode(m)) is p.PrepareRetrieve else r
runpy.run_module("kvfold.cli", run_name="__main__")
"""


@pytest.fixture
def gateway(start_gateway, tier, second):
    """It knows only the second pod."""
    pod = {"url": second.url, "events": second.events, "replay": second.replay}
    return start_gateway(pod | {"tier": tier.events, "tier_replay": tier.replay})


def own_hit(pod, prompt, **fields):
    """Compute the prompt, and ask again."""
    ask(pod, prompt, max_tokens=1, **fields)
    answer = ask(pod, prompt, **fields)
    assert answer.cached == (len(prompt) - 1) // BLOCK * BLOCK
    return answer


def gap(one, other):
    """Between the first tokens' logprobs."""
    ranked = (sorted(answer.logprobs[0].values()) for answer in (one, other))
    return max(abs(a - b) for a, b in zip(*ranked, strict=True))


def ask_as_predicted(gateway, prompt, own=0, loaded=0, fetched=0, **fields):
    def predicted():
        return gateway.score(prompt, model="smol", **fields)["pods"][0]

    gains = {"GPU": own, "CPU": loaded, "STORAGE": fetched}
    by_medium = {medium: n for medium, n in gains.items() if n}
    wait_until(lambda: predicted()["by_medium"] == by_medium)
    assert predicted()["score"] == pytest.approx(own + 0.8 * loaded + 0.3 * fetched)
    reply = complete(gateway, prompt, **fields)
    hit = int(reply.headers["x-kvfold-hit-tokens"])
    assert hit == answer_in(reply).cached == sum(gains.values())
    return answer_in(reply)


def run_traffic(first, second, fault):
    """Each prompt is stored by one pod and then asked of the other, and `fault` comes midway."""

    def one(number):
        prompt, pods = new_prompt(3 * BLOCK + 5), (first, second)
        computed = ask(pods[number % 2], prompt)
        if number == 4:
            fault()
        again = ask(pods[1 - number % 2], prompt)
        assert gap(computed, again) < ROUNDING
        return again.cached

    with ThreadPoolExecutor(3) as threads:
        hits = list(threads.map(one, range(9)))
    assert (max(hits), hits[4]) == (3 * BLOCK, 0)


def wait_for_pods(tier):
    wait_until(lambda: len(tier.clients()) == 4, 60)


# This one must come first, while the second pod is unused.
def test_the_gateway_predicts_a_load_by_a_pod_that_has_sent_no_event(first, second, gateway):
    prompt = new_prompt(LENGTH)
    expected = own_hit(first, prompt)
    assert second.newest_seq() is None
    assert ask_as_predicted(gateway, prompt, loaded=HIT) == expected


def test_a_second_pod_loads_what_the_first_stored(first, second, tier):
    prompt = new_prompt(LENGTH)
    assert own_hit(first, prompt) == ask(second, prompt)
    assert {client.transport for client in tier.clients() if client.rank == 0} == {"shm"}


def test_doctor_knows_whether_a_pod_is_given_its_tier(first, tier, start_publisher, tmp_path):
    def status(**keys):
        pod = {"url": first.url, "events": first.events, "replay": first.replay, **keys}
        (tmp_path / "pods").write_text(json.dumps({"pods": [pod]}))
        lines = run_kvfold("doctor", "--json", "--config", tmp_path / "pods").stdout.splitlines()
        return next(each["status"] for each in map(json.loads, lines) if each["check"] == "tier")

    assert (status(tier=tier.events), status(tier=start_publisher().events)) == ("ok", "fail")
    assert status() == "ok"  # the pod names it


def test_a_corrupted_pool_would_be_noticed(first, second, tier):
    prompt = new_prompt(LENGTH)
    expected = own_hit(first, prompt)
    pool_socket, _, pool = fetch_pool(pool_socket_path(tier.address), 15)
    with pool_socket, pool:
        pool[:] = bytes(len(pool))
    loaded = ask(second, prompt)
    assert loaded.cached == expected.cached
    assert gap(loaded, expected) > 10 * ROUNDING


def test_a_load_goes_on_from_the_pods_own_hit(first, second, gateway):
    prompt = new_prompt(LENGTH)
    expected = own_hit(first, prompt)
    ask_as_predicted(gateway, prompt[: 5 * BLOCK + 1], loaded=5 * BLOCK)
    assert ask_as_predicted(gateway, prompt, own=5 * BLOCK, loaded=3 * BLOCK) == expected


def test_a_branch_loads_up_to_where_it_parts(first, gateway):
    trunk = new_prompt(LENGTH)
    branch = trunk[: 6 * BLOCK + 10] + new_prompt(15)
    ask(first, trunk)
    loaded = ask_as_predicted(gateway, branch, loaded=6 * BLOCK)
    assert loaded == ask(first, branch)


def test_only_the_same_salt_is_a_hit(first, gateway):
    prompt = new_prompt(2 * BLOCK + 5)
    expected = own_hit(first, prompt, cache_salt="a")
    assert ask_as_predicted(gateway, prompt, loaded=2 * BLOCK, cache_salt="a") == expected
    ask_as_predicted(gateway, prompt, cache_salt="b")
    ask_as_predicted(gateway, prompt)


def test_a_reply_is_stored_too(first, second):
    prompt = new_prompt(2 * BLOCK - 3)
    reply = complete(first, prompt, max_tokens=6, return_token_ids=True)
    chat = prompt + reply.json()["choices"][0]["token_ids"]
    loaded = ask(second, chat)
    assert loaded.cached == 2 * BLOCK
    assert loaded == ask(first, chat)


def evict(pod):
    for _ in range(BLOCKS * BLOCK // HIT):
        ask(pod, new_prompt(LENGTH), max_tokens=1)


@pytest.mark.parametrize("lose", [evict, reset])
def test_a_pod_loads_what_it_has_lost(first, lose):
    prompt = new_prompt(LENGTH)
    expected = own_hit(first, prompt)
    lose(first)
    before = first.metric("external_prefix_cache_hits_total")
    assert ask(first, prompt) == expected
    wait_until(lambda: first.metric("external_prefix_cache_hits_total") == before + HIT)


def test_killing_the_server_fails_no_request_and_pods_find_the_next(first, second, tier):
    run_traffic(first, second, tier.kill)
    wait_for_pods(tier.start())
    prompt = new_prompt(LENGTH)
    assert own_hit(first, prompt) == ask(second, prompt)


def test_freezing_the_server_fails_no_request(first, second, tier):
    try:
        run_traffic(first, second, lambda: tier.process.send_signal(signal.SIGSTOP))
    finally:
        tier.kill()


@pytest.fixture
def delays(tier, tmp_path, monkeypatch):
    """Gives the tier a disk level, whose calls can be delayed."""
    tier.kill()
    delays, flags = Delays(tmp_path), ["--disk", str(tmp_path / "disk"), "--disk-size", "1GiB"]
    monkeypatch.setattr(tier, "command", delays.around([*tier.command, *flags]))
    wait_for_pods(tier.start())
    yield delays
    tier.kill()


def test_a_prompt_comes_back_from_disk_after_the_tier_was_killed(
    first, second, tier, delays, gateway
):
    prompts = [new_prompt(LENGTH) for _ in range(3)]
    expected = [own_hit(first, prompt) for prompt in prompts]
    wait_until(lambda: not tier.status().disk.write_queue_chunks)
    tier.kill()
    wait_for_pods(tier.start())
    assert tier.status().used_bytes == 0
    delays.set(tokens_per_s=HIT / 3)
    ask(second, new_prompt(LENGTH), max_tokens=1)  # so that it knows how fast it computes
    wait_until(lambda: tier.status().disk.read_bytes_per_second)
    assert ask_as_predicted(gateway, prompts[0], fetched=HIT) == expected[0]
    assert tier.status().fetches.fetches == 1

    delays.set(tokens_per_s=HIT / 3, preadv=FOR_EVER)
    computed = ask(second, prompts[1])
    assert (computed.cached, tier.status().fetches.late_reads > 0) == (0, True)
    assert gap(computed, expected[1]) < ROUNDING
    ask_as_predicted(gateway, prompts[2])  # the tier has withdrawn what its hung disk holds


def test_a_load_that_fails_is_recomputed(first, second, tier, monkeypatch):
    tier.kill()
    command = [sys.executable, "-c", DIES_AT_A_LOAD, *tier.command[len(KVFOLD) :]]
    monkeypatch.setattr(tier, "command", command)
    wait_for_pods(tier.start())
    prompt = new_prompt(LENGTH)
    computed, recomputed = ask(first, prompt), ask(second, prompt)
    assert tier.process.wait(15) == 9
    assert recomputed.logprobs == computed.logprobs
    assert recomputed.cached == 0
