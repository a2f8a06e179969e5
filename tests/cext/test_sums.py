import random

import prometheus_client

from kvfold.cext.sums import Served, token_classes
from kvfold.router.telemetry.decisions import Decision
from kvfold.router.telemetry.histograms import Histograms


def test_a_histogram_is_exposed_as_the_librarys_is():
    bounds, dice = [0.001, 0.25, 1.0, 50.0], random.Random(1)
    ours = Histograms({"seconds": "Time"}, ["model"], bounds)
    theirs = prometheus_client.Histogram(
        "seconds", "Time", ["model"], buckets=bounds, registry=None
    )
    for value in [0.0, *bounds, *(10 ** dice.uniform(-4, 3) for _ in range(100))]:
        ours["m",][0].observe(value)
        theirs.labels("m").observe(value)
    (own,), (other,) = ours.collect(), theirs.collect()
    assert own.samples == [each for each in other.samples if each.name != "seconds_created"]


def test_two_sums_add_up_to_that_of_all_their_requests():
    dice, parts, whole = random.Random(1), [Served(), Served()], Served()
    for number in range(200):
        decision = Decision("", 0, prompt_tokens=dice.randrange(100), available_tokens=40)
        decision.delivered_tokens, decision.seen_tokens = dice.choices([None, 0, 32, 64], k=2)
        decision.available_on, decision.ttft_s = dice.choice([(None, None), ("b", number / 4)])
        if decision.seen_tokens is not None:
            classes = token_classes(decision)
            assert (sum(classes), min(classes) >= 0) == (decision.prompt_tokens, True)
        dice.choice(parts).add(decision)
        whole.add(decision)
    assert (parts[0] + parts[1]).as_dict() == whole.as_dict()
    assert whole.as_dict()["requests"] == 200


def test_a_pods_absurd_counts_do_not_wrap_around():
    served = Served()
    for _ in range(4):
        served.add(Decision("", 0, prompt_tokens=2**63, delivered_tokens=2**63, seen_tokens=0))
    assert served.as_dict()["hit_tokens"] == 2**65
