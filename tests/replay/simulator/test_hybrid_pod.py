"""Where a hybrid model's hits end, and what room its groups take."""

import random

import pytest

from kvfold.replay.pod.block_pool import WINDOW_TOKENS, BlockPool
from kvfold.replay.simulator.baselines import POLICIES
from kvfold.replay.simulator.groups import Group, Keeps
from kvfold.replay.simulator.simulation import Setup, simulate
from kvfold.replay.simulator.trace import Request

FULL = Group(16)
WINDOW = Group(16, window=33, keeps=Keeps.CHECKPOINTS)
MAMBA = Group(16, is_mamba=True, keeps=Keeps.CHECKPOINTS)


def request(arrival, blocks, output=1, size=16, **fields):
    return Request(arrival, size * len(blocks) + 1, output, list(blocks), "", size, **fields)


def last_hit(layout, requests, blocks=1000, policy="round-robin", **setup):
    """In blocks."""
    warmup = 1 - 0.5 / len(requests)
    setup = Setup(1, 16 * blocks, warmup=warmup, layouts=(layout,), **setup)
    last = requests[-1]
    return round(simulate(requests, policy, setup).hit_ratio * last.prompt_tokens / last.block_size)


def branches(count):
    """Prompts of 10 blocks that share 6."""
    return [request(n, [*range(6), *range(100 * n, 100 * n + 4)]) for n in range(1, count + 1)]


@pytest.mark.parametrize(
    ("sparse", "second"),
    [
        (WINDOW, 0),
        (MAMBA, 0),
        (MAMBA._replace(keeps=Keeps.STEP_ENDS), 0),
        (WINDOW._replace(keeps=Keeps.ALL), 6),
        (MAMBA._replace(keeps=Keeps.ALL), 6),
        (Group(16, chunk=64), 6),
    ],
)
def test_a_shared_prefix_hits_once_every_group_has_kept_its_end(sparse, second):
    assert [last_hit((sparse, FULL), branches(count)) for count in (2, 3)] == [second, 6]


@pytest.mark.parametrize(
    ("sparse", "hit"),
    [
        (WINDOW, 4),
        (MAMBA, 4),
        (WINDOW._replace(keeps=Keeps.ALL), 7),
        (MAMBA._replace(keeps=Keeps.STEP_ENDS), 7),
        (MAMBA._replace(keeps=Keeps.CHECKPOINTS_AND_REPLY), 7),
    ],
)
def test_a_reply_hits_only_if_the_group_kept_it(sparse, hit):
    turns = [request(0, range(4), 50, reply=[4, 5, 6]), request(9, range(9))]
    assert last_hit((sparse, FULL), turns) == hit


def test_groups_take_room_in_one_pool():
    trace = [request(0, range(10)), request(1, range(100, 110)), request(2, range(10))]
    assert [last_hit((FULL, MAMBA), trace, blocks) for blocks in (20, 24)] == [0, 10]
    assert last_hit((FULL, MAMBA._replace(alike=3)), trace, 24) == 0


def test_a_merged_block_has_only_one_state():
    prompts = range(10), range(100, 110), range(10)
    trace = [request(n, blocks, size=64) for n, blocks in enumerate(prompts)]
    assert last_hit((FULL, MAMBA), trace, 4 * 21 + 3) == 10


def test_what_was_cached_before_hits_and_so_does_a_tier():
    assert last_hit((WINDOW, FULL), [request(0, range(9), warm_blocks=5)]) == 5
    assert last_hit((WINDOW, FULL), branches(2), tier_tokens=1600) == 6


@pytest.mark.parametrize("policy", POLICIES)
def test_requests_that_fill_the_pool_take_turns(policy):
    trace = [request(0, range(100 * n, 100 * n + 10), 20, reply=()) for n in range(5)]
    assert last_hit((WINDOW, MAMBA, FULL), trace, 12, policy) == 0


@pytest.mark.parametrize(
    ("name", "sparse"),
    [
        ("swa", WINDOW._replace(window=WINDOW_TOKENS)),
        ("mamba", MAMBA._replace(keeps=Keeps.CHECKPOINTS_AND_REPLY)),
    ],
)
def test_with_room_for_all_it_hits_as_the_block_pool_does(name, sparse):
    dice, pool, ids = random.Random(0), BlockPool(name, 20_000), {}
    chats, trace, hit = [[]], [], 0

    def blocks(tokens):
        ends = range(16, len(tokens) + 1, 16)
        return [ids.setdefault(tuple(tokens[:end]), len(ids)) for end in ends]

    for n in range(150):
        before = dice.choice(chats)
        kept = before[: dice.choice([len(before), len(before) // 2])]
        prompt = kept + [dice.randrange(9999) for _ in range(dice.randint(1, 200))]
        running = pool.admit(prompt, output := dice.randint(1, 60))
        for _ in range(output):
            pool.step(running, dice.randrange(9999))
        pool.finish(running)
        chats.append(running.tokens)
        hit += running.cached_tokens
        reply = blocks(running.tokens[:-1])[len(prompt) // 16 :]
        trace.append(Request(n, len(prompt), output, blocks(prompt), "", 16, reply=reply))
    setup = Setup(1, 16 * 20_000, warmup=0, layouts=((sparse, FULL),))
    ratio = hit / sum(each.prompt_tokens for each in trace)
    assert simulate(trace, "round-robin", setup).hit_ratio == round(ratio, 6)
