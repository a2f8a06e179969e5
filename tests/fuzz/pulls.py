"""The messages between tiers: a peer's requests to a source, and a source's replies."""

import contextlib
import itertools
import os
from collections import deque
from functools import partial
from ipaddress import ip_address, ip_network
from unittest import mock

import zmq

from kvfold.tier import connection
from kvfold.tier import protocol as p
from kvfold.tier.access import SharedKey
from kvfold.tier.pull import link, pulls
from kvfold.tier.pull.settings import PullSettings
from tests.fuzz.node import GROUPS, LEASE_S, PROMPTS, SIZES, SPACE, Inline, Node, hashes, kv
from tests.fuzz.tier import BETWEEN, WAITS
from tests.tier.rig import SECRET

SETTINGS = PullSettings(ip_address("127.0.0.1"), 1, (ip_network("127.0.0.0/8"),), SharedKey(SECRET))
SOURCE = "127.0.0.2:1"  # nothing is bound or connected to
CLEARS, HURRIES = 8, 16  # further bits of a request's first byte
PROBE_SIZES = 4 << 10, 16 << 10  # the real ones would take most of the time
PAUSE_S = 5.0  # after which a peer that has failed is tried again


class _Socket:
    """Stands in for the one on which a tier answers its peers, and for its ZMQ context."""

    def __init__(self):
        self.requests, self.replies = deque(), deque()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def socket(self, _):
        return self

    def poll(self, _):
        return bool(self.requests)

    def recv_multipart(self):
        return self.requests.popleft()

    def send_multipart(self, frames, copy):
        self.replies.append(frames)


class _Engine:
    """Like Mooncake's, it reads only registered memory, and takes only unsigned 64-bit numbers."""

    port = 15_000

    def __init__(self, regions, _):
        self._regions, self._own = regions, {}

    def register(self, memory):
        address = (len(self._regions) + 1) << 32
        self._regions[address] = self._own[address] = memory
        return address

    def ping(self, peer):
        pass

    def read(self, peer, copies):
        for local, remote, length in copies:
            assert 0 <= remote < 1 << 64
            assert length > 0
            target = _within(self._own, local, length)
            assert target is not None
            if (source := _within(self._regions, remote, length)) is None:
                raise p.TierError("the read failed")
            target[:] = source


def _within(regions, address, length):
    start, at = address >> 32 << 32, address % (1 << 32)
    fits = start in regions and at + length <= len(regions[start])
    return regions[start][at : at + length] if fits else None


class _Connection(connection.Connection):
    """`answer` turns a request's frame into a reply's."""

    def __init__(self, answer, address, key):
        self._address, self._answer, self._socket = address, answer, self
        self._timeout_s = self._last_timeout_s = 0

    def send(self, frame, *_):
        self._reply = self._answer(frame)

    def recv(self, *_):
        return zmq.Frame(self._reply)

    def close(self):
        pass


@contextlib.contextmanager
def _node(regions, done):
    with (
        mock.patch.object(pulls.zmq, "Context", _Socket),
        mock.patch.object(SharedKey, "required", contextlib.nullcontext),
        mock.patch.multiple(
            pulls,
            bind=lambda *_: None,
            TransferEngine=partial(_Engine, regions),
            Threads=partial(Inline, done),
            PROBE_SIZES=PROBE_SIZES,
        ),
    ):
        node = Node(open_peers=partial(pulls.Pulls, SETTINGS))
    with contextlib.closing(node.service.peers) as peers:
        try:
            yield node, peers._socket
        finally:
            os.close(peers._results.descriptor)


def requests_seeds():
    seeds = []
    for prompt in PROMPTS:
        lookup = p.PeerLookup(SPACE.digest, hashes(prompt))
        read = p.PeerRetrieve(SPACE.digest, list(itertools.product(hashes(prompt), GROUPS)))
        messages = [p.PeerRetrieve("", []), lookup, read, p.Commit(), read, read, p.Commit()]
        for how in (0, WAITS, CLEARS, HURRIES):
            one, other = ([bytes([by]) + p.encode(each) for each in messages] for by in (how, 1))
            seeds += [BETWEEN.join(one), BETWEEN.join([*one[:3], *other, *one[3:]])]
    return seeds


def requests(data):
    """Return the bytes served. Each request gets one reply, and leases only what it names."""
    done = []
    with _node({}, done) as (node, socket):
        for prompt in PROMPTS:
            node.store(prompt)
        stored, messages = bytes(node.pool), list(filter(None, data.split(BETWEEN)))
        for message in messages:
            how, frame = message[0], message[1:]
            node.service.peers._service.answer(bytes([how & 3]), frame, node.now)
            with contextlib.suppress(p.TierError):
                if parts := getattr(p.decode_peer_request(frame), "parts", None):
                    _check_lease(node.pool, parts, p.decode_reply(socket.replies[-1][1]))
            node.now += LEASE_S if how & WAITS else 0
            if how & CLEARS:
                node.ask(p.Clear())
            if not how & HURRIES:
                node.service.advance(node.now)
        assert node.has_lost_no_space()
        assert len([p.decode_reply(frame) for _, frame in socket.replies]) == len(messages)
        assert node.pool == stored
        assert not any(future.exception() for future in done)
        return node.service.peers.status().counters.served_bytes


def _check_lease(pool, parts, reply):
    if isinstance(reply, p.Leased):
        leased = [b"".join(pool[at : at + size] for at, size in slot) for slot in reply.slots]
        assert leased == [kv(hash, part, SIZES[part]) for hash, part in parts]


def replies_seeds():
    """A true source's replies, all of them or only one."""
    true = []
    replies(b"", true.append)
    alone = [BETWEEN * number + reply for number, reply in enumerate(true)]
    others = [p.encode(p.Done(False)), p.encode(p.Refused("no"))]
    return [BETWEEN.join(true), *alone, *(BETWEEN * n + each for each in others for n in range(4))]


def replies(data, on_true_reply=len):
    """Return the hits. The input replaces a true source's replies, but where it has an empty one.

    A fault is a `TierError`, and wrong bytes pass only with a checksum that was made for them.
    """
    given, regions, done = iter(data.split(BETWEEN)), {}, []

    def answer(frame):
        socket.requests.append([b"puller", frame])
        source.service.advance(source.now)
        source.service.advance(source.now)  # which delivers a lease's checksum
        on_true_reply(true := socket.replies.pop()[1])
        return next(given, b"") or true

    with (
        _node(regions, done) as (source, socket),
        _node(regions, done) as (node, _),
        mock.patch.multiple(link, Connection=partial(_Connection, answer), PROBE_SIZES=PROBE_SIZES),
    ):
        hits = []
        for prompt in PROMPTS:
            source.store(prompt)
            hits.append(node.fetch(prompt, SOURCE))
            assert node.serves_only_what_was_stored(prompt) or b"Checksum" in data
            node.now += PAUSE_S
        node.ask(p.GetStatus())
        assert node.has_lost_no_space()
        assert source.has_lost_no_space()
    for future in done:
        with contextlib.suppress(p.TierError):
            future.result()
    return hits
