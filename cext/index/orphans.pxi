# Resolves orphan stores, whose prefix the events do not show, by the prompts that the pod was sent.


cdef bint has_orphan_stores(Blocks *blocks, Batch *batch) noexcept nogil:
    cdef size_t i
    for i in range(batch.events.count):
        if _is_orphan(blocks, batch, event_at(batch, i)):
            return True
    return False


cdef bint _is_orphan(Blocks *blocks, Batch *batch, const Event *event) noexcept nogil:
    if event.type != STORED or not event.tokens.count:
        return False
    if event.hashes.count < blocks_spanned(event):  # the keys of skipped blocks were not sent
        return needs_guessing(blocks, event)
    return event.has_parent and _lacks_parent(blocks, batch, event)


cdef bint _lacks_parent(Blocks *blocks, Batch *batch, const Event *event) noexcept nogil:
    """Whether the parent is unlinked, or is not cached although full attention needs it."""
    cdef size_t number = pool_of(&blocks.pools, event)
    cdef const Pool *pool = &blocks.pools.at[number]
    cdef Block *parent = find_block(blocks, event.parent)
    if event.hashes.count and not counts(find_block(blocks, hashes_of(batch, event)[0]))[number]:
        return False  # the batch has removed it again
    if not parent.end:
        return True
    if event.medium != GPU or skips_blocks(pool) or event.block_size != pool.facts.shape.size:
        return False
    if pool.facts.shape.kind == NO_KIND and gpu_groups(&blocks.pools) > 1:
        return False
    return not counts(parent)[number]


cdef list resolve_orphans(Blocks *blocks, Batch *batch, locate):
    """Link the orphan stores whose tokens fit exactly one position in the recent prompts.

    `locate(tokens as bytes, block size)` returns each (prompt, offset) where they may begin. This
    returns (parent's key, prompt, offset) for each store that follows blocks which were missed.
    """
    cdef Event *event
    cdef size_t i
    orphans = [
        (i, event_at(batch, i).has_parent and _lacks_parent(blocks, batch, event_at(batch, i)))
        for i in range(batch.events.count)
        if _is_orphan(blocks, batch, event_at(batch, i))
    ]
    missed = []
    for i, lacked_parent in orphans:
        event = event_at(batch, i)
        tokens = (<char *>tokens_of(batch, event))[:event.tokens.count * sizeof(uint32_t)]
        matches = {
            found: (prompt, offset)
            for prompt, offset in locate(tokens, event.block_size)
            if (found := _prefixes_at(blocks, event, prompt, offset))
        }
        if len(matches) == 1:
            (parent_hash, prefix_hash, skipped), (prompt, offset) = matches.popitem()
            _resolve(blocks, batch, event, offset, parent_hash, prefix_hash, skipped)
            if lacked_parent and event.medium == GPU and event.guessed_start != offset:
                missed.append((event.parent, prompt, offset))
        elif matches and not lacked_parent:  # they differ in skipped keys, so match none
            (parent_hash, prefix_hash, skipped), (prompt, offset) = matches.popitem()
            _resolve(blocks, batch, event, offset, parent_hash, prefix_hash + 1, skipped)
    link_batch(blocks, batch)
    return missed


cdef tuple _prefixes_at(Blocks *blocks, const Event *event, prompt, size_t offset):
    """If the store fits there, return (parent's hash, hash after skipped blocks, their count)."""
    cdef Prefix parent = parent_of(blocks, event)
    cdef size_t size = event.block_size, first = offset // size, skipped
    if (offset != 0) != event.has_parent or not _has_keys_of(event, prompt):
        return None
    hashes = prefix_hashes_of(blocks.hasher, prompt, size, _lookahead(blocks, event))
    if <size_t>len(hashes) < max(first, <size_t>1):
        return None
    parent_hash = hashes[first - 1] if first else 0
    if event.has_parent and parent.known and parent.hash != parent_hash:
        return None
    if event.medium == GPU and not parent.known and _has_known_hash(blocks, parent_hash):
        return None
    skipped = min(blocks_spanned(event) - event.hashes.count, <size_t>len(hashes) - first)
    return parent_hash, hashes[first + skipped - 1] if skipped else parent_hash, skipped


cdef size_t _lookahead(const Blocks *blocks, const Event *event) noexcept:
    if event.hashes.count:
        return event.lookahead
    return blocks.pools.at[pool_of(&blocks.pools, event)].facts.shape.lookahead


cdef bint _has_keys_of(const Event *event, prompt) except -1:
    _, adapter, salt, _ = prompt
    if event.cache_salt.value and not _equals(event.cache_salt, salt):
        return False
    return event.medium != GPU or _equals(event.lora_name, adapter)


cdef bint _equals(Item sent, str text) except -1:
    encoded = (text or "").encode("utf-8", "surrogatepass")
    return encoded == (sent.data[:sent.value] if sent.value else b"")


cdef bint _has_known_hash(const Blocks *blocks, uint64_t prefix_hash) noexcept:
    """Whether a real block has this prefix. If so, a store with another parent is not of it."""
    cdef Block *assumed = find_block(blocks, key_of(blocks, prefix_hash))
    return gpu_has(blocks, prefix_hash) and not is_cached(blocks, assumed)


cdef _resolve(
    Blocks *blocks, Batch *batch, Event *event,
    size_t offset, uint64_t parent_hash, uint64_t prefix_hash, size_t skipped,
):
    cdef Block *parent
    cdef Event run = last_window(event)
    cdef size_t end = offset + skipped * event.block_size
    cdef Prefix prefix = Prefix(True, prefix_hash, end, event.lookahead)
    if event.has_parent and event.medium == GPU:  # LMCache gives 0 for a parent it did not store
        reserve(&blocks.by_hash, 1)
        parent = <Block *>insert(&blocks.by_hash, event.parent)
        link_block(blocks, parent, parent_hash, offset)
        note_if_evicted(blocks, parent)
    if not event.hashes.count:
        guess_from_the_tail(blocks, batch, event)
    elif prefix.end:
        link_run(blocks, batch, &run, prefix, skipped)
