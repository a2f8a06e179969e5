"""Faults that would serve wrong KV, against a real server, with a mamba group and two ranks."""

from contextlib import closing

import msgspec
import pytest

from kvfold.tier import protocol
from kvfold.tier.client import Client
from kvfold.tier.connection import Connection
from kvfold.tier.copier import Copier
from kvfold.tier.layout import Group
from kvfold.tier.planner import MambaState, Planner, Progress, Store
from kvfold.tier.protocol import TierError
from tests.servers import wait_until
from tests.tier.rig import FULL, MAMBA, PAGE, WINDOW, Memory, kv, namespace, registration, text


def test_another_engine_loads_the_same_bytes(tier, start_engine):
    first, second = start_engine(tier), start_engine(tier)
    assert [client.transport for client in second.clients] == [tier.transport] * 2
    assert first.store(text(1))
    assert second.hit(text(1)) == 4
    assert second.load(text(1))
    assert first.load(text(1))  # into other blocks, as after a reset of its own cache


def test_another_adapter_salt_model_type_or_layout_is_a_miss(tier, start_engine):
    engine = start_engine(tier)
    prompt = text(1, lora="sql", salt="a")
    assert engine.store(prompt)
    for other in (text(1), text(1, lora="sql"), text(1, salt="a"), text(1, lora="law", salt="a")):
        assert (engine.hit(other), engine.load(other)) == (0, False)
    for space in (
        namespace(model="n"),
        namespace(identity="other weights, or another type"),
        namespace(ranks=1),
        namespace(mla=True),
        namespace((FULL, MAMBA, WINDOW)),
        namespace((MAMBA, FULL, Group("sliding_window", 16, window=65))),
    ):
        other = start_engine(tier, space)
        assert (other.hit(prompt), other.load(prompt)) == (0, False)
    assert engine.hit(prompt) == 4


def test_a_hit_needs_every_group_on_every_rank(tier, start_engine):
    engine, prompt = start_engine(tier), text(1, chunks=6)
    assert engine.store(prompt, groups=[1, 2])
    assert engine.hit(prompt) == 0
    assert engine.store(prompt, 1, 2, groups=[0])
    assert engine.ranks[0].store(prompt, 4, 5, groups=[0])
    assert engine.hit(prompt) == 2
    assert not engine.load(prompt, 4, 5)
    assert engine.ranks[1].store(prompt, 4, 5, groups=[0])
    assert engine.hit(prompt) == 5


def test_ranks_with_mla_share_one_copy(tier, start_engine):
    engine = start_engine(tier, namespace(mla=True))
    assert engine.ranks[1].store(text(1))
    used = tier.status().used_bytes
    assert engine.load(text(1))
    assert engine.ranks[0].store(text(1))
    assert tier.status().used_bytes == used


def test_a_load_that_fails_after_a_hit_is_reported_and_not_tried_again(tier, start_engine):
    engine = start_engine(tier)
    assert engine.store(text(1))
    planner, progress = Planner(engine.clients[0]), Progress(text(1))
    assert planner.match(progress, 0) == 128
    chunks = planner.load(
        progress, ([0, 0, 0, 1], [*range(2, 10)], [0] * 4 + [*range(10, 14)]), 128
    )
    assert engine.clients[1].clear()
    copier = Copier(engine.clients[0])
    copier.load("request", chunks, ready=lambda: None)
    copier.wait()
    assert copier.take_outcomes() == ({"request"}, {"request"}, [])
    assert engine.store(text(1))
    progress.has_failed = True
    assert planner.match(progress, 0) == 0
    copier.close()


def test_a_writer_that_dies_shows_nothing_and_its_space_returns(tier, start_engine, start_rank):
    engine, writer = start_engine(tier, namespace(mla=True)), start_rank(tier, mla=True)
    writer.begin("store", 1)
    assert tier.status().used_bytes > 0
    assert (engine.hit(text(1)), engine.load(text(1))) == (0, False)
    writer.kill()
    wait_until(lambda: tier.status().used_bytes == 0, 30)
    assert (tier.status().namespaces[0].chunks, engine.hit(text(1))) == (0, 0)
    assert engine.store(text(1))
    assert engine.load(text(1))


def test_a_store_whose_copy_fails_shows_nothing(tier, start_engine):
    engine, prompt = start_engine(tier, namespace(mla=True)), text(1, chunks=2)
    chunks = engine.ranks[0].chunks(prompt)
    chunks[1].blocks[1][0] = 10**6
    copier = Copier(engine.clients[0])
    copier.store(7, Store(None, chunks, [prompt.content(0), prompt.content(1)]), lambda: None)
    copier.wait()
    assert copier.take_outcomes().stored == [7]
    wait_until(lambda: tier.status().used_bytes == 0)
    assert engine.hit(prompt) == 0
    copier.close()


def test_loading_leaves_alone_the_blocks_that_the_engine_holds(tier, start_engine):
    space = namespace((FULL, Group("mamba", 256)), chunk=256)
    engine, prompt = start_engine(tier, space), text(1, chunks=1, chunk=256)
    assert engine.store(prompt)
    for rank in engine.ranks:
        planner, progress = Planner(rank.client), Progress(prompt)
        for block in range(1, 18):
            rank.memory[block] = kv("before", block)
        assert planner.match(progress, 48) == 208
        assert rank.client.retrieve(planner.load(progress, ([*range(1, 17)], [17]), 208))
        key = space.digest, prompt.hashes()[0]
        assert [rank.memory[block] for block in range(1, 18)] == [
            *(kv("before", block) for block in (1, 2, 3)),
            *(kv(*key, 0, rank.rank, place) for place in range(3, 16)),
            kv(*key, 1, rank.rank, 0),
        ]


def test_a_store_is_not_reported_done_while_its_blocks_are_being_read(tier, start_engine):
    """The scheduler holds a store's blocks until then, whatever becomes of their request."""
    seen = []

    class Watched:
        def __init__(self, pages):
            self.pages, self.attach, self.detach = pages, pages.attach, pages.detach

        def copy(self, *arguments, **options):
            self.pages.copy(*arguments, **options)
            seen.append(copier.take_outcomes().stored)

    engine = start_engine(tier, pages=Watched)
    block_ids = [0, 0], [1, 2, 3, 4], [5, 6, 7, 8]
    for client in engine.clients:
        copier, progress = Copier(client), Progress(text(1))
        store = Planner(client).store(progress, block_ids, 64, [MambaState(0, 9, 64)])
        copier.store(0, store, ready=lambda: None)
        copier.wait()
        assert copier.take_outcomes().stored == [0]
    assert (seen, engine.hit(text(1))) == ([[], []], 2)


@pytest.mark.parametrize(
    ("layout", "complaint"),
    [
        ({"groups": [{"kind": "ring", "block_size": 16}]}, "'ring'"),
        ({"groups": [{"kind": "mamba", "block_size": 24}]}, "group 0 has blocks of 24 tokens"),
        ({"groups": [{"kind": "sliding_window", "block_size": 16}]}, "a window of 0"),
        ({"page_bytes": [[PAGE, PAGE]]}, "one a group"),
        ({"page_bytes": [[PAGE]] * 3}, "2 ranks do not make 3 equal stages"),
        ({"compression": "fp4"}, "`compression`"),
    ],
)
def test_a_layout_that_is_not_understood_is_refused(start_tier, layout, complaint):
    space = namespace([MAMBA])
    serialized = msgspec.msgpack.encode(msgspec.to_builtins(space.layout) | layout)
    with (
        closing(Connection(start_tier().address, 15)) as connection,
        pytest.raises(TierError) as refusal,
    ):
        connection.ask(registration(space, layout=serialized), protocol.Registered)
    assert "the layout is not understood" in str(refusal.value)
    assert complaint in str(refusal.value)


def test_a_pool_too_small_for_one_chunk_is_named_and_raises_nothing(start_tier, transport, caplog):
    tier, space = start_tier(transport, size=1 << 20), namespace(ranks=32)
    with closing(
        Client(tier.address, "e", space, Memory(3).pages, timeout_s=15, key=tier.key)
    ) as client:
        assert (client.transport, client.look_up(text(1).hashes()).hit) == (None, 0)
    assert "one chunk takes 1572864 bytes, and --size is only" in caplog.text
