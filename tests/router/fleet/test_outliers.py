import random

import pytest

from kvfold.router.fleet.outliers import MEMORY_S, FailureStats


def ejections(failure_rates, requests=5000):
    """Of each engine, when they take requests in turn, ten a second each."""
    fleet, chance = [FailureStats() for _ in failure_rates], random.Random(1)
    for now in (step / 10 for step in range(requests)):
        for engine, rate in zip(fleet, failure_rates, strict=True):
            if engine.is_ejected(now):
                continue
            if chance.random() < rate:
                engine.count([peer for peer in fleet if peer is not engine], now)
            else:
                engine.served()
        assert not all(engine.is_ejected(now) for engine in fleet)
    return [engine.ejections for engine in fleet]


def test_the_pause_grows_and_is_forgotten():
    engine, peers, now, pauses = FailureStats(), [FailureStats()], 0, []
    for _ in range(9):
        engine.count(peers, now)
        pauses.append(next(pause for pause in range(99) if not engine.is_ejected(now + pause)))
        now += pauses[-1]
    assert pauses == [0, 0, 2, 4, 8, 16, 32, 32, 32]
    now += MEMORY_S
    assert [engine.count(peers, now) for _ in range(4)] == [False, False, True, False]
    assert engine.ejected_until == now + 2


@pytest.mark.parametrize("rate", [0.1, 0.67, 1])
def test_only_the_engine_that_fails_more_than_its_peers_is_ejected(rate):
    bad, *good = ejections([rate, 0.005, 0.005, 0.005])
    assert (bad > 5, good) == (True, [0, 0, 0])


def test_engines_that_fail_alike_are_seldom_ejected_and_a_lone_one_never():
    assert ejections([0.01] * 4) == [0] * 4
    assert sum(ejections([1] * 4)) == 0
    assert ejections([1]) == [0]
