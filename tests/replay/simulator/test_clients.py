import random

from kvfold.replay.simulator.clients import max_concurrency
from kvfold.replay.simulator.simulation import Setup, simulate
from kvfold.replay.simulator.trace import Request, Served


def request(arrival, total_s):
    return Request(arrival, 100, 50, (), "", served=Served(0, 0, True, total_s=total_s))


def test_a_load_tests_clients_are_counted():
    dice, free_at, requests = random.Random(0), [0.0] * 7, []
    for _ in range(200):
        client = free_at.index(min(free_at))
        requests.append(request(free_at[client], total_s := dice.uniform(1, 3)))
        free_at[client] += total_s + dice.uniform(0, 0.2)
    assert max_concurrency(requests) == 7


def test_independent_arrivals_show_no_limit():
    dice = random.Random(0)
    for span_s in 20, 200, 2000, 20_000:
        arrivals = sorted(dice.uniform(0, span_s) for _ in range(1000))
        assert max_concurrency([request(t, dice.uniform(1, 3)) for t in arrivals]) == 0


def test_time_that_a_request_waits_for_its_client_is_not_measured():
    burst = [Request(0, 8000, 1, range(20 * n, 20 * n + 15), "") for n in range(10)]
    free, limited = (simulate(burst, "smg", Setup(1, max_concurrency=n)) for n in (0, 1))
    assert limited.ttft_max == simulate(burst[:1], "smg", Setup(1)).ttft_max < free.ttft_max / 9
