import random
from array import array
from collections import Counter

import pytest

from kvfold.indexer import PrefixIndex, Prompt
from kvfold.router.scheduling import affinity
from kvfold.router.scheduling.costs import HOT_REQUESTS
from kvfold.router.scheduling.scheduler import Load, QueuedRequest, Scheduler, Target
from tests.wire import batch, prompt, stored, tokens


def offers_in(quote):
    """Cheapest first; ties by name."""
    return [quote.demand.offer_at(quote.prices, place) for place in quote.prices.ranked()]


@pytest.fixture
def index():
    return PrefixIndex()


@pytest.fixture
def policy(index):
    return Scheduler(index)


@pytest.fixture
def targets(index):
    return [Target(name, 0, "m", index.add_pod(name, "m")) for name in "abcd"]


def send(policy, targets, ids):
    (ticket,) = policy.submit(QueuedRequest([Prompt(ids)], lambda: targets, may_wait=False), 0.0)
    return ticket


def cache(target, blocks, **fields):
    target.cache.apply(batch(stored(range(blocks), tokens(blocks), **fields)))


def test_the_weighted_hit_decides_between_idle_pods(policy, targets):
    cache(targets[1], 10, medium="CPU")
    cache(targets[2], 9)
    cache(targets[3], 7)
    offers = offers_in(policy.quote(targets, [Prompt(prompt(10))]))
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
    before = [offer.cost for offer in offers_in(policy.quote(targets, [Prompt(prompt(4))]))]
    tickets = [send(policy, targets, prompt(4)) for _ in range(30)]
    for ticket in tickets[::2]:
        policy.first_token(ticket, 0.0)
    for ticket in tickets:
        policy.finish(ticket, 0.0)
    assert [offer.cost for offer in offers_in(policy.quote(targets, [Prompt(prompt(4))]))] == before


def serve(ticket, policy):
    """The pod caches the whole blocks of the prompt, and answers."""
    ids = ticket.prompts[0].tokens
    whole = len(ids) // 16 * 16
    hashes = [hash(tuple(ids[max(0, end - 32) : end])) for end in range(16, whole + 1, 16)]
    ticket.offer.target.cache.apply(batch(stored(hashes, ids[:whole])))
    policy.first_token(ticket, 0.0)
    return ticket


def chat(number, turn):
    return [*tokens(250), *tokens(4 * (turn + 1), start=10_000 + 1000 * number), 7]


@pytest.mark.parametrize("at_once", [1, 6, 32])
def test_chats_on_one_system_prompt_share_the_pods_and_later_turns_stay_put(
    policy, targets, at_once
):
    homes = {}
    for first in range(0, 200, at_once):
        for turn in range(3):
            numbers = range(first, min(first + at_once, 200))
            tickets = {n: serve(send(policy, targets, chat(n, turn)), policy) for n in numbers}
            for number, ticket in tickets.items():
                assert homes.setdefault(number, ticket.offer.target) is ticket.offer.target
                policy.finish(ticket, 0.0)
    assert min(Counter(homes.values())[target] for target in targets) >= 40


def test_two_chats_on_one_system_prompt_each_go_home(policy, targets):
    for turn in range(20):
        for number, home in enumerate(targets[:2]):
            ticket = serve(send(policy, targets if turn else [home], chat(number, turn)), policy)
            assert ticket.offer.target is home
            policy.finish(ticket, 0.0)


def test_a_repeated_prompt_and_a_handful_like_it_go_to_the_pod_that_has_it(policy, targets):
    cache(targets[2], 250)
    for ids in [prompt(250)] * 50 + [chat(number, 0) for number in range(5)]:
        ticket = serve(send(policy, targets, ids), policy)
        assert ticket.offer.target is targets[2]
        policy.finish(ticket, 0.0)


@pytest.mark.parametrize("kind", [list, lambda ids: array("I", ids)])
def test_requests_on_one_new_prefix_are_kept_together_before_any_event(policy, targets, kind):
    tickets = [send(policy, targets, kind(chat(n, 0)) if n else chat(n, 0)) for n in range(8)]
    assert {(t.offer.target.name, t.offer.hit_tokens) for t in tickets} == {("a", 0)}


@pytest.mark.parametrize("other", [{"cache_salt": "s"}, {"lora_name": "l"}, {"mm": [("image", 3)]}])
def test_another_salt_adapter_or_image_shares_nothing_with_a_prompt_in_flight(
    policy, targets, other
):
    send(policy, targets, prompt(250))
    assert offers_in(policy.quote(targets, [Prompt(prompt(250))]))[0].target.name == "a"
    assert offers_in(policy.quote(targets, [Prompt(prompt(250), **other)]))[0].target.name == "b"


def untokenized(policy, targets, conversation):
    ticket = QueuedRequest([], lambda: targets, 500, conversation, may_wait=False)
    policy.submit(ticket, 0.0)
    return ticket


def test_an_untokenized_conversation_has_one_home_whoever_asks(index, targets):
    def homes(targets):
        found = []
        for number in range(100):
            policy = Scheduler(index)
            ticket = untokenized(policy, targets, b"%d" % number)
            policy.finish(ticket, 0.0)
            found.append((ticket.offer.target.name, ticket.offer.hit_tokens))
        return found

    before = homes(targets)
    assert set(before) == {(name, 0) for name in "abcd"}
    assert homes([Target(name, 0, "m") for name in "dcba"]) == before
    assert {old for old, new in zip(before, homes(targets[1:]), strict=True) if old != new} == {
        ("a", 0)
    }


def test_a_conversation_is_remembered_while_it_is_recent_and_its_pod_is_there(
    policy, targets, monkeypatch
):
    def pod_of(name, prompts, among):
        ticket = QueuedRequest(prompts, lambda: among, guessed_tokens=1000, conversation=name)
        policy.submit(ticket, 0.0)
        policy.finish(ticket, 0.0)
        return ticket.offer.target

    monkeypatch.setattr(affinity, "MAX_CONVERSATIONS", 2)
    hashed = pod_of(b"chat", (), targets)
    other = next(target for target in targets if target is not hashed)
    pod_of(b"chat", [Prompt(prompt(4))], [other])
    assert pod_of(b"chat", (), [each for each in targets if each is not other]) is hashed
    for number in range(3):  # each turn keeps it recent
        pod_of(b"%d" % number, [Prompt(prompt(4))], targets)
        assert pod_of(b"chat", (), targets) is other
    for name in (b"one", b"two"):
        pod_of(name, [Prompt(prompt(4))], targets)
    assert pod_of(b"chat", (), targets) is hashed


def test_an_untokenized_conversation_leaves_home_under_load(policy, targets):
    chosen = [untokenized(policy, targets, b"chat").offer.target for _ in range(40)]
    assert len(set(chosen[:4])) == 1
    assert set(chosen) == set(targets)


def best(policy, targets, now):
    return offers_in(policy.quote(targets, [Prompt(prompt(4))], now))[0].target.name


def test_load_from_elsewhere_counts_until_its_reading_is_old(policy, targets):
    policy.observe(targets[0], Load(9, 2, 0.9, 3000), 10.0)
    assert best(policy, targets, 11.0) == "b"  # which has no reading at all
    assert best(policy, targets, 20.0) == "a"


def test_our_own_requests_in_a_reading_are_not_foreign_though_they_have_finished(policy, targets):
    for ticket in [send(policy, targets[:1], prompt(4, start)) for start in range(9)]:
        policy.finish(ticket, 0.5)
    policy.observe(targets[0], Load(9, 2, 0.9, 3000), 1.0)
    assert best(policy, targets, 1.0) == "a"
    policy.observe(targets[0], Load(9, 2, 0.9, 3000), 2.0)
    assert best(policy, targets, 2.0) == "b"


def test_a_prompt_goes_where_it_fits(policy, targets):
    small, large = pods = targets[:2]
    running = [send(policy, [pod], prompt(120, i)) for i, pod in enumerate([small, large, large])]
    for ticket in running:
        policy.first_token(ticket, 0.0)
    policy.observe(small, Load(1, 0, 0.7, 3000), 0.0)
    policy.observe(large, Load(2, 0, 0.1, 40_000), 0.0)
    cheapest = [offers_in(policy.quote(pods, [Prompt(prompt(n, 9))]))[0].target for n in (20, 120)]
    assert cheapest == [small, large]


def test_a_large_fleet_finds_the_one_hit_and_uses_every_pod(index, policy):
    fleet = [Target(f"{i}", 0, "m", index.add_pod(f"{i}", "m")) for i in range(200)]
    cache(fleet[137], 250)
    assert send(policy, fleet, prompt(250)).offer.target is fleet[137]
    together = {send(policy, fleet, [*tokens(250, start=5), n]).offer.target for n in range(8)}
    assert len(together) == 1
    rng = random.Random(0)
    for _ in range(591):
        send(policy, fleet, prompt(8, rng.randrange(10**4, 10**9)))
    assert {target.in_flight for target in fleet if target not in {fleet[137], *together}} <= {
        2,
        3,
        4,
    }
