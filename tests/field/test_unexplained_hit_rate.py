"""A low hit rate has three usual causes, and the metrics tell them apart."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from tests.servers import wait_until
from tests.wire import prompt


def available_predicted_delivered(gateway, requests):
    gateway.decisions(requests)
    names = ("available", "predicted", "delivered")
    return [gateway.metric(f"{name}_tokens_total", model="m") for name in names]


def test_no_reuse_has_nothing_available(gateway, a, b):
    a.cache(gateway, 8)
    for pod in (a, b):
        pod.report(0)
    for start in range(5):
        gateway.complete(prompt(8, start))
    assert available_predicted_delivered(gateway, 5) == [0, 0, 0]
    assert gateway.metric("prompt_tokens_total", reported="true") == 5 * 129
    assert gateway.metric("requests_total", reason="no_hit") == 5


def test_reuse_given_up_for_load_is_available_but_not_predicted(gateway, a, b):
    a.cache(gateway, 200)
    a.report(3200)
    b.report(0)
    answer, may_answer = a.reply, asyncio.Event()

    async def slowly(request):
        await may_answer.wait()
        return await answer(request)

    a.reply = slowly
    with ThreadPoolExecutor() as pool:
        busy = pool.submit(gateway.complete, prompt(200) + [9] * 60_000)
        wait_until(lambda: a.running)
        try:
            assert gateway.complete(prompt(2)) == ("b", 0)
            assert available_predicted_delivered(gateway, 1) == [32, 0, 0]
        finally:
            a.call_soon(may_answer.set)
    assert busy.result() == ("a", 3200)
    decision = gateway.decisions(2)[0]
    assert (decision["reason"], decision["available_on"]) == ("load", "a")


def test_a_stale_index_predicts_what_is_not_delivered(gateway, a):
    a.cache(gateway, 8)
    a.report(0)
    assert gateway.complete(prompt(8)) == ("a", 128)
    assert available_predicted_delivered(gateway, 1) == [128, 128, 0]
    assert gateway.metric("pod_checks_total", pod="a", verdict="over") == 1
