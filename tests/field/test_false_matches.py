"""What is cached of one prompt is never credited to another."""

import pytest
from aiohttp import web

from tests.scripted import source_of, usage
from tests.servers import wait_until
from tests.wire import batch, group, prompt, removed, stored, tokens

FULL, WINDOW = group(0), group(1, "sliding_window", 32)


def image(name):
    return {"mm": [{"hash": name, "offset": 35, "length": 20}]}


def test_a_match_needs_its_blocks_in_order_and_without_a_hole(gateway, a):
    x, y = tokens(2), tokens(2, start=5000)
    a.tell(gateway, stored([1, 2, 3, 4], x + y))
    assert [gateway.hits(ids) for ids in ([*x, *y, 7], [*y, *x, 7])] == [{"a": 64}, {}]
    a.tell(gateway, removed([3]))
    assert gateway.hits([*x, *y, 7]) == {"a": 32}


@pytest.mark.parametrize(
    ("fields", "same", "other", "unaffected"),
    [
        (
            {"lora_name": "sql", "extra_keys": [["sql"]] * 4},
            {"lora_name": "sql"},
            {"lora_name": "law"},
            {},
        ),
        (
            {"extra_keys": [["mine"], None, None, None]},
            {"cache_salt": "mine"},
            {"cache_salt": "yours"},
            {},
        ),
        (
            {"extra_keys": [None, None, [["cat", 3]], [["cat", -13]]]},
            image("cat"),
            image("dog"),
            {"a": 32},
        ),
    ],
    ids=["adapter", "salt", "image"],
)
def test_another_key_or_none_ends_the_match_at_the_first_block_affected(
    gateway, a, fields, same, other, unaffected
):
    a.cache(gateway, 4, **fields)
    assert gateway.hits(prompt(4), **same) == {"a": 64}
    assert gateway.hits(prompt(4), **other) == gateway.hits(prompt(4)) == unaffected


def test_a_window_may_drop_its_early_blocks_but_makes_no_match_alone(gateway, a):
    hashes = range(1, 9)
    a.tell(gateway, stored(hashes, tokens(8), **FULL), stored(hashes, tokens(8), **WINDOW))
    assert a.tell(gateway, removed(hashes[:6], group_idx=1))["blocks"] == {"GPU": 10}
    assert [gateway.hits(prompt(blocks)) for blocks in (8, 6)] == [{"a": 128}, {}]
    a.tell(gateway, stored(hashes[:6], tokens(6), **WINDOW), removed(hashes, group_idx=0))
    assert gateway.hits(prompt(8)) == {}


def test_a_windows_last_hashes_are_not_taken_for_its_first_blocks(gateway, a, b):
    last_two = stored([15, 16], tokens(16), **WINDOW)
    a.tell(gateway, last_two, stored(range(1, 17), tokens(16), **FULL))
    b.tell(gateway, last_two | {"group_idx": 0})  # a model with no other group
    assert gateway.hits(prompt(2)) == {}
    assert gateway.hits(prompt(16)) == {"a": 256, "b": 256}


def test_ranks_are_kept_apart_and_a_hit_on_one_is_steered_there(start_gateway, start_publisher, a):
    second = start_publisher()
    a.pages["/kv_event_sources"]["1"] = source_of(second)
    second.publish(batch(stored([1], tokens(1)), dp_rank=1))
    gateway = start_gateway(a.config)
    wait_until(lambda: [pod["last_seq"] for pod in gateway.pods()] == [None, 0])
    a.publisher.wait_for_subscriber()
    a.publish(stored([1], tokens(1, start=0)))
    a.tell(gateway, removed([1]))

    ranks = [(pod["dp_rank"], pod["last_seq"], pod["blocks"]) for pod in gateway.pods()]
    assert ranks == [(0, 1, {}), (1, 0, {"GPU": 1})]
    assert [pod["dp_rank"] for pod in gateway.score(prompt(1))["pods"]] == [1]
    assert [gateway.complete(prompt(1)) for _ in range(2)] == [("a", 16)] * 2
    assert [request.headers["x-data-parallel-rank"] for request, _ in a.requests] == ["1", "1"]


@pytest.mark.parametrize("declared", [{}, {"dp_size": 2}], ids=str)
def test_a_pod_with_an_engines_later_ranks_is_told_its_own_numbers(
    start_gateway, start_publisher, a, declared
):
    last = start_publisher()
    a.pages["/kv_event_sources"] = {"2": source_of(a.publisher), "3": source_of(last)}
    last.publish(batch(stored([1], tokens(1)), dp_rank=3))
    gateway = start_gateway(a.config | declared)
    wait_until(lambda: {p["dp_rank"]: p["last_seq"] for p in gateway.pods()} == {2: None, 3: 0})
    assert gateway.complete(prompt(1)) == ("a", 16)
    assert a.requests[0][0].headers["x-data-parallel-rank"] == "1"


def test_a_response_that_another_rank_may_have_served_is_not_checked(
    start_gateway, start_publisher, a
):
    a.pages["/kv_event_sources"]["1"] = source_of(start_publisher())
    a.pages["/v1/responses/render"] = {"token_ids": prompt(1)}
    gateway = start_gateway(a.config)
    a.publisher.wait_for_subscriber()
    a.cache(gateway, 1)

    async def missed(request):
        return web.json_response({"usage": usage(17, 0)})

    a.reply = missed
    assert (
        gateway.post("/v1/responses", json={"input": "Hi"}).headers["x-kvfold-hit-tokens"] == "16"
    )
    assert gateway.checks("a", 1)["checked"] == 0
