"""Publishes the tier's stores and evictions as vLLM's KV events. No I/O and no clock.

The rules:
- Only a namespace that has clients is announced. `AllBlocksCleared` ends it.
- A group of a chunk is announced once every rank has it, and only after the chunk's full groups
  and its parent. So a reader can link every hash to its prefix when it first sees it.
- A prefix can stay in the pool for longer than its events stay in the replay buffer. So every so
  many batches each chunk is removed and stored again within one batch, which changes nothing for
  a reader who knew it.
- A chunk may be both in the pool and on disk. It is announced as one copy, while either has it.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence

import msgspec

from ..decoder.topic import TierTopic
from .catalog import Chunk, NamespaceCache
from .layout import Namespace

FLUSH_INTERVAL_S = 0.02  # so the replay buffer lasts for minutes, however many clients store
BATCH_EVENTS = 4096
MEDIUM = "CPU"


class _Event(msgspec.Struct, tag=True, omit_defaults=True):
    pass


class BlockStored(_Event):
    block_hashes: tuple[int]
    parent_block_hash: int | None
    token_ids: list[int]
    block_size: int
    lora_id: None
    medium: str
    lora_name: str | None
    extra_keys: tuple[object] | None
    group_idx: int
    kv_cache_spec_kind: str
    kv_cache_spec_sliding_window: int | None = None
    lookahead_token_ids: tuple[list[int]] | None = None


class BlockRemoved(_Event):
    block_hashes: tuple[int]
    medium: str
    group_idx: int


class AllBlocksCleared(_Event):
    pass


class _Backlog:
    """One namespace's events that are yet to be published."""

    def __init__(self, caches: tuple[NamespaceCache, ...]) -> None:
        namespace = self._namespace = caches[0].namespace
        self._kinds = [(group.kind, group.window or None) for group in namespace.layout.groups]
        windows = _windows(namespace)
        self._kinds += [("full_attention", None)] * (len(windows) - len(self._kinds))
        sizes = namespace.block_size, namespace.layout.lookahead
        self.topic = bytes(TierTopic(namespace.digest, *sizes, windows, namespace.model))
        self._caches, self.has_copies = caches, len(caches) > 1
        self.events: list[_Event] = []
        self.to_repeat: deque[Chunk] = deque()
        self.repeat()

    def repeat(self) -> None:
        for cache in self._caches:
            self.to_repeat.extend(cache.in_order())
        self.is_due = True  # even with no events, so that readers learn of the namespace

    def only_in(self, chunk: Chunk, groups: Sequence[int]) -> Sequence[int]:
        """Return those of the groups that no other copy of the chunk has announced."""
        for cache in self._caches:
            if cache is not chunk.cache and (other := cache.chunks.get(chunk.hash)):
                groups = [group for group in groups if group not in other.announced]
        return groups

    def store(self, chunk: Chunk, groups: Iterable[int]) -> None:
        size, content = self._namespace.block_size, chunk.content
        tokens = memoryview(content.tokens).cast("I").tolist()
        self.events += [
            BlockStored(
                block_hashes=(_event_hash(chunk),),
                parent_block_hash=_event_hash(chunk.parent) if chunk.parent else None,
                token_ids=tokens[:size],
                block_size=size,
                lora_id=None,
                medium=MEDIUM,
                lora_name=content.lora_name,
                extra_keys=(content.extra_keys,) if content.extra_keys else None,
                group_idx=group,
                kv_cache_spec_kind=self._kinds[group][0],
                kv_cache_spec_sliding_window=self._kinds[group][1],
                lookahead_token_ids=(tokens[size:],) if len(tokens) > size else None,
            )
            for group in groups
        ]

    def remove(self, chunk: Chunk, groups: Iterable[int]) -> None:
        self.events += [BlockRemoved((_event_hash(chunk),), MEDIUM, group) for group in groups]


class Announcer:
    def __init__(self, publish: Callable[[bytes, bytes], object] | None, repeat_every: int) -> None:
        """Publish by calling `publish(payload, topic)`, or not at all if it is None."""
        self._publish = publish
        self._repeat_every = repeat_every
        self._backlogs: dict[str, _Backlog] = {}  # by the namespace's digest
        self._batches = 0  # since the last repeat began
        self._flush_at = 0.0
        self._ended: list[bytes] = []  # topics

    @property
    def is_behind(self) -> bool:
        backlogs = self._backlogs.values()
        return bool(self._ended) or any(o.events or o.to_repeat or o.is_due for o in backlogs)

    def open(self, cache: NamespaceCache, *others: NamespaceCache) -> None:
        """Begin to announce a namespace: its chunks in the pool, and those in `others`."""
        if self._publish and cache.namespace.digest not in self._backlogs:
            self._backlogs[cache.namespace.digest] = _Backlog((cache, *others))

    def close(self, cache: NamespaceCache) -> None:
        if backlog := self._backlogs.pop(cache.namespace.digest, None):
            self._ended.append(backlog.topic)

    def stored(self, chunks: list[Chunk]) -> None:
        """Announce the groups that these chunks have completed. Parents come first."""
        if chunks and chunks[0].cache.namespace.digest in self._backlogs:
            self.note(chunks)

    def note(self, chunks: list[Chunk]) -> None:
        """Like `stored`, but if the namespace is not open, the next `open` announces them."""
        if not chunks:
            return
        namespace, waiting = chunks[0].cache.namespace, chunks[::-1]
        backlog, windows = self._backlogs.get(namespace.digest), _windows(namespace)
        groups = range(len(windows))
        while waiting:
            chunk = waiting.pop()
            whole = tuple([group for group in groups if chunk.has(group)])
            lacks_a_full_group = any(not windows[g] and g not in whole for g in groups)
            if lacks_a_full_group or (chunk.parent and not chunk.parent.announced):
                continue
            if not chunk.announced:
                waiting += chunk.children
                if backlog and backlog.to_repeat:  # a late reader may not know its parent yet
                    backlog.to_repeat.append(chunk)
            if backlog and whole != chunk.announced:
                new = [group for group in whole if group not in chunk.announced]
                backlog.store(chunk, backlog.only_in(chunk, new) if backlog.has_copies else new)
            chunk.announced = whole

    def removed(self, chunk: Chunk) -> None:
        if backlog := self._backlogs.get(chunk.cache.namespace.digest):
            groups = chunk.announced
            backlog.remove(chunk, backlog.only_in(chunk, groups) if backlog.has_copies else groups)
        chunk.announced = ()

    def flush(self, now: float, wall_time: float) -> None:
        """Publish what has gathered, unless the last flush was only just now."""
        if now < self._flush_at or not self.is_behind:
            return
        self._flush_at = now + FLUSH_INTERVAL_S
        while self._ended:
            self._send(self._ended.pop(), [AllBlocksCleared()], wall_time)
        backlogs = self._backlogs.values()
        if self._batches >= self._repeat_every and not any(o.to_repeat for o in backlogs):
            self._batches = 0
            for backlog in backlogs:
                backlog.repeat()
        for backlog in backlogs:
            self._send_events(backlog, wall_time)
            while backlog.to_repeat and len(backlog.events) < BATCH_EVENTS // 2:
                chunk = backlog.to_repeat.popleft()
                backlog.remove(chunk, chunk.announced)
                backlog.store(chunk, chunk.announced)
            self._send_events(backlog, wall_time)

    def _send_events(self, backlog: _Backlog, wall_time: float) -> None:
        for start in range(0, len(backlog.events) or backlog.is_due, BATCH_EVENTS):
            self._send(backlog.topic, backlog.events[start : start + BATCH_EVENTS], wall_time)
        backlog.events, backlog.is_due = [], False

    def _send(self, topic: bytes, events: list[_Event], wall_time: float) -> None:
        assert self._publish
        self._publish(msgspec.msgpack.encode((wall_time, events, None)), topic)
        self._batches += 1


def _windows(namespace: Namespace) -> tuple[int, ...]:
    """Return the groups' windows. With no full group, an extra one with no bytes links chunks."""
    return (*namespace.windows, 0) if all(namespace.windows) else namespace.windows


def _event_hash(chunk: Chunk) -> int:
    """Return the chunk's hash as an integer, as the engine's own events have it."""
    return int.from_bytes(chunk.hash[-8:])
