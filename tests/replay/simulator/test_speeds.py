"""The speeds that are fitted to a simulated run are those that it had."""

import random

import pytest

from kvfold.replay.simulator import simulation
from kvfold.replay.simulator.pod_model import Speeds
from kvfold.replay.simulator.speeds import fit_speeds
from kvfold.replay.simulator.trace import Request, Served


def recorded(monkeypatch, speeds, streams):
    dice = random.Random(0)
    lengths = [(dice.randint(100, 4000), dice.randint(10, 200)) for _ in range(300)]
    arrivals = sorted(dice.uniform(0, 150 * max(speeds[:2])) for _ in lengths)
    trace = [
        Request(t, length, output, range(100 * n, 100 * n + length // 512), "")
        for n, (t, (length, output)) in enumerate(zip(arrivals, lengths, strict=True))
    ]
    monkeypatch.setattr(simulation, "of_jobs", lambda _, jobs: jobs)
    for job in simulation.simulate(trace, "smg", simulation.Setup(1, warmup=0, speeds=speeds)):
        ttft, total = (t - job.request.arrival for t in (job.first_token_at, job.finished_at))
        yield job.request._replace(served=Served(0, 0, True, 0, ttft if streams else None, total))


@pytest.mark.parametrize("streams", [True, False], ids=["streams", "whole replies"])
@pytest.mark.parametrize("speeds", [Speeds(), Speeds(8, 2), Speeds(0.5, 4)], ids=str)
def test_the_fit_finds_both_factors(monkeypatch, speeds, streams):
    fitted = fit_speeds(list(recorded(monkeypatch, speeds, streams)))
    assert fitted[:2] == pytest.approx(speeds[:2], rel=0.1)


def test_a_few_requests_are_not_fitted(monkeypatch):
    assert fit_speeds(list(recorded(monkeypatch, Speeds(), True))[:5]) is None
