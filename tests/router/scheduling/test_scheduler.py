import random
from array import array
from collections import Counter

import pytest

from kvfold.config import MediumWeights
from kvfold.indexer import PrefixIndex, Prompt
from kvfold.router.engines.load import Load
from kvfold.router.routing.scores import scores_of
from kvfold.router.scheduling import constants
from kvfold.router.scheduling.constants import HOT_REQUESTS
from kvfold.router.scheduling.costs import Lookup
from kvfold.router.scheduling.scheduler import QueuedRequest, Scheduler
from kvfold.router.scheduling.target import Target
from tests.wire import batch, prompt, stored, tokens


def candidates(scheduler, targets, prompts, now=0.0):
    """Cheapest first; ties by name."""
    costs = scheduler.score(lookup := Lookup(prompts), targets, now)
    return [lookup.candidate(costs, place) for place in costs.ranked()]


def observe(target, load, now):
    target.observe(load, now + constants.READING_TTL_S)


@pytest.fixture
def index():
    return PrefixIndex()


@pytest.fixture
def scheduler(index):
    return Scheduler(index.score)


@pytest.fixture
def targets(index):
    return [Target(name, 0, "m", index.add_pod(name, "m")) for name in "abcd"]


def send(scheduler, targets, ids):
    (request,) = scheduler.submit(
        QueuedRequest([Prompt(ids)], lambda: targets, may_wait=False), 0.0
    )
    return request


def cache(target, blocks, **fields):
    target.cache.apply(batch(stored(range(blocks), tokens(blocks), **fields)))


def test_the_weighted_hit_decides_between_idle_pods(scheduler, targets):
    cache(targets[1], 10, medium="CPU")
    cache(targets[2], 9)
    cache(targets[3], 7)
    costs = scheduler.score(lookup := Lookup([Prompt(prompt(10))]), targets)
    pods = scores_of(lookup, costs, targets).pods
    assert [(each.pod, each.hit_tokens, each.score) for each in pods] == [
        ("c", 144, 144),
        ("b", 160, 128),
        ("d", 112, 112),
    ]
    assert [costs.targets[place].name for place in costs.ranked()] == [*"cbda"]


def prefill_of(scheduler, target, ids):
    return candidates(scheduler, [target], [Prompt(ids)])[0].cost.prefill


@pytest.mark.parametrize("blocks", [10, 5000])
def test_loading_a_token_costs_the_same_in_a_prompt_of_any_length(scheduler, targets, blocks):
    cache(targets[0], blocks)
    cache(targets[1], blocks, medium="CPU")
    on_gpu, on_cpu = (prefill_of(scheduler, each, prompt(blocks)) for each in targets[:2])
    assert (on_cpu - on_gpu) / (16 * blocks) == pytest.approx(0.2, abs=0.01)


def test_a_medium_costs_more_as_its_weight_falls_and_at_0_is_worth_nothing(
    index, scheduler, targets
):
    cache(targets[0], 5000)
    cache(targets[1], 5000, medium="CPU")
    prefills = []
    for tenths in range(10, -1, -1):
        index.set_weights(MediumWeights(CPU=tenths / 10))
        prefills.append(prefill_of(scheduler, targets[1], prompt(5000)))
    assert prefills == sorted(set(prefills))
    cached, cold = (prefill_of(scheduler, targets[n], prompt(5000)) for n in (0, 2))
    assert [prefills[0], prefills[-1]] == pytest.approx([cached, cold])


def test_what_a_request_in_flight_loads_is_not_loaded_again(scheduler, targets):
    cache(targets[0], 5000, medium="CPU")
    first = send(scheduler, targets, prompt(5000)).assigned.cost.prefill
    assert prefill_of(scheduler, targets[0], prompt(5000)) < 0.05 * first


def test_a_hot_prefix_is_loaded_from_a_tier_before_it_is_computed_again(scheduler, targets):
    cache(targets[0], 250)
    cache(targets[2], 250, medium="CPU")
    names = [send(scheduler, targets, [*tokens(250), i]).assigned.target.name for i in range(10)]
    assert names == ["a"] * HOT_REQUESTS + ["c"] * 2


def test_ties_rotate(scheduler, targets):
    names = ""
    for _ in range(8):
        request = send(scheduler, targets, prompt(1))
        names += request.assigned.target.name
        scheduler.finish(request, 0.0)
    assert names == "abcdabcd"


def test_a_burst_of_new_prompts_is_spread(scheduler, targets):
    requests = [send(scheduler, targets, prompt(8, start)) for start in range(64)]
    assert Counter(request.assigned.target for request in requests) == dict.fromkeys(targets, 16)


def test_a_hit_is_kept_under_some_load_and_given_up_behind_a_long_prefill(scheduler, targets):
    cache(targets[0], 16)
    for start in range(4):
        send(scheduler, targets[:1], prompt(16, start))
    assert send(scheduler, targets, prompt(16)).assigned.target.name == "a"
    long_prefill = send(scheduler, targets[:1], prompt(200, start=0))
    diverted = send(scheduler, targets, prompt(16))
    assert diverted.assigned.target.name == "b"
    scheduler.finish(diverted, 0.0)
    scheduler.first_token(long_prefill, 0.0)
    assert send(scheduler, targets, prompt(16)).assigned.target.name == "a"


@pytest.mark.parametrize(("blocks", "again"), [(100, 0), (500, 8001 * 1.16 - 2048)])
def test_only_a_long_backlog_counts_twice(scheduler, targets, blocks, again):
    send(scheduler, targets[:1], prompt(blocks))
    (offer,) = candidates(scheduler, targets[:1], [Prompt([7])])
    context = constants.DECODE_WEIGHT * 16 * blocks
    assert offer.cost.sharing - context == pytest.approx(again, abs=2)


def test_a_hot_prefix_is_copied_to_other_pods(scheduler, targets):
    cache(targets[0], 250)
    names = [send(scheduler, targets, [*tokens(250), i]).assigned.target.name for i in range(24)]
    assert set(names[:HOT_REQUESTS]) == {"a"}
    assert set(names) == set("abcd")


def test_chats_that_share_a_system_prompt_do_not_all_queue_on_its_one_pod(scheduler, targets):
    chats = [tokens(250) + tokens(6, start=10_000 + 100 * i) for i in range(100)]
    for i, chat in enumerate(chats):
        targets[0].cache.apply(
            batch(stored([*range(250), *range(999 + 6 * i, 1005 + 6 * i)], chat))
        )
    homes = Counter()
    for chat in chats:  # each is prefilled before the next comes, and none finishes
        request = send(scheduler, targets, [*chat, 7])
        cache(request.assigned.target, 250)
        scheduler.first_token(request, 0.0)
        homes[request.assigned.target] += 1
    assert min(homes[target] for target in targets) >= 10


def test_the_pods_events_show_how_far_prefill_has_got(scheduler, targets):
    request = send(scheduler, targets, prompt(10))
    cache(request.assigned.target, 4)
    scheduler.recheck(request, 0.0)
    assert round(request.assigned.target.backlog(0.0)) == 6 * 16 + 1


def test_finished_requests_leave_no_load(scheduler, targets):
    cache(targets[0], 4)
    before = [offer.cost for offer in candidates(scheduler, targets, [Prompt(prompt(4))])]
    requests = [send(scheduler, targets, prompt(4)) for _ in range(30)]
    for request in requests[::2]:
        scheduler.first_token(request, 0.0)
    for request in requests:
        scheduler.finish(request, 0.0)
    assert [offer.cost for offer in candidates(scheduler, targets, [Prompt(prompt(4))])] == before


def serve(request, scheduler):
    """The pod caches the whole blocks of the prompt, and answers."""
    ids = request.prompts[0].tokens
    whole = len(ids) // 16 * 16
    hashes = [hash(tuple(ids[max(0, end - 32) : end])) for end in range(16, whole + 1, 16)]
    request.assigned.target.cache.apply(batch(stored(hashes, ids[:whole])))
    scheduler.first_token(request, 0.0)
    return request


def chat(number, turn):
    return [*tokens(250), *tokens(4 * (turn + 1), start=10_000 + 1000 * number), 7]


@pytest.mark.parametrize("at_once", [1, 6, 32])
def test_chats_on_one_system_prompt_share_the_pods_and_later_turns_stay_put(
    scheduler, targets, at_once
):
    homes = {}
    for first in range(0, 200, at_once):
        for turn in range(3):
            numbers = range(first, min(first + at_once, 200))
            requests = {
                n: serve(send(scheduler, targets, chat(n, turn)), scheduler) for n in numbers
            }
            for number, request in requests.items():
                assert homes.setdefault(number, request.assigned.target) is request.assigned.target
                scheduler.finish(request, 0.0)
    assert min(Counter(homes.values())[target] for target in targets) >= 40


@pytest.mark.parametrize(
    ("capacity", "other_tokens", "pause_s", "chats", "moves"),
    [
        (50_000, 10_000, 0, 3, True),
        (50_000, 0, 0, 3, False),  # the prefix itself is no reason
        (50_000, 10_000, 0, 2, False),
        (50_000, 10_000, 4, 3, False),
        (500_000, 10_000, 0, 3, False),
        (None, 10_000, 0, 3, False),
    ],
)
def test_a_new_chat_leaves_a_pod_whose_cache_turns_over_faster(
    scheduler, targets, capacity, other_tokens, pause_s, chats, moves
):
    for target in targets:
        observe(target, Load(0, 0, 0.0, capacity), 0.0)
    for number in range(chats):
        scheduler.finish(first := serve(send(scheduler, targets, chat(number, 0)), scheduler), 0.0)
    (home := first.assigned.target).add_to_cache(other_tokens, 0.0)
    new, old = (
        candidates(scheduler, targets, [Prompt(each)], pause_s)[0].target
        for each in (chat(chats, 0), chat(0, 1))
    )
    assert (new is not home, old is home) == (moves, True)


def test_turnover_does_not_move_a_long_prompt(index, targets, monkeypatch):
    monkeypatch.setattr(constants, "SHORT_PROMPT", 4000)
    test_a_new_chat_leaves_a_pod_whose_cache_turns_over_faster(
        Scheduler(index.score), targets, 50_000, 10_000, 0, 3, moves=False
    )


def test_a_tie_goes_to_the_pod_whose_cache_turns_over_least(scheduler, targets):
    for target, recent in zip(targets, (9000, 3000, 900, 0), strict=True):
        observe(target, Load(0, 0, 0.0, 100_000), 0.0)
        target.add_to_cache(recent, 0.0)
    names = []
    for number in range(4):
        scheduler.finish(request := send(scheduler, targets, [number] * 20), 0.0)
        names.append(request.assigned.target.name)
    assert names == list("cdcd")


def test_two_chats_on_one_system_prompt_each_go_home(scheduler, targets):
    for turn in range(20):
        for number, home in enumerate(targets[:2]):
            request = serve(
                send(scheduler, targets if turn else [home], chat(number, turn)), scheduler
            )
            assert request.assigned.target is home
            scheduler.finish(request, 0.0)


def test_a_repeated_prompt_and_a_handful_like_it_go_to_the_pod_that_has_it(scheduler, targets):
    cache(targets[2], 250)
    for ids in [prompt(250)] * 50 + [chat(number, 0) for number in range(5)]:
        request = serve(send(scheduler, targets, ids), scheduler)
        assert request.assigned.target is targets[2]
        scheduler.finish(request, 0.0)


@pytest.mark.parametrize("kind", [list, lambda ids: array("I", ids)])
def test_requests_on_one_new_prefix_are_kept_together_before_any_event(scheduler, targets, kind):
    requests = [send(scheduler, targets, kind(chat(n, 0)) if n else chat(n, 0)) for n in range(8)]
    assert {(t.assigned.target.name, t.assigned.hit_tokens) for t in requests} == {("a", 0)}


@pytest.mark.parametrize("other", [{"cache_salt": "s"}, {"lora_name": "l"}, {"mm": [("image", 3)]}])
def test_another_salt_adapter_or_image_shares_nothing_with_a_prompt_in_flight(
    scheduler, targets, other
):
    send(scheduler, targets, prompt(250))
    assert candidates(scheduler, targets, [Prompt(prompt(250))])[0].target.name == "a"
    assert candidates(scheduler, targets, [Prompt(prompt(250), **other)])[0].target.name == "b"


def untokenized(scheduler, targets, conversation):
    request = QueuedRequest([], lambda: targets, 500, conversation, may_wait=False)
    scheduler.submit(request, 0.0)
    return request


def test_an_untokenized_conversation_has_one_home_whoever_asks(index, targets):
    def homes(targets):
        found = []
        for number in range(100):
            scheduler = Scheduler(index.score)
            request = untokenized(scheduler, targets, b"%d" % number)
            scheduler.finish(request, 0.0)
            found.append((request.assigned.target.name, request.assigned.hit_tokens))
        return found

    before = homes(targets)
    assert set(before) == {(name, 0) for name in "abcd"}
    assert homes([Target(name, 0, "m") for name in "dcba"]) == before
    assert {old for old, new in zip(before, homes(targets[1:]), strict=True) if old != new} == {
        ("a", 0)
    }


def test_a_conversation_is_remembered_while_it_is_recent_and_its_pod_is_there(
    scheduler, targets, monkeypatch
):
    def pod_of(name, prompts, among):
        request = QueuedRequest(prompts, lambda: among, guessed_tokens=1000, conversation=name)
        scheduler.submit(request, 0.0)
        scheduler.finish(request, 0.0)
        return request.assigned.target

    monkeypatch.setattr(constants, "MAX_CONVERSATIONS", 2)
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


def test_an_untokenized_conversation_leaves_home_under_load(scheduler, targets):
    chosen = [untokenized(scheduler, targets, b"chat").assigned.target for _ in range(40)]
    assert len(set(chosen[:4])) == 1
    assert set(chosen) == set(targets)


def best(scheduler, targets, now):
    return candidates(scheduler, targets, [Prompt(prompt(4))], now)[0].target.name


def test_load_from_elsewhere_counts_until_its_reading_is_old(scheduler, targets):
    observe(targets[0], Load(9, 2, 0.9, 3000), 10.0)
    assert best(scheduler, targets, 11.0) == "b"  # which has no reading at all
    assert best(scheduler, targets, 20.0) == "a"


def test_our_own_requests_in_a_reading_are_not_foreign_though_they_have_finished(
    scheduler, targets
):
    for request in [send(scheduler, targets[:1], prompt(4, start)) for start in range(9)]:
        scheduler.finish(request, 0.5)
    observe(targets[0], Load(9, 2, 0.9, 3000), 1.0)
    assert best(scheduler, targets, 1.0) == "a"
    observe(targets[0], Load(9, 2, 0.9, 3000), 2.0)
    assert best(scheduler, targets, 2.0) == "b"


def test_a_prompt_goes_where_it_fits(scheduler, targets):
    small, large = pods = targets[:2]
    running = [
        send(scheduler, [pod], prompt(120, i)) for i, pod in enumerate([small, large, large])
    ]
    for request in running:
        scheduler.first_token(request, 0.0)
    observe(small, Load(1, 0, 0.7, 3000), 0.0)
    observe(large, Load(2, 0, 0.1, 40_000), 0.0)
    cheapest = [candidates(scheduler, pods, [Prompt(prompt(n, 9))])[0].target for n in (20, 120)]
    assert cheapest == [small, large]


def test_a_large_fleet_finds_the_one_hit_and_uses_every_pod(index, scheduler):
    fleet = [Target(f"{i}", 0, "m", index.add_pod(f"{i}", "m")) for i in range(200)]
    cache(fleet[137], 250)
    assert send(scheduler, fleet, prompt(250)).assigned.target is fleet[137]
    together = {
        send(scheduler, fleet, [*tokens(250, start=5), n]).assigned.target for n in range(8)
    }
    assert len(together) == 1
    rng = random.Random(0)
    for _ in range(591):
        send(scheduler, fleet, prompt(8, rng.randrange(10**4, 10**9)))
    assert {target.in_flight for target in fleet if target not in {fleet[137], *together}} <= {
        2,
        3,
        4,
    }
