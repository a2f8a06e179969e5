"""Conversations with the tier's service, and its replies as a client reads them."""

import contextlib

from kvfold.indexer import PrefixIndex
from kvfold.indexer.core.shared_tier import TierCache
from kvfold.tier import protocol as p
from kvfold.tier.allocator import ALIGNMENT
from kvfold.tier.announcer import Announcer
from kvfold.tier.pages import HostPages, Region, Transfer
from kvfold.tier.protocol import TierError
from kvfold.tier.service import CLIENT_TIMEOUT_S, Service
from tests.tier.rig import FULL, MAMBA, namespace, registration, text

BETWEEN = b"\xc1\xc1"  # messages; no msgpack value begins so
POOL = memoryview(bytearray(6 * ALIGNMENT))
PAGES = HostPages([[Region(memoryview(bytearray(256)), 8, 32, 16)] * 2], 8)
MAPPING_ID, LEASE_S = b"t", 2.0
WAITS, UNMAPS = 4, 8  # bits of a message's first byte; the lowest two say who sends it


def conversation_seeds():
    seeds = [b"\0" + p.encode(p.Prepared([((0, 24), (64, 8)), None]))]
    for groups, mapping_id in [((FULL,), None), ((MAMBA, FULL), MAPPING_ID), ((MAMBA,), None)]:
        space, messages = namespace(groups, ranks=1, chunk=32), []
        for prompt in (text(1, 2, salt="s"), text(2, 3, lora="sql")):
            keys = [p.Key(each[:2], tuple(range(len(groups)))) for each in prompt.hashes()]
            store = p.PrepareStore(None, keys, [prompt.content(j) for j in range(len(keys))])
            lookup = p.Lookup([key.hash for key in keys])
            messages += [store, p.Commit(), lookup, p.PrepareRetrieve(keys), p.Commit()]
        messages = [registration(space, mapping_id=mapping_id), *messages, p.GetStatus(), p.Clear()]
        one, other = ([bytes([peer]) + p.encode(each) for each in messages] for peer in (0, 5))
        seeds += [BETWEEN.join(one), BETWEEN.join([*one[:2], *other[:6], *one[2:6]])]
    return seeds


def conversation(data):
    """Every message is answered, a router can read all events, and no space is lost."""
    router = TierCache("tier", PrefixIndex(seed=1))

    def publish(payload, topic):
        assert router.try_apply(topic, payload)

    announcer = Announcer(publish, repeat_every=4)
    service, now = Service(POOL, announcer, LEASE_S), 0.0
    service.mapping_ids.add(MAPPING_ID)
    for message in filter(None, data.split(BETWEEN)):
        how, frame = message[0], memoryview(message[1:])
        _read_as_a_reply(frame)
        peer = bytes([how & 3])
        answer = service.answer(peer, [frame, *_kv_for(service, peer, frame)], now)
        p.decode_reply(answer[0])
        if how & UNMAPS:
            service.on_unmapped(MAPPING_ID)
        now += LEASE_S if how & WAITS else 0.1
        service.on_time(now)
        announcer.flush(now, now)
    service.on_unmapped(MAPPING_ID)
    service.on_time(now + CLIENT_TIMEOUT_S)
    catalog = service._catalog
    assert catalog.ensure_free(len(POOL))
    assert catalog.allocator.take(len(POOL)) == ((0, len(POOL)),)


def _kv_for(service, peer, frame):
    session = service._sessions.get(peer)
    is_due = session and session.lease and session.lease.writes and not session.mapping_id
    return [memoryview(bytes(session.lease.size))] if is_due and b"Commit" in bytes(frame) else []


def _read_as_a_reply(frame):
    with contextlib.suppress(TierError, ValueError, OverflowError):
        for slot in getattr(p.decode_reply(frame), "slots", ()):
            for to_pool in (True, False):
                PAGES.copy([Transfer(0, [7], slot or ())], POOL, to_pool=to_pool)
