"""Open requests, a request's blocks, why a hit ends, and ties."""

import pytest

from kvfold.indexer import Prompt
from kvfold.router.telemetry.kept_prompts import MAX_PROMPTS, MAX_SIZE, KeptPrompts
from tests.proxying import bearer, pause_streams, send_and_stay
from tests.servers import wait_until
from tests.wire import group, offloaded, prompt, removed, stored, tokens


def listed(gateway):
    return gateway.get("/kv/v1/decisions").json()


@pytest.mark.parametrize("client_leaves", [True, False])
def test_a_stream_is_listed_as_open_until_it_ends(stack, start_gateway, a, client_leaves):
    gateway, finish = start_gateway(a.config), pause_streams(a)
    client = send_and_stay(stack, gateway, {"prompt": prompt(2), "stream": True})
    wait_until(lambda: a.running)
    (stream,) = listed(gateway)["open"]
    assert (stream["pod"], stream["prompt_tokens"], listed(gateway)["decisions"]) == ("a", 33, [])
    assert gateway.get(f"/kv/v1/decisions/{stream['number']}/blocks").json()["prompt_tokens"] == 33
    (client.close if client_leaves else finish)()
    assert [each["number"] for each in gateway.decisions(1)] == [stream["number"]]
    assert listed(gateway)["open"] == []


def test_a_requests_blocks_need_the_key_and_show_no_token(start_gateway, a, b):
    gateway = start_gateway(a.config, b.config, admin_key="k")
    gateway.complete(prompt(3, 31337), cache_salt="hush")
    gateway.admin_key = "k"
    route = f"/kv/v1/decisions/{gateway.decisions(1)[0]['number']}/blocks"
    assert gateway.get(route, headers=bearer("wrong")).status_code == 401
    reply = gateway.get(route)
    shown = str(reply.json() | {"t": 0})
    assert ("3133" in shown, "hush" in shown, len(reply.json()["blocks"])) == (False, False, 2)


def test_a_requests_own_pod_comes_first(gateway, a, b):
    pod, _ = gateway.complete(prompt(3))
    other = b if pod == "a" else a
    other.cache(gateway, 2)
    number = gateway.decisions(1)[0]["number"]
    blocks = gateway.get(f"/kv/v1/decisions/{number}/blocks").json()["blocks"]
    assert [(each["pod"], each["hit_tokens"]) for each in blocks] == [(pod, 0), (other.name, 32)]


@pytest.mark.parametrize(
    ("number", "status", "said"),
    [(None, 404, "token ids were unknown"), ("2", 404, "not among the last"), ("x", 400, "number")],
)
def test_blocks_that_cannot_be_shown_get_a_reason(gateway, number, status, said):
    gateway.complete("text")  # there is no tokenizer
    number = number or gateway.decisions(1)[0]["number"]
    reply = gateway.get(f"/kv/v1/decisions/{number}/blocks")
    assert (reply.status_code, said in reply.json()["error"]["message"]) == (status, True)


@pytest.mark.parametrize(
    ("each", "kept"),
    [
        (Prompt([1]), MAX_PROMPTS),
        (Prompt(range(MAX_SIZE // 3)), 3),
        (Prompt([1], cache_salt="x" * (MAX_SIZE // 2)), 1),
        (Prompt([1], mm=[("x" * MAX_SIZE, 0)]), 0),
    ],
)
def test_only_the_newest_prompts_are_kept(each, kept):
    prompts = KeptPrompts()
    for number in range(1000):
        prompts.add(number, each)
    assert [n for n in range(1000) if prompts.get(n)] == list(range(1000 - kept, 1000))


FULL, WINDOW = stored(range(1, 7), tokens(6), **group(0)), group(1, "sliding_window", 32)


@pytest.mark.parametrize(
    ("events", "said"),
    [
        ([FULL], "No more of this prompt can hit, since hits grow by 16 tokens"),
        (
            [FULL, removed([3], group_idx=0)],
            "A hit of 48 tokens needs all of them in full-attention group 0, "
            "but tokens 33 to 48 are not cached.",
        ),
        (
            [FULL, stored(range(1, 7), tokens(6), **WINDOW), removed([1, 5], group_idx=1)],
            "A hit of 80 tokens needs the last 32 of them in sliding-window group 1, but tokens "
            "65 to 80 are not cached. Full attention alone has the first 96 tokens.",
        ),
        (
            [FULL, stored([2], tokens(2), **group(1, "mamba"))],
            "A hit of 48 tokens needs the state that mamba group 1 had at that point",
        ),
        (
            [stored([1, 2, 3], tokens(3)), offloaded([1, 2, 3]), removed([3])],
            "The GPU has 32 tokens, and CPU adds 16. A hit of 48 tokens needs",
        ),
    ],
    ids=["the prompt ends", "full", "window", "mamba", "offloaded"],
)
def test_the_explanation_names_what_is_missing(gateway, a, events, said):
    a.tell(gateway, *events)
    found = gateway.post("/kv/v1/score?blocks=true", json={"tokens": prompt(6)}).json()["blocks"][0]
    assert found["explanation"].startswith(said)
    windows = [each["window"] for each in found["groups"]]
    assert windows == [32 if each["kind"] == "sliding_window" else None for each in found["groups"]]


def test_a_score_names_the_usable_pods_that_tie(gateway, a, b):
    def tied(ids):
        return gateway.post("/kv/v1/score?explain=true", json={"tokens": ids}).json()["tied"]

    a.cache(gateway, 3)
    assert (tied(prompt(3)), tied([5])) == ([], ["b"])
    b.stop()
    wait_until(lambda: not gateway.pod("b")["healthy"])
    assert tied([5]) == []
