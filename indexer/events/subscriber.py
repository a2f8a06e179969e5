"""`Subscriber` owns each publisher's ZMQ sockets, and passes their messages to its sequencer."""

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
from .inbox import TOPIC_PREFIX, InboundPublisher, Inbox, publisher_of
from .reactor import Reactor, Socket, run_guarded
from .sequencer import Cache, ReplayRequest, Sequencer
from .wire import END_OF_REPLAY, is_batch, replay_request

log = logging.getLogger(__name__)

BURST = 256  # messages from one socket before the others get their turn
BURST_BYTES = 128 << 10  # likewise; copying and checksumming so many keeps the GIL briefly
TICK_S = 0.1  # between checks of the deadlines, while a replay is awaited
REST_FACTOR = 10  # `reconcile` scans whole tables, so it gets a tenth of the time
RECONNECT_S = 0.5  # after ZMQ has dropped a connection for good, as at a protocol error
IDLE_S = 5.0  # between two checks of whether a publisher has sent anything
REPLAY_AT_CHECKS = (1, 2, 4, 8)  # idle checks in a row: a loss mostly follows a busy spell
REPLAY_PERIOD = 12  # idle checks between replay requests, after those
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
    # Only `Subscriber` uses the rest.
    live: Socket | None = None  # these two are None for an inbound publisher
    monitor: Socket | None = None
    dealer: Socket | None = None
    request: ReplayRequest | None = None  # that `dealer` has sent
    checked_arrivals: int = 0  # at the last idle check
    idle_checks: int = 0  # since its last message or connection

    def disconnected_s(self, now: float) -> float:
        """Return the seconds without a connection, as far as calls of this method have seen."""
        if self.sequencer.is_connected or self._connected_at is None:
            self._connected_at = now
        return now - self._connected_at


class Subscriber:
    """Follows any number of publishers. Its methods return at once, from any thread."""

    def __init__(self) -> None:
        self._subscriptions: dict[Subscription[Any], None] = {}
        self._recovering: set[Subscription[Any]] = set()
        self._dropped: dict[Subscription[Any], float] = {}  # when to reconnect, unless ZMQ does
        self._to_check: deque[Subscription[Any]] = deque()  # one at a time, to spread their replays
        self._checked_at = time.monotonic()
        self._inbox = Inbox()
        self._inbound: dict[InboundPublisher, Subscription[Any]] = {}
        self._has_warned_of_topics = False
        self._contradicted: set[Subscription] = set()
        self._reconcile_at = 0.0
        self._reactor = Reactor(self._after_reads)

    def subscribe(self, subscription: Subscription[Any]) -> None:
        self._reactor.send(partial(self._open, subscription))

    def unsubscribe(self, subscription: Subscription[Any]) -> None:
        self._reactor.send(partial(self._close, subscription))

    def run(self, action: Callable[[], None]) -> None:
        """Run the action in the subscriber's thread, between batches and after earlier calls."""
        self._reactor.send(action)

    def subscriptions(self) -> "Future[list[Subscription]]":
        """Return the pods' subscriptions. A tier needs no snapshot: it can replay all it has."""
        return self._reactor.call(lambda: [sub for sub in self._subscriptions if not _is_tier(sub)])

    def saved_pods(self) -> Iterator[SavedPod]:
        """Yield each pod's state between two batches. Unlike the other methods, this blocks."""
        for subscription in self.subscriptions().result():
            if saved := self._reactor.call(partial(self._save, subscription)).result():
                yield saved

    def listen(self, endpoints: list[str]) -> "Future[list[str]]":
        """Bind for inbound publishers. Subscribe to one by giving its topic as `events`."""
        return self._reactor.call(partial(self._bind, endpoints))

    def unmatched(self) -> "Future[list[InboundPublisher]]":
        """Return the inbound publishers whose batches wait for a subscription."""
        return self._reactor.call(lambda: self._inbox.publishers(time.monotonic()))

    def discard(self, publisher: InboundPublisher) -> None:
        """Drop the waiting batches of an unmatched publisher."""
        self._reactor.call(partial(self._inbox.take, publisher))

    def reconcile(self, subscription: Subscription) -> None:
        """Schedule `PodCache.reconcile`, which takes too long for an event loop."""
        self._reactor.send(partial(self._contradicted.add, subscription))

    def close(self) -> None:
        self._reactor.close()

    def _after_reads(self) -> float | None:
        for sub in list(self._recovering):
            run_guarded(partial(self._check_deadline, sub))
        for sub, reconnect_at in list(self._dropped.items()):
            if time.monotonic() >= reconnect_at:
                run_guarded(partial(self._reconnect, sub))
        next_check_s = self._check_idle_in_turn()
        if self._contradicted and (began := time.monotonic()) >= self._reconcile_at:
            while self._contradicted:
                run_guarded(self._contradicted.pop().sequencer.cache.reconcile)
            self._reconcile_at = began + REST_FACTOR * (time.monotonic() - began)
        if self._contradicted:
            return min(TICK_S, self._reconcile_at - time.monotonic())
        return TICK_S if self._recovering or self._dropped else next_check_s

    def _check_idle_in_turn(self) -> float | None:
        """Run the idle checks that are due. Return the seconds until the next one."""
        if not self._to_check:
            return None
        now, pause_s = time.monotonic(), IDLE_S / len(self._to_check)
        self._checked_at = max(self._checked_at, now - pause_s - TICK_S)
        while now >= self._checked_at + pause_s:
            self._checked_at += pause_s
            self._to_check.rotate(-1)
            run_guarded(partial(self._check_idle, self._to_check[-1], now))
        return max(self._checked_at + pause_s - now, TICK_S)

    def _check_idle(self, sub: Subscription[Any], now: float) -> None:
        sequencer = sub.sequencer
        checks = sub.idle_checks + 1 if sub.checked_arrivals == sequencer.arrivals else 0
        sub.checked_arrivals, sub.idle_checks = sequencer.arrivals, checks
        if checks and (checks in REPLAY_AT_CHECKS or checks % REPLAY_PERIOD == 0):
            sequencer.on_idle(now)
            self._after_change(sub)

    def _open(self, sub: Subscription[Any]) -> None:
        self._subscriptions[sub] = None
        if sub.replay:
            self._checked_at = self._checked_at if self._to_check else time.monotonic()
            self._to_check.append(sub)
        if sub.events.startswith(TOPIC_PREFIX):
            self._open_inbound(sub)
        else:
            self._connect(sub)

    def _connect(self, sub: Subscription[Any]) -> None:
        live = self._reactor.new_socket(zmq.SUB, sub.events)
        live.subscribe(b"")
        # pyzmq's default address goes by descriptor, and can clash with one that is still closing.
        monitor = live.get_monitor_socket(_CHANGES, f"inproc://{uuid4()}")
        sub.live, sub.monitor = live, monitor
        self._reactor.watch(monitor, partial(self._read_monitor, sub))
        self._reactor.watch(live, partial(self._read_live, sub))
        live.connect(sub.events)

    def _reconnect(self, sub: Subscription[Any]) -> None:
        if sub.monitor:
            self._read_monitor(sub)
        if sub not in self._dropped:
            return
        self._report_problem(sub, "sent a message that is too large, or is not ZMQ's")
        self._dropped[sub] = time.monotonic() + RECONNECT_S  # in case no socket can be had now
        self._disconnect(sub)
        self._connect(sub)
        del self._dropped[sub]

    def _disconnect(self, sub: Subscription[Any]) -> None:
        if sub.live:
            sub.live.disable_monitor()
        self._reactor.discard(sub.live)
        self._reactor.discard(sub.monitor)
        sub.live = sub.monitor = None

    def _report_problem(self, sub: Subscription[Any], what: str) -> None:
        if not sub.problem:
            sub.problem = f"what listens at {sub.events} {what}; kvfold keeps connecting"
            log.warning("pod %s: %s", sub.sequencer.cache.name, sub.problem)

    def _open_inbound(self, sub: Subscription[Any]) -> None:
        publisher = InboundPublisher(sub.events, sub.sequencer.cache.dp_rank)
        self._inbound[publisher] = sub
        sub.sequencer.on_connect(now := time.monotonic())
        for seq, payload in self._inbox.take(publisher):
            sub.sequencer.on_live(seq, payload, now)
        self._after_change(sub)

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
            if (publisher := publisher_of(frames)) is None:
                if not self._has_warned_of_topics:
                    log.warning("a pod's topic is %r; make it kv@POD@MODEL", frames[0][:80])
                self._has_warned_of_topics = True
            elif sub := self._inbound.get(publisher):
                sub.sequencer.on_live(int.from_bytes(frames[1]), frames[2], time.monotonic())
                self._after_change(sub)
            else:
                self._inbox.keep(publisher, int.from_bytes(frames[1]), frames[2], time.monotonic())

    def _save(self, sub: Subscription) -> SavedPod | None:
        return sub.sequencer.save() if sub in self._subscriptions else None

    def _close(self, sub: Subscription[Any]) -> None:
        self._recovering.discard(sub)
        if sub in self._subscriptions:
            del self._subscriptions[sub]
            self._dropped.pop(sub, None)
            if sub.replay:
                self._to_check.remove(sub)
            if not sub.live:
                self._inbound = {
                    key: each for key, each in self._inbound.items() if each is not sub
                }
            self._disconnect(sub)
            self._reactor.discard(sub.dealer)

    def _read_monitor(self, sub: Subscription[Any]) -> None:
        assert sub.monitor
        while (frames := self._reactor.receive(sub.monitor)) is not None:
            change, sequencer = parse_monitor_message(frames)["event"], sub.sequencer
            was_dropped = self._dropped.pop(sub, None) is not None
            if change == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                sub.problem, sub.idle_checks = None, 0
                sequencer.on_connect(time.monotonic())
            elif change == zmq.EVENT_DISCONNECTED:
                if not sequencer.is_connected:
                    self._report_problem(sub, "is not a ZMQ publisher")
                self._dropped[sub] = time.monotonic() + RECONNECT_S
                sequencer.on_disconnect()
            elif not was_dropped:  # the connection was refused, so nothing listens any more
                sub.problem = None
        self._after_change(sub)

    def _read_live(self, sub: Subscription[Any]) -> None:
        assert sub.live
        sequencer, now = sub.sequencer, time.monotonic()
        self._read_monitor(sub)  # a new process's batches must not be taken for the old one's
        run: list[bytes] = []
        first_seq, size, is_tier = 0, 0, _is_tier(sub)
        for _ in range(BURST):
            if size > BURST_BYTES or (frames := self._reactor.receive(sub.live)) is None:
                break
            if not is_batch(frames):
                sequencer.on_malformed(_NO_SEQUENCE, now)
                continue
            if (seq := int.from_bytes(frames[-2])) != first_seq + len(run):
                if run:
                    sequencer.on_live_run(first_seq, run, now)
                first_seq, run = seq, []
            run.append(_with_topic(frames) if is_tier else frames[-1])
            size += len(frames[-1])
        if run:
            sequencer.on_live_run(first_seq, run, now)
        self._after_change(sub)

    def _read_replay(self, sub: Subscription[Any]) -> None:
        sequencer = sub.sequencer
        for _ in range(BURST):
            if not sub.dealer or sequencer.request is not sub.request:
                break
            if (frames := self._reactor.receive(sub.dealer)) is None:
                break
            now = time.monotonic()
            if not is_batch(frames):
                sequencer.on_malformed(_NO_SEQUENCE, now)
            elif frames[-2] == END_OF_REPLAY:
                sequencer.on_replay_end(now)
            else:
                payload = _with_topic(frames) if _is_tier(sub) else frames[-1]
                sequencer.on_replayed(int.from_bytes(frames[-2]), payload, now)
        self._after_change(sub)

    def _check_deadline(self, sub: Subscription[Any]) -> None:
        if sub.dealer:
            if not sub.dealer.get(zmq.EVENTS):  # it is writable until ZMQ drops its peer
                sub.sequencer.on_replay_refused(time.monotonic())
            self._reactor.ready.add(sub.dealer)  # a read uses up its signal, yet may leave some
        self._read_replay(sub)  # if this thread was busy, the silence was not the engine's
        sub.sequencer.on_time(time.monotonic())
        self._after_change(sub)

    def _after_change(self, sub: Subscription[Any]) -> None:
        """Tell the observer of a change, and send the sequencer's replay request if it is new."""
        if observer := sub.sequencer.observer:
            observer.note_reachability()
        request = sub.sequencer.request
        if request is sub.request:
            return
        self._reactor.discard(sub.dealer)
        sub.dealer, sub.request = None, request
        if request is None or sub.replay is None:
            self._recovering.discard(sub)
            return
        self._recovering.add(sub)
        # Each request gets its own socket, so that no late reply is taken for the next request's.
        sub.dealer = self._reactor.new_socket(zmq.DEALER, sub.replay)
        self._reactor.watch(sub.dealer, partial(self._read_replay, sub))
        sub.dealer.connect(sub.replay)
        sub.dealer.send_multipart(replay_request(request.start_seq), zmq.NOBLOCK)


def _is_tier(sub: Subscription[Any]) -> bool:
    return isinstance(sub.sequencer.cache, TierCache)


def _with_topic(frames: list[bytes]) -> bytes:
    return with_topic(b"".join(frames[-3:-2]), frames[-1])
