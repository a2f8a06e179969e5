"""Publishes the tier's stores and evictions as vLLM's KV events. No I/O and no clock.

The rules:
- Only a namespace that has clients is announced. `AllBlocksCleared` ends it.
- A group of a chunk is announced once every rank has it, and only after the chunk's full groups
  and its parent. So a reader can link every hash to its prefix when it first sees it.
- A prefix can stay in the pool for longer than its events stay in the replay buffer. So every so
  many batches each chunk is removed and stored again within one batch, which changes nothing for
  a reader who knew it.
- Consecutive chunks that gain the same groups share their events, as an engine's blocks do.
- The pool and the disk are announced apart, each as its medium. A hidden one is announced as empty.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence

import msgspec

from ..decoder.topic import TierTopic
from .catalog import TOKEN_BYTES, Chunk, NamespaceCache
from .layout import Namespace

FLUSH_INTERVAL_S = 0.02  # so the replay buffer lasts for minutes, however many clients store
BATCH_BLOCKS = 4096
EVENT_BLOCKS = 512


class _Event(msgspec.Struct, tag=True, omit_defaults=True, gc=False):
    pass


class BlockStored(_Event):
    block_hashes: list[int]
    parent_block_hash: int | None
    token_ids: list[int]
    block_size: int
    lora_id: None
    medium: str
    lora_name: str | None
    extra_keys: Sequence[object] | None
    group_idx: int
    kv_cache_spec_kind: str
    kv_cache_spec_sliding_window: int | None = None
    lookahead_token_ids: list[list[int]] | None = None


class BlockRemoved(_Event):
    block_hashes: list[int]
    medium: str
    group_idx: int


class AllBlocksCleared(_Event):
    pass


class _Backlog:
    """One namespace's events on one medium that are yet to be published."""

    def __init__(self, cache: NamespaceCache) -> None:
        namespace = self._namespace = cache.namespace
        self._kinds = [(group.kind, group.window or None) for group in namespace.layout.groups]
        windows = _windows(namespace)
        self._kinds += [("full_attention", None)] * (len(windows) - len(self._kinds))
        sizes = namespace.block_size, namespace.layout.lookahead
        self.topic = bytes(TierTopic(namespace.digest, *sizes, windows, namespace.model))
        self._cache, self.is_hidden = cache, False
        self.events: list[BlockStored | BlockRemoved] = []
        self.to_repeat: deque[Chunk] = deque()
        self.repeat()

    def repeat(self) -> None:
        self.to_repeat = deque(self._cache.in_order())
        self.is_due = True  # even with no events, so that readers learn of the namespace

    def store(self, run: list[Chunk], groups: Iterable[int]) -> None:
        """Announce the groups of chunks that follow one another, and have the same adapter."""
        if self.is_hidden:
            return
        size, parent = self._namespace.block_size, run[0].parent
        contents = [chunk.content for chunk in run]
        tokens, ahead = [content.tokens for content in contents], None
        if self._namespace.layout.lookahead:
            ahead = [_token_ids(each[size * TOKEN_BYTES :]) for each in tokens]
            tokens = [each[: size * TOKEN_BYTES] for each in tokens]
        hashes, token_ids = _event_hashes(run), _token_ids(b"".join(tokens))
        keys = [content.extra_keys or None for content in contents]
        self.events += [
            BlockStored(
                block_hashes=hashes,
                parent_block_hash=_event_hashes([parent])[0] if parent else None,
                token_ids=token_ids,
                block_size=size,
                lora_id=None,
                medium=self._cache.medium,
                lora_name=contents[0].lora_name,
                extra_keys=keys if any(keys) else None,
                group_idx=group,
                kv_cache_spec_kind=self._kinds[group][0],
                kv_cache_spec_sliding_window=self._kinds[group][1],
                lookahead_token_ids=ahead,
            )
            for group in groups
        ]

    def remove(self, chunk: Chunk, groups: Iterable[int]) -> None:
        hashes, medium = _event_hashes([chunk]), self._cache.medium
        self.events += [BlockRemoved(hashes, medium, group) for group in groups]


class Announcer:
    def __init__(self, publish: Callable[[bytes, bytes], object] | None, repeat_every: int) -> None:
        """Publish by calling `publish(payload, topic)`, or not at all if it is None."""
        self._publish = publish
        self._repeat_every = repeat_every
        self._backlogs: dict[NamespaceCache, _Backlog] = {}
        self._batches = 0  # since the last repeat began
        self._flush_at = 0.0
        self._ended: list[bytes] = []  # topics

    @property
    def is_behind(self) -> bool:
        backlogs = self._backlogs.values()
        return bool(self._ended) or any(o.events or o.to_repeat or o.is_due for o in backlogs)

    def open(self, cache: NamespaceCache) -> None:
        if self._publish and cache not in self._backlogs:
            self._backlogs[cache] = _Backlog(cache)

    def close(self, namespace: Namespace) -> None:
        """End a namespace, on all media."""
        caches = [each for each in self._backlogs if each.namespace.digest == namespace.digest]
        self._ended += {self._backlogs.pop(cache).topic for cache in caches}

    def set_hidden(self, cache: NamespaceCache, is_hidden: bool) -> None:
        """Withdraw the cache's chunks, or announce them again."""
        if (backlog := self._backlogs.get(cache)) and backlog.is_hidden != is_hidden:
            backlog.is_hidden = is_hidden
            backlog.repeat()

    def stored(self, chunks: list[Chunk]) -> None:
        """Announce the groups that these chunks have completed. Parents come first."""
        if chunks and chunks[0].cache in self._backlogs:
            self.note(chunks)

    def note(self, chunks: list[Chunk]) -> None:
        """Like `stored`, but if the namespace is not open, the next `open` announces them."""
        if not chunks:
            return
        cache, waiting = chunks[0].cache, chunks[::-1]
        backlog, windows = self._backlogs.get(cache), _windows(cache.namespace)
        every, full = tuple(range(len(windows))), {g for g, w in enumerate(windows) if not w}
        runs: list[tuple[list[Chunk], tuple[int, ...]]] = []  # with the groups that are new
        run, last, last_new = list[Chunk](), None, every
        while waiting:
            chunk, whole = waiting.pop(), every
            if (old := chunk.announced) == every or (chunk.parent and not chunk.parent.announced):
                continue
            if 0 in chunk.ready:
                whole = tuple(filter(chunk.has, every))
                if not full.issubset(whole):
                    continue
            if not old:
                waiting += chunk.children
                if backlog and backlog.to_repeat:  # a late reader may not know its parent yet
                    backlog.to_repeat.append(chunk)
            chunk.announced = whole
            if new := tuple([group for group in whole if group not in old]) if old else whole:
                if not (
                    last is not None
                    and chunk.parent is last
                    and new == last_new
                    and chunk.content.lora_name == last.content.lora_name
                    and len(run) < EVENT_BLOCKS
                ):
                    runs.append((run := [], new))
                run.append(chunk)
                last, last_new = chunk, new
        if backlog:
            for run, groups in runs:
                backlog.store(run, groups)

    def removed(self, chunk: Chunk) -> None:
        if backlog := self._backlogs.get(chunk.cache):
            backlog.remove(chunk, chunk.announced)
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
                if not backlog.is_hidden:
                    backlog.repeat()
        for backlog in backlogs:
            self._send_events(backlog, wall_time)
            while backlog.to_repeat and len(backlog.events) < BATCH_BLOCKS // 2:
                chunk = backlog.to_repeat.popleft()
                backlog.remove(chunk, chunk.announced)
                backlog.store([chunk], chunk.announced)
            self._send_events(backlog, wall_time)

    def _send_events(self, backlog: _Backlog, wall_time: float) -> None:
        start = blocks = 0
        for number, event in enumerate(backlog.events):
            blocks += len(event.block_hashes)
            if blocks > BATCH_BLOCKS:
                self._send(backlog.topic, backlog.events[start:number], wall_time)
                start, blocks = number, len(event.block_hashes)
        if blocks or backlog.is_due:
            self._send(backlog.topic, backlog.events[start:], wall_time)
        backlog.events, backlog.is_due = [], False

    def _send(self, topic: bytes, events: Sequence[_Event], wall_time: float) -> None:
        assert self._publish
        self._publish(msgspec.msgpack.encode((wall_time, events, None)), topic)
        self._batches += 1


def _windows(namespace: Namespace) -> tuple[int, ...]:
    """Return the groups' windows. With no full group, an extra one with no bytes links chunks."""
    return (*namespace.windows, 0) if all(namespace.windows) else namespace.windows


def _token_ids(tokens: bytes) -> list[int]:
    return memoryview(tokens).cast("I").tolist()


def _event_hashes(chunks: list[Chunk]) -> list[int]:
    """Return the chunks' hashes as integers, as the engine's own events have them."""
    return list(map(int.from_bytes, [chunk.hash[-8:] for chunk in chunks]))
