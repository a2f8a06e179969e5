"""When a `Queue` asks the index about unstreamed prefills."""

import asyncio

from kvfold.indexer import Prompt
from kvfold.router.routing.queue import Queue
from kvfold.router.scheduling.constants import FIRST_RECHECK_S
from kvfold.router.scheduling.scheduler import QueuedRequest, Scheduler
from kvfold.router.scheduling.target import Target


def test_each_is_first_rechecked_after_its_own_pause_unless_it_has_ended():
    async def waits():
        loop, sent_at, waited = asyncio.get_running_loop(), {}, {}
        done, targets = asyncio.Event(), [Target("a", 0, "m")]

        class Noting(Scheduler):
            def recheck(self, request, now):
                waited.setdefault(request.prompt_tokens, now - sent_at[request])
                if request.prompt_tokens == 4:
                    done.set()

        queue = Queue(Noting(lambda *_: []), loop.time)
        for length in (1, 2, 3, 4):
            request = QueuedRequest([Prompt([7] * length)], lambda: targets)
            assert not queue.submit(request)
            sent_at[request] = loop.time()
            queue.watch_prefill(request)
            if length % 2:
                queue.finish(request)
            await asyncio.sleep(FIRST_RECHECK_S / 4)
        await done.wait()
        return waited

    waited = asyncio.run(waits())
    assert list(waited) == [2, 4]
    assert min(waited.values()) >= 0.99 * FIRST_RECHECK_S
