import asyncio
import gc
import threading

import pytest

from kvfold.router.rendering import loader, threads
from kvfold.router.rendering.errors import RenderError
from kvfold.router.rendering.threads import ThreadPool
from tests.servers import wait_until

from .tiny_model import write_model


@pytest.fixture
def gate():
    event = threading.Event()
    yield event
    event.set()


async def outcome(pool, work, budget_s=60):
    try:
        return await pool.run(work, budget_s)
    except RenderError as error:
        return error.reason


async def until(condition):
    await asyncio.to_thread(wait_until, condition)


def test_one_stuck_item_costs_the_others_one_request(gate):
    async def scenario():
        pool = ThreadPool()
        assert await outcome(pool, gate.wait, 0.05) == "slow"
        assert await outcome(pool, lambda: "probe") == "slow"
        await until(lambda: not pool.is_slow)
        assert await outcome(pool, lambda: "done") == "done"

    asyncio.run(scenario())


def test_a_slow_pool_queues_one_probe_and_drops_what_nobody_waits_for(gate):
    async def scenario():
        pool, ran = ThreadPool(), []
        stuck = [outcome(pool, gate.wait, 0.05) for _ in range(threads.THREADS)]
        queued = outcome(pool, lambda: ran.append("queued"), 0.05)
        assert set(await asyncio.gather(*stuck, queued)) == {"slow"}
        for _ in range(5):
            assert await outcome(pool, lambda: ran.append("probe") or True) == "slow"
        gate.set()
        await until(lambda: not pool.is_slow)
        assert ran == ["probe"]

    asyncio.run(scenario())


def test_time_in_the_queue_does_not_make_a_pool_slow(gate):
    async def scenario():
        pool = ThreadPool()
        ahead = [asyncio.create_task(outcome(pool, gate.wait)) for _ in range(threads.THREADS)]
        queued = asyncio.create_task(outcome(pool, lambda: "done", 0.2))
        await asyncio.sleep(0.5)
        gate.set()
        assert await asyncio.gather(queued, *ahead) == ["done", True, True]

    asyncio.run(scenario())


def test_the_wait_for_a_thread_is_bounded(gate, monkeypatch):
    monkeypatch.setattr(threads, "MAX_WAIT_S", 0.1)

    async def scenario():
        pool = ThreadPool()
        ahead = [asyncio.create_task(outcome(pool, gate.wait)) for _ in range(threads.THREADS)]
        await asyncio.sleep(0)
        assert (await outcome(pool, lambda: "done", 0.05), pool.is_slow) == ("slow", False)
        gate.set()
        assert all(await asyncio.gather(*ahead))

    asyncio.run(scenario())


def test_long_bodies_cannot_starve_a_short_one(tmp_path, gate, monkeypatch):
    monkeypatch.setattr(loader, "BUDGET_S", 60)
    monkeypatch.setattr(loader, "MAX_BUDGET_S", 60)

    async def scenario():
        one = loader.Loader(write_model(tmp_path), None)
        long = [asyncio.create_task(one.run(lambda _: gate.wait(), 1 << 20)) for _ in range(20)]
        await asyncio.sleep(0)
        assert await one.run(lambda _: "short", 2000) == "short"
        assert not any(task.done() for task in long)
        gate.set()
        assert all(await asyncio.gather(*long))

    asyncio.run(scenario())


def test_a_pools_threads_end_with_it():
    before = set(threading.enumerate())
    pool = ThreadPool()
    threads = set(threading.enumerate()) - before
    assert asyncio.run(outcome(pool, lambda: "done")) == "done"
    del pool
    wait_until(lambda: (gc.collect(), not any(thread.is_alive() for thread in threads))[1])
