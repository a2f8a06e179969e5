"""The ZMQ side: one thread that owns every pod's sockets and drives their streams.

It waits on the sockets' descriptors, since ZMQ's own poll visits every socket at each wake. A
descriptor signals only a change: a socket stays in `_ready` until a read has found it empty.
"""

import logging
import queue
import selectors
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar
from uuid import uuid4

import zmq
from zmq.utils.monitor import parse_monitor_message

from ..cext.frames import receive
from .cache import PodCache
from .inbox import TOPIC_PREFIX, Inbox, Sender, sender_of
from .index import PrefixIndex
from .journal import Journals
from .recorder import Recorder
from .recovery import Cache, ReplayRequest, Stream
from .snapshot import SavedPod
from .tier import TierCache, with_topic

log = logging.getLogger(__name__)

END_OF_REPLAY = b"\xff" * 8
BURST = 256  # messages from one socket before the others get their turn
BURST_BYTES = 128 << 10  # the same; copying and summing so many keeps the GIL only briefly
TICK_S = 0.1  # between looks at the deadlines, while a replay is awaited
REST_FACTOR = 10  # acting on contradictions reads whole tables, so it gets a tenth of the time
MAX_SOCKETS = 16384  # a publisher takes three, and a fourth during a replay
# An idle engine and a vanished host look the same, so let TCP tell them apart.
KEEPALIVE = {
    zmq.TCP_KEEPALIVE: 1,
    zmq.TCP_KEEPALIVE_IDLE: 10,
    zmq.TCP_KEEPALIVE_INTVL: 5,
    zmq.TCP_KEEPALIVE_CNT: 3,
}

_Socket = zmq.Socket[bytes]
_Result = TypeVar("_Result")


@dataclass(eq=False)
class Feed(Generic[Cache]):
    """A subscription to one publisher. Other threads may read it, and must not change it."""

    events: str
    replay: str | None
    stream: Stream[Cache]


@dataclass
class _Link:
    feed: Feed[Any]
    live: _Socket | None = None  # these two are None for a pod that connects to us
    monitor: _Socket | None = None
    dealer: _Socket | None = None
    asked: ReplayRequest | None = None


class Subscriber:
    """Follows any number of publishers. Its methods return at once, from any thread."""

    def __init__(self, index: PrefixIndex, recorder: Recorder | None = None) -> None:
        self._index = index
        self._recorder = recorder
        self._journals = Journals(recorder, index.seed) if recorder else None
        self._context = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, MAX_SOCKETS)
        self._selector = selectors.DefaultSelector()
        self._readers: dict[_Socket, Callable[[], None]] = {}
        self._ready: set[_Socket] = set()
        self._links: dict[Feed[Any], _Link] = {}
        self._recovering: dict[Feed[Any], _Link] = {}
        self._inbox = Inbox()
        self._inbound: dict[Sender, _Link] = {}
        self._has_warned_of_topics = False
        self._contradicted: set[Feed] = set()
        self._rest_until = 0.0
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._bell, self._bell_push = socket.socketpair()
        self._bell_push.setblocking(False)
        self._thread = threading.Thread(target=self._run, name="kvfold-subscriber", daemon=True)
        self._thread.start()
        if recorder and self._journals:
            recorder.start(partial(self._send, self._journals.open_anew))

    def subscribe(
        self,
        cache: PodCache,
        events: str,
        replay: str | None = None,
        saved: SavedPod | None = None,
        tier: str | None = None,
    ) -> Feed:
        """`tier` is the name of the pod's `TierCache`, for a recording."""
        feed = Feed(events, replay, Stream(cache, can_replay=replay is not None, saved=saved))
        self._send(partial(self._open, feed, tier))
        return feed

    def subscribe_tier(self, cache: TierCache, events: str, replay: str | None) -> Feed[TierCache]:
        feed = Feed(events, replay, Stream(cache, can_replay=replay is not None))
        cache.is_reachable = feed.stream.is_current
        self._send(partial(self._open, feed))
        return feed

    def unsubscribe(self, feed: Feed[Any]) -> None:
        """Close its sockets, and remove its cache from the index."""
        self._send(partial(self._shut, feed))

    def feeds(self) -> "Future[list[Feed]]":
        """The pods'. A tier's replay socket can always tell all that it holds."""
        return self._call(lambda: [feed for feed in self._links if not _is_tier(feed)])

    def saved_pods(self) -> Iterator[SavedPod]:
        """Each as it is between two batches. Unlike the rest, this waits."""
        for feed in self.feeds().result():
            if saved := self._call(partial(self._save, feed)).result():
                yield saved

    def listen(self, endpoints: list[str]) -> "Future[list[str]]":
        """Bind, for pods that connect. Subscribe to one by giving its topic as `events`."""
        return self._call(partial(self._bind, endpoints))

    def strangers(self) -> "Future[list[Sender]]":
        """Those whose batches have come there, and wait for a subscription."""
        return self._call(lambda: self._inbox.senders(time.monotonic()))

    def turn_away(self, sender: Sender) -> None:
        """Drop the batches of one of those."""
        self._call(partial(self._inbox.take, sender))

    def reconcile(self, feed: Feed) -> None:
        """Act on its cache's contradictions, which takes too long for an event loop."""
        self._send(partial(self._contradicted.add, feed))

    def close(self) -> None:
        if self._recorder:
            self._recorder.close()
        self._send(None)
        self._thread.join()
        self._bell.close()
        self._bell_push.close()

    def _call(self, work: Callable[[], _Result]) -> "Future[_Result]":
        future: Future[_Result] = Future()

        def run() -> None:
            if not future.set_running_or_notify_cancel():
                return
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

        self._send(run)
        return future

    def _send(self, command: Callable[[], None] | None) -> None:
        self._commands.put(command)
        try:
            self._bell_push.send(b"\0")
        except BlockingIOError:
            return  # it is ringing already

    def _run(self) -> None:
        self._selector.register(self._bell, selectors.EVENT_READ)
        try:
            while self._step():
                pass
        finally:
            self._selector.close()
            self._context.destroy(linger=0)

    def _step(self) -> bool:
        for key, _ in self._selector.select(self._patience_s()):
            if key.data is not None:
                self._ready.add(key.data)
            elif not self._obey():
                return False
        for ready in list(self._ready):
            if reader := self._readers.get(ready):
                _survive(reader)
            else:
                self._ready.discard(ready)
        for link in list(self._recovering.values()):
            _survive(partial(self._check_deadline, link))
        if self._contradicted and (began := time.monotonic()) >= self._rest_until:
            while self._contradicted:
                _survive(self._contradicted.pop().stream.cache.reconcile)
            self._rest_until = began + REST_FACTOR * (time.monotonic() - began)
        return True

    def _patience_s(self) -> float | None:
        if self._ready:
            return 0
        if self._contradicted:
            return min(TICK_S, self._rest_until - time.monotonic())
        return TICK_S if self._recovering else None

    def _obey(self) -> bool:
        self._bell.recv(4096)
        for _ in range(self._commands.qsize()):  # later ones ring again, after the sockets' turn
            command = self._commands.get()
            if command is None:
                return False
            _survive(command)
        return True

    def _open(self, feed: Feed[Any], tier: str | None = None) -> None:
        if self._journals:
            self._journals.follow(feed.stream, tier)
        if feed.events.startswith(TOPIC_PREFIX):
            self._open_inbound(feed)
            return
        live = self._new_socket(zmq.SUB, feed.events)
        live.subscribe(b"")
        # pyzmq's default address goes by descriptor, and can clash with one that is still closing.
        changes = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        monitor = live.get_monitor_socket(changes, f"inproc://{uuid4()}")
        link = self._links[feed] = _Link(feed, live, monitor)
        self._watch(monitor, partial(self._read_monitor, link))
        self._watch(live, partial(self._read_live, link))
        live.connect(feed.events)

    def _open_inbound(self, feed: Feed) -> None:
        sender, now = Sender(feed.events, feed.stream.cache.dp_rank), time.monotonic()
        link = self._links[feed] = self._inbound[sender] = _Link(feed)
        feed.stream.on_connect(now)
        for seq, payload in self._inbox.take(sender):
            feed.stream.on_live(seq, payload, now)
        self._follow_up(link)

    def _bind(self, endpoints: list[str]) -> list[str]:
        inbound, bound = self._new_socket(zmq.SUB, " ".join(endpoints)), []
        inbound.subscribe(b"")
        self._watch(inbound, partial(self._read_inbound, inbound))
        for endpoint in endpoints:
            inbound.bind(endpoint)
            bound.append(inbound.get_string(zmq.LAST_ENDPOINT))
        return bound

    def _read_inbound(self, inbound: _Socket) -> None:
        for _ in range(BURST):
            if (frames := self._receive(inbound)) is None:
                break
            if (sender := sender_of(frames)) is None:
                if not self._has_warned_of_topics:
                    log.warning("a pod's topic is %r; make it kv@POD@MODEL", frames[0][:80])
                self._has_warned_of_topics = True
            elif link := self._inbound.get(sender):
                link.feed.stream.on_live(int.from_bytes(frames[1]), frames[2], time.monotonic())
                self._follow_up(link)
            else:
                self._inbox.keep(sender, int.from_bytes(frames[1]), frames[2], time.monotonic())

    def _save(self, feed: Feed) -> SavedPod | None:
        return feed.stream.save() if feed in self._links else None

    def _shut(self, feed: Feed[Any]) -> None:
        if self._journals:
            self._journals.leave(feed.stream)
        self._recovering.pop(feed, None)
        if link := self._links.pop(feed, None):
            if link.live:
                link.live.disable_monitor()
            else:
                self._inbound = {s: each for s, each in self._inbound.items() if each is not link}
            for each in (link.live, link.monitor, link.dealer):
                self._discard(each)
        if _is_tier(feed):
            feed.stream.cache.clear()
        else:
            self._index.remove_pod(feed.stream.cache)

    def _read_monitor(self, link: _Link) -> None:
        assert link.monitor
        while (frames := self._receive(link.monitor)) is not None:
            if parse_monitor_message(frames)["event"] == zmq.EVENT_DISCONNECTED:
                link.feed.stream.on_disconnect()
            else:
                link.feed.stream.on_connect(time.monotonic())
        self._follow_up(link)

    def _read_live(self, link: _Link) -> None:
        assert link.live
        stream, now = link.feed.stream, time.monotonic()
        self._read_monitor(link)  # a new process's batches must not be taken for the old one's
        run: list[bytes] = []
        first_seq, size, is_tier = 0, 0, _is_tier(link.feed)
        for _ in range(BURST):
            if size > BURST_BYTES or (frames := self._receive(link.live)) is None:
                break
            if _is_batch(frames, stream, now):
                if (seq := int.from_bytes(frames[-2])) != first_seq + len(run):
                    if run:
                        stream.on_live_run(first_seq, run, now)
                    first_seq, run = seq, []
                run.append(_topical(frames) if is_tier else frames[-1])
                size += len(frames[-1])
        if run:
            stream.on_live_run(first_seq, run, now)
        self._follow_up(link)

    def _read_replay(self, link: _Link) -> None:
        stream = link.feed.stream
        for _ in range(BURST):
            if not link.dealer or stream.request is not link.asked:
                break
            if (frames := self._receive(link.dealer)) is None:
                break
            now = time.monotonic()
            if not _is_batch(frames, stream, now):
                continue
            if frames[-2] == END_OF_REPLAY:
                stream.on_replay_end(now)
            else:
                payload = _topical(frames) if _is_tier(link.feed) else frames[-1]
                stream.on_replayed(int.from_bytes(frames[-2]), payload, now)
        self._follow_up(link)

    def _check_deadline(self, link: _Link) -> None:
        if link.dealer:
            self._ready.add(link.dealer)  # a read uses up its signal, and may leave messages
        self._read_replay(link)  # if this thread was busy, the silence was not the engine's
        link.feed.stream.on_time(time.monotonic())
        self._follow_up(link)

    def _follow_up(self, link: _Link) -> None:
        if (journal := link.feed.stream.journal) and journal.is_tier:
            journal.note_reach()
        self._follow_request(link)

    def _follow_request(self, link: _Link) -> None:
        """Each request gets a socket of its own, so that no late reply is taken for the next's."""
        request = link.feed.stream.request
        if request is link.asked:
            return
        self._discard(link.dealer)
        link.dealer, link.asked = None, request
        if request is None or link.feed.replay is None:
            self._recovering.pop(link.feed, None)
            return
        self._recovering[link.feed] = link
        link.dealer = self._new_socket(zmq.DEALER, link.feed.replay)
        link.dealer.set(zmq.RCVHWM, 0)  # up to vLLM 0.32, a reader that pushes back loses replies
        self._watch(link.dealer, partial(self._read_replay, link))
        link.dealer.connect(link.feed.replay)
        link.dealer.send_multipart([b"", request.start_seq.to_bytes(8)], zmq.NOBLOCK)

    def _new_socket(self, kind: int, endpoint: str) -> _Socket:
        made = self._context.socket(kind)
        # With IPV6 on, a name such as localhost may resolve to an address that nobody has bound.
        for option, value in {zmq.LINGER: 0, zmq.IPV6: int("[" in endpoint), **KEEPALIVE}.items():
            made.set(option, value)
        return made

    def _watch(self, watched: _Socket, reader: Callable[[], None]) -> None:
        self._readers[watched] = reader
        self._selector.register(watched.fileno(), selectors.EVENT_READ, watched)
        self._ready.add(watched)

    def _discard(self, watched: _Socket | None) -> None:
        if watched is not None:
            del self._readers[watched]
            self._selector.unregister(watched.fileno())
            watched.close()

    def _receive(self, source: _Socket) -> list[bytes] | None:
        if (frames := receive(source)) is None:
            self._ready.discard(source)
        return frames


def _is_tier(feed: Feed[Any]) -> bool:
    return isinstance(feed.stream.cache, TierCache)


def _topical(frames: list[bytes]) -> bytes:
    return with_topic(b"".join(frames[-3:-2]), frames[-1])


def _is_batch(frames: list[bytes], stream: Stream[Any], now: float) -> bool:
    """Whatever comes before them, the last two frames are the sequence number and the payload."""
    if len(frames) >= 2 and len(frames[-2]) == 8:
        return True
    stream.on_malformed("its message has no 8-byte sequence frame", now)
    return False


def _survive(work: Callable[[], None]) -> None:
    """One pod's trouble, such as running out of sockets, must not stop the others' events."""
    try:
        work()
    except Exception:
        log.exception("the subscriber hit an error and carries on")
