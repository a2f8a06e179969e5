"""The ZMQ side: each publisher's sockets, and what they say passed on to its stream."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic
from uuid import uuid4

import zmq
from zmq.utils.monitor import parse_monitor_message

from ..core.shared_tier import TierCache, with_topic
from ..core.snapshot import SavedPod
from .inbox import TOPIC_PREFIX, InboundPublisher, Inbox, sender_of
from .reactor import Reactor, Socket, survive
from .sequencer import Cache, ReplayRequest, Sequencer
from .wire import END_OF_REPLAY, is_batch, replay_request

log = logging.getLogger(__name__)

BURST = 256  # messages from one socket before the others get their turn
BURST_BYTES = 128 << 10  # the same; copying and summing so many keeps the GIL only briefly
TICK_S = 0.1  # between looks at the deadlines, while a replay is awaited
REST_FACTOR = 10  # acting on contradictions reads whole tables, so it gets a tenth of the time
REDIAL_S = 0.5  # after ZMQ has given a connection up, as it does at any breach of its protocol
IDLE_S = 5.0  # between two looks at whether a publisher has sent anything
ASKING_LOOKS = (1, 2, 4, 8)  # in a row that find it idle: a loss mostly follows a busy spell
ASKING_PERIOD = 12  # looks, after those
_CHANGES = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED
_NO_SEQUENCE = "its message has no 8-byte sequence frame"


@dataclass(eq=False)
class Subscription(Generic[Cache]):
    """A subscription to one publisher. Only the subscriber's thread changes the public fields."""

    events: str
    replay: str | None
    sequencer: Sequencer[Cache]
    problem: str | None = None  # why it is not connected, if something does listen there
    _connected_at: float | None = None

    def disconnected_s(self, now: float) -> float:
        """For how long it has had no connection, as far as calls of this method have seen."""
        if self.sequencer.is_connected or self._connected_at is None:
            self._connected_at = now
        return now - self._connected_at


@dataclass(eq=False)
class _Link:
    feed: Subscription[Any]
    live: Socket | None = None  # these two are None for a pod that connects to us
    monitor: Socket | None = None
    dealer: Socket | None = None
    asked: ReplayRequest | None = None
    arrivals: int = 0  # at the last look
    idle_looks: int = 0  # since its last message or connection


class Subscriber:
    """Follows any number of publishers. Its methods return at once, from any thread."""

    def __init__(self) -> None:
        self._links: dict[Subscription[Any], _Link] = {}
        self._recovering: dict[Subscription[Any], _Link] = {}
        self._dropped: dict[_Link, float] = {}  # when to dial again, unless ZMQ does
        self._turns: deque[_Link] = deque()  # for a look; one at a time, to spread their replays
        self._looked_at = time.monotonic()
        self._inbox = Inbox()
        self._inbound: dict[InboundPublisher, _Link] = {}
        self._has_warned_of_topics = False
        self._contradicted: set[Subscription] = set()
        self._rest_until = 0.0
        self._reactor = Reactor(self._after_reads)

    def subscribe(self, feed: Subscription[Any]) -> None:
        self._reactor.send(partial(self._open, feed))

    def unsubscribe(self, feed: Subscription[Any]) -> None:
        self._reactor.send(partial(self._shut, feed))

    def run(self, action: Callable[[], None]) -> None:
        """Run it in the subscriber's thread, between two batches and after all earlier calls."""
        self._reactor.send(action)

    def subscriptions(self) -> "Future[list[Subscription]]":
        """The pods'. A tier's replay socket can always tell all that it holds."""
        return self._reactor.call(lambda: [feed for feed in self._links if not _is_tier(feed)])

    def saved_pods(self) -> Iterator[SavedPod]:
        """Each as it is between two batches. Unlike the rest, this waits."""
        for feed in self.subscriptions().result():
            if saved := self._reactor.call(partial(self._save, feed)).result():
                yield saved

    def listen(self, endpoints: list[str]) -> "Future[list[str]]":
        """Bind, for pods that connect. Subscribe to one by giving its topic as `events`."""
        return self._reactor.call(partial(self._bind, endpoints))

    def unmatched(self) -> "Future[list[InboundPublisher]]":
        """Those whose batches have come there, and wait for a subscription."""
        return self._reactor.call(lambda: self._inbox.senders(time.monotonic()))

    def discard(self, sender: InboundPublisher) -> None:
        """Drop the batches of one of those."""
        self._reactor.call(partial(self._inbox.take, sender))

    def reconcile(self, feed: Subscription) -> None:
        """Act on its cache's contradictions, which takes too long for an event loop."""
        self._reactor.send(partial(self._contradicted.add, feed))

    def close(self) -> None:
        self._reactor.close()

    def _after_reads(self) -> float | None:
        for link in list(self._recovering.values()):
            survive(partial(self._check_deadline, link))
        for link, redial_at in list(self._dropped.items()):
            if time.monotonic() >= redial_at:
                survive(partial(self._redial, link))
        next_look_s = self._look_in_turn()
        if self._contradicted and (began := time.monotonic()) >= self._rest_until:
            while self._contradicted:
                survive(self._contradicted.pop().sequencer.cache.reconcile)
            self._rest_until = began + REST_FACTOR * (time.monotonic() - began)
        if self._contradicted:
            return min(TICK_S, self._rest_until - time.monotonic())
        return TICK_S if self._recovering or self._dropped else next_look_s

    def _look_in_turn(self) -> float | None:
        """Say in how many seconds the next turn is."""
        if not self._turns:
            return None
        now, pause_s = time.monotonic(), IDLE_S / len(self._turns)
        self._looked_at = max(self._looked_at, now - pause_s - TICK_S)
        while now >= self._looked_at + pause_s:
            self._looked_at += pause_s
            self._turns.rotate(-1)
            survive(partial(self._look_at, self._turns[-1], now))
        return max(self._looked_at + pause_s - now, TICK_S)

    def _look_at(self, link: _Link, now: float) -> None:
        sequencer = link.feed.sequencer
        looks = link.idle_looks + 1 if link.arrivals == sequencer.arrivals else 0
        link.arrivals, link.idle_looks = sequencer.arrivals, looks
        if looks and (looks in ASKING_LOOKS or looks % ASKING_PERIOD == 0):
            sequencer.on_idle(now)
            self._follow_up(link)

    def _open(self, feed: Subscription[Any]) -> None:
        link = self._links[feed] = _Link(feed)
        if feed.replay:
            self._looked_at = self._looked_at if self._turns else time.monotonic()
            self._turns.append(link)
        if feed.events.startswith(TOPIC_PREFIX):
            self._open_inbound(link)
        else:
            self._dial(link)

    def _dial(self, link: _Link) -> None:
        live = self._reactor.new_socket(zmq.SUB, link.feed.events)
        live.subscribe(b"")
        # pyzmq's default address goes by descriptor, and can clash with one that is still closing.
        monitor = live.get_monitor_socket(_CHANGES, f"inproc://{uuid4()}")
        link.live, link.monitor = live, monitor
        self._reactor.watch(monitor, partial(self._read_monitor, link))
        self._reactor.watch(live, partial(self._read_live, link))
        live.connect(link.feed.events)

    def _redial(self, link: _Link) -> None:
        if link.monitor:
            self._read_monitor(link)
        if link not in self._dropped:
            return
        self._complain(link, "sent a message that is too large, or is not ZMQ's")
        self._dropped[link] = time.monotonic() + REDIAL_S  # in case no socket can be had now
        self._hang_up(link)
        self._dial(link)
        del self._dropped[link]

    def _hang_up(self, link: _Link) -> None:
        if link.live:
            link.live.disable_monitor()
        self._reactor.discard(link.live)
        self._reactor.discard(link.monitor)
        link.live = link.monitor = None

    def _complain(self, link: _Link, what: str) -> None:
        if not (feed := link.feed).problem:
            feed.problem = f"what listens at {feed.events} {what}; kvfold keeps connecting"
            log.warning("pod %s: %s", feed.sequencer.cache.name, feed.problem)

    def _open_inbound(self, link: _Link) -> None:
        feed = link.feed
        sender, now = InboundPublisher(feed.events, feed.sequencer.cache.dp_rank), time.monotonic()
        self._inbound[sender] = link
        feed.sequencer.on_connect(now)
        for seq, payload in self._inbox.take(sender):
            feed.sequencer.on_live(seq, payload, now)
        self._follow_up(link)

    def _bind(self, endpoints: list[str]) -> list[str]:
        inbound, bound = self._reactor.new_socket(zmq.SUB, " ".join(endpoints)), []
        inbound.subscribe(b"")
        self._reactor.watch(inbound, partial(self._read_inbound, inbound))
        for endpoint in endpoints:
            inbound.bind(endpoint)
            bound.append(inbound.get_string(zmq.LAST_ENDPOINT))
        return bound

    def _read_inbound(self, inbound: Socket) -> None:
        for _ in range(BURST):
            if (frames := self._reactor.receive(inbound)) is None:
                break
            if (sender := sender_of(frames)) is None:
                if not self._has_warned_of_topics:
                    log.warning("a pod's topic is %r; make it kv@POD@MODEL", frames[0][:80])
                self._has_warned_of_topics = True
            elif link := self._inbound.get(sender):
                link.feed.sequencer.on_live(int.from_bytes(frames[1]), frames[2], time.monotonic())
                self._follow_up(link)
            else:
                self._inbox.keep(sender, int.from_bytes(frames[1]), frames[2], time.monotonic())

    def _save(self, feed: Subscription) -> SavedPod | None:
        return feed.sequencer.save() if feed in self._links else None

    def _shut(self, feed: Subscription[Any]) -> None:
        self._recovering.pop(feed, None)
        if link := self._links.pop(feed, None):
            self._dropped.pop(link, None)
            if feed.replay:
                self._turns.remove(link)
            if not link.live:
                self._inbound = {s: each for s, each in self._inbound.items() if each is not link}
            self._hang_up(link)
            self._reactor.discard(link.dealer)

    def _read_monitor(self, link: _Link) -> None:
        assert link.monitor
        while (frames := self._reactor.receive(link.monitor)) is not None:
            change, sequencer = parse_monitor_message(frames)["event"], link.feed.sequencer
            was_dropped = self._dropped.pop(link, None) is not None
            if change == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                link.feed.problem, link.idle_looks = None, 0
                sequencer.on_connect(time.monotonic())
            elif change == zmq.EVENT_DISCONNECTED:
                if not sequencer.is_connected:
                    self._complain(link, "is not a ZMQ publisher")
                self._dropped[link] = time.monotonic() + REDIAL_S
                sequencer.on_disconnect()
            elif not was_dropped:  # the connection was refused, so nothing listens any more
                link.feed.problem = None
        self._follow_up(link)

    def _read_live(self, link: _Link) -> None:
        assert link.live
        sequencer, now = link.feed.sequencer, time.monotonic()
        self._read_monitor(link)  # a new process's batches must not be taken for the old one's
        run: list[bytes] = []
        first_seq, size, is_tier = 0, 0, _is_tier(link.feed)
        for _ in range(BURST):
            if size > BURST_BYTES or (frames := self._reactor.receive(link.live)) is None:
                break
            if not is_batch(frames):
                sequencer.on_malformed(_NO_SEQUENCE, now)
                continue
            if (seq := int.from_bytes(frames[-2])) != first_seq + len(run):
                if run:
                    sequencer.on_live_run(first_seq, run, now)
                first_seq, run = seq, []
            run.append(_topical(frames) if is_tier else frames[-1])
            size += len(frames[-1])
        if run:
            sequencer.on_live_run(first_seq, run, now)
        self._follow_up(link)

    def _read_replay(self, link: _Link) -> None:
        sequencer = link.feed.sequencer
        for _ in range(BURST):
            if not link.dealer or sequencer.request is not link.asked:
                break
            if (frames := self._reactor.receive(link.dealer)) is None:
                break
            now = time.monotonic()
            if not is_batch(frames):
                sequencer.on_malformed(_NO_SEQUENCE, now)
            elif frames[-2] == END_OF_REPLAY:
                sequencer.on_replay_end(now)
            else:
                payload = _topical(frames) if _is_tier(link.feed) else frames[-1]
                sequencer.on_replayed(int.from_bytes(frames[-2]), payload, now)
        self._follow_up(link)

    def _check_deadline(self, link: _Link) -> None:
        if link.dealer:
            if not link.dealer.get(zmq.EVENTS):  # it is writable until ZMQ gives its peer up
                link.feed.sequencer.on_replay_refused(time.monotonic())
            self._reactor.ready.add(link.dealer)  # a read uses up its signal, yet may leave some
        self._read_replay(link)  # if this thread was busy, the silence was not the engine's
        link.feed.sequencer.on_time(time.monotonic())
        self._follow_up(link)

    def _follow_up(self, link: _Link) -> None:
        if observer := link.feed.sequencer.observer:
            observer.note_reach()
        self._follow_request(link)

    def _follow_request(self, link: _Link) -> None:
        """Each request gets a socket of its own, so that no late reply is taken for the next's."""
        request = link.feed.sequencer.request
        if request is link.asked:
            return
        self._reactor.discard(link.dealer)
        link.dealer, link.asked = None, request
        if request is None or link.feed.replay is None:
            self._recovering.pop(link.feed, None)
            return
        self._recovering[link.feed] = link
        link.dealer = self._reactor.new_socket(zmq.DEALER, link.feed.replay)
        self._reactor.watch(link.dealer, partial(self._read_replay, link))
        link.dealer.connect(link.feed.replay)
        link.dealer.send_multipart(replay_request(request.start_seq), zmq.NOBLOCK)


def _is_tier(feed: Subscription[Any]) -> bool:
    return isinstance(feed.sequencer.cache, TierCache)


def _topical(frames: list[bytes]) -> bytes:
    return with_topic(b"".join(frames[-3:-2]), frames[-1])
