import asyncio
import socket
from array import array

import msgspec
import pytest
import uvloop

from kvfold.indexer import Prompt
from kvfold.router.fleet.response_owners import Owner
from kvfold.router.net.errors import ApiError
from kvfold.router.routing.messages import RouteRequest
from kvfold.router.workers import plain
from kvfold.router.workers.link import Link, LinkError


def linked(test, **handlers):
    async def run():
        near, far = Link(), Link()
        far.handlers |= handlers
        for link, end in zip((near, far), socket.socketpair(), strict=True):
            await link.open(end)
        try:
            return await asyncio.wait_for(test(near, far), 20)
        finally:
            near.close()
            await far.closed.wait()

    return uvloop.run(run())


def test_messages_of_any_size_arrive_whole_and_in_order():
    sent, heard = [bytes([n]) * 3**n for n in range(16)] * 2, []

    async def test(near, far):
        for number, each in enumerate(sent):
            near.tell("note", each)
            if number % 3 == 0:
                near.flush()
        return await near.ask("count")

    assert linked(test, note=heard.append, count=heard.__len__) == len(sent)
    assert heard == sent


def test_a_request_arrives_unchanged_whatever_its_client_has_put_in_it():
    prompts = [
        Prompt(array("I", [0, 2**32 - 1]), "adapter", "\ud800", [("image", 1)]),
        Prompt(array("I")),
    ]
    odd = {"priority": -(10**30), "owner": Owner("a", None), "only_pods": frozenset("ab")}
    request, heard = RouteRequest("id", prompts=prompts, conversation=b"\0", **odd), []

    async def test(near, far):
        await near.ask("take", plain.of_request(request))

    linked(test, take=lambda sent: heard.append(plain.to_request(sent)))
    assert msgspec.structs.asdict(*heard) == msgspec.structs.asdict(request)
    assert (heard[0].owner.pod, heard[0].prompts[0].cache_salt) == ("a", "\ud800")


def test_a_refusal_arrives_as_it_was_and_a_bug_ends_only_its_own_call(caplog):
    async def refuse():
        raise ApiError(429, "full", "queue_full", {"Retry-After": "7"})

    async def test(near, far):
        near.tell("divide", 0)
        calls = near.call("refuse"), near.ask("divide", 0), near.call("divide", 4)
        return await asyncio.gather(*calls, return_exceptions=True)

    refusal, bug, answer = linked(test, refuse=refuse, divide=lambda by: 8 / by)
    said = refusal.status, str(refusal), refusal.code, refusal.headers
    assert said == (429, "full", "queue_full", {"Retry-After": "7"})
    assert (type(bug), answer, caplog.text.count("ZeroDivisionError")) == (LinkError, 2, 2)


@pytest.mark.parametrize("how", ["cancel", "close"])
def test_a_handler_is_cancelled_when_nobody_waits_for_it(how):
    began, ended = asyncio.Event(), asyncio.Event()

    async def hang():
        began.set()
        try:
            await asyncio.Event().wait()
        finally:
            ended.set()

    async def test(near, far):
        asking = asyncio.create_task(near.ask("hang"))
        await began.wait()
        asking.cancel() if how == "cancel" else near.close()
        await ended.wait()
        return await asyncio.gather(asking, return_exceptions=True)

    (error,) = linked(test, hang=hang)
    assert type(error) is (asyncio.CancelledError if how == "cancel" else LinkError)
