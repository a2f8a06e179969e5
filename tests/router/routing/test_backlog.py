"""`Router.backlog_seconds`, on a clock that stands still."""

import asyncio

import pytest

from kvfold.cext.cost.load import work
from kvfold.config import PodConfig, Settings
from kvfold.indexer import Prompt
from kvfold.indexer.service.indexer import Indexer
from kvfold.router.engines.load import Load
from kvfold.router.fleet.fleet import Fleet
from kvfold.router.routing.messages import RouteRequest
from kvfold.router.routing.router import Router
from kvfold.router.scheduling.claim import reply_work
from kvfold.router.scheduling.constants import ATTENTION_TOKENS, FIRST_REPLY_TOKENS, FIRST_SPEED
from tests.wire import prompt

BLOCKS = 2000


def router_for(models, now=lambda: 0.0):
    fleet = Fleet(indexer := Indexer(Settings()))
    for number, model in enumerate(models):
        config = PodConfig(name=str(number), url=f"http://pod-{number}", model=model)
        fleet.add(config).health.set_up(True)
    return Router(Settings(), fleet, indexer, now), fleet


@pytest.mark.parametrize("pods", [1, 2, 5])
def test_the_backlog_is_the_same_wherever_it_waits_and_however_many_pods_there_are(pods):
    async def backlog():
        router, _ = router_for(["busy"] * pods + ["idle"])
        prompts = [[Prompt(prompt(BLOCKS, start))] for start in range(5)]
        requests = [
            RouteRequest(model="busy", api="chat", prompts=p, streams=True) for p in prompts
        ]
        tasks = [asyncio.create_task(router.acquire(request)) for request in requests]
        await asyncio.sleep(0)
        assert router.queue_length() == len(tasks) - pods
        return router.backlog_seconds()

    each_s = work(0, len(prompt(BLOCKS)), ATTENTION_TOKENS) / FIRST_SPEED
    assert asyncio.run(backlog()) == {"busy": pytest.approx(5 * each_s), "idle": 0}


@pytest.mark.parametrize(("tenant", "held"), [("", 0), ("a", 3)])
def test_requests_that_wait_for_memory_count_in_the_gateway_and_in_the_pod(tenant, held):
    async def backlog():
        clock = [0.0]
        router, fleet = router_for(["m"], lambda: clock[0])
        (engine := fleet.pods["0"].engines[0]).observe(Load(0, 0, 0.0, 200), 100.0)
        fields = {"model": "m", "api": "chat", "tenant": tenant, "reply_tokens": None}
        requests = [RouteRequest(prompts=[Prompt(prompt(3, n))], **fields) for n in range(4)]
        tasks = [asyncio.create_task(router.acquire(request)) for request in requests]
        await asyncio.sleep(0)
        clock[0] = 10.0
        engine.observe(Load(len(tasks) - held, 3 - held, 0.9, 200), 100.0)
        assert router.queue_length() == held
        return router.backlog_seconds()["m"]

    each = len(prompt(3)) + reply_work(0, FIRST_REPLY_TOKENS)
    assert asyncio.run(backlog()) == pytest.approx(3 * each / FIRST_SPEED, rel=0.01)
