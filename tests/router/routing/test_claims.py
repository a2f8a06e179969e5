"""Which of a tenant's requests wait their turn, and what an attempt is found to have used."""

import asyncio

import pytest

from kvfold.router.engines.load import Load
from kvfold.router.engines.usage import Usage
from kvfold.router.routing.claims import used_by
from kvfold.router.routing.messages import Outcome, RouteRequest
from kvfold.router.scheduling.claim import Used
from tests.router.routing.test_backlog import router_for


@pytest.mark.parametrize(
    ("fields", "held"),
    [
        ({"api": "chat"}, 4),
        ({"api": "responses", "uses_engine": False}, 4),  # in the background
        ({"reply_tokens": None}, 4),  # by load
        ({"tenant": ""}, 0),
        ({"uses_engine": False}, 0),
        ({"api": "chat", "stage": "decode"}, 0),
    ],
)
def test_all_that_gives_a_full_engine_new_work_waits(fields, held):
    async def queue_length():
        router, fleet = router_for(["m"])
        fleet.pods["0"].engines[0].observe(Load(0, 0, 0.0, 100), 1.0)
        usual = {"model": "m", "tenant": "a", "guessed_tokens": 100}
        tasks = [
            asyncio.create_task(router.acquire(RouteRequest(**usual | fields))) for _ in range(5)
        ]
        await asyncio.sleep(0)
        assert sum(not task.done() for task in tasks) == router.queue_length()
        return router.queue_length()

    assert asyncio.run(queue_length()) == held


def test_embeddings_take_turns_as_each_is_answered():
    async def order():
        (router, _), served = router_for(["m"]), []

        async def embed(tenant):
            route = await router.acquire(
                RouteRequest(model="m", tenant=tenant, guessed_tokens=8192)
            )
            served.append(tenant)
            await asyncio.sleep(0)
            router.first_token(route)
            router.release(route, Outcome(is_sound=True, has_token=True, usage=Usage(8192)))

        await asyncio.gather(*map(embed, "aaaaabb"))
        return "".join(served)

    assert asyncio.run(order()) == "ababaaa"


@pytest.mark.parametrize(
    ("outcome", "used"),
    [
        (Outcome(is_sound=True, has_token=True, usage=Usage(90, 64, 7)), Used(90, 64, 7)),
        (Outcome(True, True, True, Usage(stream_events=40)), Used(None, None, 40)),
        (Outcome(is_sound=True, was_abandoned=True), Used()),
        (Outcome(has_token=True), Used()),
        (Outcome(), Used()),
    ],
)
def test_what_an_attempt_used(outcome, used):
    assert used_by(outcome, None) == used


def test_streams_that_pass_unseen_hold_up_no_others():
    async def send_many():
        router, _ = router_for(["m"])
        for _ in range(50):
            request = RouteRequest(model="m", api="chat", tenant="a", streams=True, reply_tokens=99)
            acquiring = asyncio.create_task(router.acquire(request))
            await asyncio.sleep(0)
            assert acquiring.done()
            router.lose_sight(acquiring.result())

    asyncio.run(send_many())
