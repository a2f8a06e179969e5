from collections import Counter

import pytest

from kvfold.indexer import PrefixIndex, Prompt
from kvfold.router.policy import HOT_REQUESTS, Policy, Target, Ticket
from tests.wire import batch, prompt, stored, tokens


@pytest.fixture
def index():
    return PrefixIndex()


@pytest.fixture
def policy(index):
    return Policy(index)


@pytest.fixture
def targets(index):
    return [Target(name, 0, "m", index.add_pod(name, "m")) for name in "abcd"]


def send(policy, targets, ids):
    (ticket,) = policy.submit(Ticket([Prompt(ids)], lambda: targets, may_wait=False), 0.0)
    return ticket


def cache(target, blocks, **fields):
    target.cache.apply(batch(stored(range(blocks), tokens(blocks), **fields)))


def test_the_weighted_hit_decides_between_idle_pods(policy, targets):
    cache(targets[1], 10, medium="CPU")
    cache(targets[2], 9)
    cache(targets[3], 7)
    offers = policy.quote(targets, [Prompt(prompt(10))]).offers
    assert [(o.target.name, o.hit_tokens, o.score) for o in offers] == [
        ("c", 144, 144),
        ("b", 160, 128),
        ("d", 112, 112),
        ("a", 0, 0),
    ]


def test_ties_rotate(policy, targets):
    names = ""
    for _ in range(8):
        ticket = send(policy, targets, prompt(1))
        names += ticket.offer.target.name
        policy.finish(ticket, 0.0)
    assert names == "abcdabcd"


def test_a_burst_of_new_prompts_is_spread(policy, targets):
    tickets = [send(policy, targets, prompt(8, start)) for start in range(64)]
    assert Counter(ticket.offer.target for ticket in tickets) == dict.fromkeys(targets, 16)


def test_a_hit_is_kept_under_some_load_and_given_up_behind_a_long_prefill(policy, targets):
    cache(targets[0], 16)
    for start in range(4):
        send(policy, targets[:1], prompt(16, start))
    assert send(policy, targets, prompt(16)).offer.target.name == "a"
    long_prefill = send(policy, targets[:1], prompt(200, start=0))
    diverted = send(policy, targets, prompt(16))
    assert diverted.offer.target.name == "b"
    policy.finish(diverted, 0.0)
    policy.first_token(long_prefill, 0.0)
    assert send(policy, targets, prompt(16)).offer.target.name == "a"


def test_a_hot_prefix_is_copied_to_other_pods(policy, targets):
    cache(targets[0], 250)
    names = [send(policy, targets, [*tokens(250), i]).offer.target.name for i in range(24)]
    assert set(names[:HOT_REQUESTS]) == {"a"}
    assert set(names) == set("abcd")


def test_chats_that_share_a_system_prompt_do_not_all_queue_on_its_one_pod(policy, targets):
    chats = [tokens(250) + tokens(6, start=10_000 + 100 * i) for i in range(100)]
    for i, chat in enumerate(chats):
        targets[0].cache.apply(
            batch(stored([*range(250), *range(999 + 6 * i, 1005 + 6 * i)], chat))
        )
    homes = Counter()
    for chat in chats:  # each is prefilled before the next comes, and none finishes
        ticket = send(policy, targets, [*chat, 7])
        cache(ticket.offer.target, 250)
        policy.first_token(ticket, 0.0)
        homes[ticket.offer.target] += 1
    assert min(homes[target] for target in targets) >= 10


def test_the_pods_events_show_how_far_prefill_has_got(policy, targets):
    ticket = send(policy, targets, prompt(10))
    cache(ticket.offer.target, 4)
    policy.recheck(ticket, 0.0)
    assert round(ticket.offer.target.backlog(0.0)) == 6 * 16 + 1


def test_finished_requests_leave_no_load(policy, targets):
    cache(targets[0], 4)
    before = [offer.cost for offer in policy.quote(targets, [Prompt(prompt(4))]).offers]
    tickets = [send(policy, targets, prompt(4)) for _ in range(30)]
    for ticket in tickets[::2]:
        policy.first_token(ticket, 0.0)
    for ticket in tickets:
        policy.finish(ticket, 0.0)
    assert [offer.cost for offer in policy.quote(targets, [Prompt(prompt(4))]).offers] == before
