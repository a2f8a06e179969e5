"""A model of vLLM's block pool and cache manager, with no I/O and no clock.

It shares no code with the index, so that tests can hold one against the other. Its rules:

- A block is pinned by running requests or else free. A free block stays cached until it is reused.
- Nothing is de-duplicated: each physical copy is announced, and later removed, on its own.
- A sparse group (sliding window or Mamba) caches only what a later request needs to resume at a
  checkpoint: the end of the prompt, or the point up to which only full attention had a hit.
- A request reserves all its blocks when it is admitted, so it is never preempted.
"""

import hashlib
import secrets
from collections import OrderedDict
from dataclasses import dataclass, field
from math import ceil
from typing import Any, Literal

Layout = Literal["full", "swa", "mamba"]
Event = dict[str, Any]
Key = tuple[int, int]  # group, hash
WINDOW_TOKENS = 128


@dataclass(eq=False)
class Block:
    pins: int = 0
    key: Key | None = None


@dataclass
class Request:
    """A running request. Positions count blocks from the start of its prompt."""

    tokens: list[int]
    cache_salt: str | None
    prompt_tokens: int
    hashes: list[int] = field(default_factory=list)
    cached_tokens: int = 0
    announced: int = 0  # positions that were hit, or that an event has covered
    checkpoints: set[int] = field(default_factory=set)  # positions that the sparse group keeps
    blocks: dict[tuple[int, int], Block] = field(default_factory=dict)  # by position and group
    reserved: list[Block] = field(default_factory=list)


class BlockPool:
    """One pod's KV cache. `take_events` gives what vLLM would publish about it."""

    def __init__(self, layout: Layout = "full", blocks: int = 4096, block_size: int = 16) -> None:
        self.block_size = block_size
        self._layout = layout
        # As in many real hybrids, the sparse group is group 0.
        self._full_group = 0 if layout == "full" else 1
        # How many blocks before a position the sparse group must hold to resume there.
        self._reach = {"full": 0, "swa": ceil((WINDOW_TOKENS - 1) / block_size), "mamba": 1}[layout]
        self.max_model_len = (blocks - 1) // (self._full_group + 1) * block_size
        self._size = blocks
        self._free = OrderedDict.fromkeys(Block() for _ in range(blocks))  # next to be reused first
        self._copies: dict[Key, list[Block]] = {}
        self._seed = secrets.token_bytes(16)
        self._events: list[Event] = []

    @property
    def pinned_blocks(self) -> int:
        return self._size - len(self._free)

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def admit(
        self, prompt: list[int], max_tokens: int, cache_salt: str | None = None
    ) -> Request | None:
        """Pin the prompt's hit and reserve the rest; None if others must finish first."""
        request = Request(list(prompt), cache_salt, len(prompt))
        self._extend_hashes(request)
        hit, full_hit = self._find_hit(request)
        request.cached_tokens, request.announced = hit * self.block_size, hit
        wanted = [(i, self._full_group) for i in range(hit)] + [(i, 0) for i in self._tail(hit)]
        request.blocks = {(i, g): self._copies[g, request.hashes[i]][0] for i, g in wanted}

        ends = (full_hit, (len(prompt) - 1) // self.block_size, len(prompt) // self.block_size)
        request.checkpoints = {i for end in ends for i in self._tail(end) if i >= hit}
        needed = ceil((len(prompt) + max_tokens - 1) / self.block_size) - hit
        if self._reach:
            needed += len(request.checkpoints) + 1  # and one for the state that decoding updates
        if needed + sum(not block.pins for block in request.blocks.values()) > len(self._free):
            return None
        for block in request.blocks.values():
            self._free.pop(block, None)
            block.pins += 1
        request.reserved = [self._reuse_oldest() for _ in range(needed)]
        return request

    def step(self, request: Request, sampled: int) -> None:
        """Compute the request's tokens so far. The one sampled gets its KV in the next step."""
        self._extend_hashes(request)
        span = range(request.announced, len(request.hashes))
        if span:
            if self._reach:
                self._store(request, 0, span, [i for i in span if i in request.checkpoints])
            self._store(request, self._full_group, span, list(span))
            request.announced = span.stop
        request.tokens.append(sampled)

    def finish(self, request: Request) -> None:
        """Unpin a request's blocks, tail first, so that shared prefixes are evicted last."""
        last = request.announced - 1
        if self._layout == "mamba" and last >= request.prompt_tokens // self.block_size:
            self._store(request, 0, range(last, last + 1), [last])
        pinned = [request.blocks[place] for place in sorted(request.blocks, reverse=True)]
        for block in pinned + request.reserved:
            block.pins -= 1
            if not block.pins:
                self._free[block] = None
                # A block with nothing cached in it is reused before any is evicted.
                self._free.move_to_end(block, last=block.key is not None)

    def _tail(self, end: int) -> range:
        return range(max(0, end - self._reach), end)

    def _find_hit(self, request: Request) -> tuple[int, int]:
        """The blocks that all groups can serve, and those that full attention alone could."""
        hashes = request.hashes
        limit = (request.prompt_tokens - 1) // self.block_size  # the last token is recomputed
        full_hit = 0
        while full_hit < limit and (self._full_group, hashes[full_hit]) in self._copies:
            full_hit += 1
        hit = full_hit
        while not all((0, hashes[i]) in self._copies for i in self._tail(hit)):
            hit -= 1
        return hit, full_hit

    def _extend_hashes(self, request: Request) -> None:
        size, hashes = self.block_size, request.hashes
        for i in range(len(hashes), len(request.tokens) // size):
            parent = hashes[-1] if hashes else request.cache_salt
            content = repr((parent, request.tokens[i * size : (i + 1) * size])).encode()
            digest = hashlib.blake2b(content, digest_size=8, key=self._seed).digest()
            hashes.append(int.from_bytes(digest))

    def _reuse_oldest(self) -> Block:
        block, _ = self._free.popitem(last=False)
        if block.key is not None:
            self._copies[block.key].remove(block)
            if not self._copies[block.key]:
                del self._copies[block.key]
            group, name = block.key
            self._events.append(
                {
                    "type": "BlockRemoved",
                    "block_hashes": [name],
                    "medium": "GPU",
                    "group_idx": group,
                }
            )
        block.pins, block.key = 1, None
        return block

    def _store(self, request: Request, group: int, span: range, kept: list[int]) -> None:
        """Cache the `kept` positions. The event has the tokens of all `span`, even so."""
        for i in kept:
            block = request.blocks[i, group] = request.reserved.pop()
            block.key = (group, request.hashes[i])
            self._copies.setdefault(block.key, []).append(block)
        size, salt = self.block_size, request.cache_salt
        event: Event = {
            "type": "BlockStored",
            "block_hashes": [request.hashes[i] for i in kept],
            "parent_block_hash": request.hashes[span.start - 1] if span.start else None,
            "token_ids": request.tokens[span.start * size : span.stop * size],
            "block_size": size,
            "lora_id": None,
            "medium": "GPU",
            "lora_name": None,
        }
        if kept:
            event["extra_keys"] = [[salt] if salt and i == 0 else None for i in kept]
        event["group_idx"] = group
        if group == self._full_group:
            event["kv_cache_spec_kind"] = "full_attention"
        elif self._layout == "mamba":
            event["kv_cache_spec_kind"] = "mamba"
        else:
            event["kv_cache_spec_kind"] = "sliding_window"
            event["kv_cache_spec_sliding_window"] = WINDOW_TOKENS
        self._events.append(event)
