# Links each stored engine hash to the prefix that it stands for, from the events alone.
#
# An engine hash means the same prefix in every group and medium, and the event that explains it may
# come after one that uses it. With a lookahead of k, a prefix hash also covers the next k tokens.
# A dense store lists a hash for every block that its tokens span; a sparse one skips some.

cdef enum:
    LINK_ROUNDS = 4  # engines need one; more serve a child that is listed before its parent
    TOKEN_BYTES = 4


cdef inline Py_ssize_t link_batch(Blocks *blocks, Batch *batch) except -1 nogil:
    """Link every block whose prefix is certain. Return how many of dense stores stay unlinked."""
    cdef Event *event
    cdef size_t i, unlinked = 0, unlinked_before = 0
    cdef int _
    for _ in range(LINK_ROUNDS):
        unlinked = 0
        for i in range(batch.events.count):
            event = event_at(batch, i)
            if event.type == STORED and 0 < event.hashes.count == blocks_spanned(event):
                unlinked += link_run(blocks, batch, event, parent_of(blocks, event), 0)
        if unlinked in (0, unlinked_before):
            break
        unlinked_before = unlinked
    for i in range(batch.events.count):
        event = event_at(batch, i)
        if event.type == STORED and 0 < event.hashes.count < blocks_spanned(event):
            _link_smaller_blocks(blocks, batch, event)
        elif unlinked and i and event.type == STORED and event.hashes.count == 1:
            _link_partial_block(blocks, batch, event, event_at(batch, i - 1))
    return unlinked


cdef inline Prefix parent_of(const Blocks *blocks, const Event *event) noexcept nogil:
    """Return the prefix that comes before the event's tokens."""
    if not event.has_parent:
        return Prefix(True, root_of(blocks.hasher, event), 0, 0)
    cdef Block *parent = find_block(blocks, event.parent)
    return Prefix(parent.end != 0, parent.prefix_hash, parent.end, event.lookahead)


cdef inline Py_ssize_t link_run(
    Blocks *blocks, Batch *batch, const Event *event, Prefix prefix, size_t first
) except -1 nogil:
    """Link the event's hashes as its last blocks. Return how many stay unlinked.

    `prefix` is what comes before the event's block number `first`.
    """
    cdef const uint32_t *tokens = tokens_of(batch, event)
    cdef const Hasher *hasher = blocks.hasher
    cdef const ExtraKey *extra = extras_of(batch, event)
    cdef const ExtraKey *extras_end = extra + event.extras.count
    cdef size_t size = event.block_size, ahead = event.lookahead, covered, i
    cdef size_t start = (blocks_spanned(event) - event.hashes.count) * size
    cdef size_t hashed = first * size + prefix.ahead  # how many of its tokens `prefix` covers
    cdef Py_ssize_t unlinked = 0
    cdef uint64_t prefix_hash, terms
    cdef Block *block
    prefix.end += start - first * size
    reserve(&blocks.by_hash, event.hashes.count)
    for i in range(event.hashes.count):
        terms = 0
        while extra < extras_end and extra.block == i:
            covered = max(hashed, start) - start
            terms = plus(terms, extra_key_term(hasher, extra, covered, size + ahead))
            extra += 1
        start += size
        block = <Block *>insert(&blocks.by_hash, hashes_of(batch, event)[i])
        if prefix.known:
            prefix_hash = extend(hasher, prefix.hash, tokens + hashed, start + ahead - hashed)
            prefix_hash = plus(prefix_hash, terms)
            if event.medium == GPU or _may_link_offloaded(blocks, event, block, prefix_hash):
                link_block(blocks, block, prefix_hash, prefix.end + size)
        prefix.known, prefix.hash, prefix.end = block.end != 0, block.prefix_hash, block.end
        hashed = start + ahead
        unlinked += block.end == 0
    return unlinked


cdef inline bint _may_link_offloaded(
    const Blocks *blocks, const Event *event, const Block *block, uint64_t prefix_hash
) noexcept nogil:
    """Offload events omit salts and images (LMCache's omit adapters), so the GPU must confirm."""
    if event.extras.count or event.pinned or blocks.pools.sends_all_keys:
        return True
    return not block.end and (not blocks.pools.has_keys or gpu_has(blocks, prefix_hash))


cdef inline int _link_smaller_blocks(
    Blocks *blocks, Batch *batch, const Event *event
) except -1 nogil:
    """Link the blocks that a window group's store lists and no denser group has linked.

    They are smaller blocks, in a window that ends on a linked block. Counting back from that block
    needs none of the skipped blocks' extra keys, which are not sent.
    """
    cdef const uint32_t *tokens = tokens_of(batch, event) + event.lookahead
    cdef const ExtraKey *extras = extras_of(batch, event)
    cdef size_t size = event.block_size, ahead = event.lookahead
    cdef size_t extras_left = event.extras.count, i, stop
    cdef size_t spanned = size  # tokens of the window that have been linked
    cdef Prefix start = parent_of(blocks, event)
    cdef uint64_t term, prefix_hash
    cdef Block later
    cdef Block *block
    if not start.known or not has_other_block_size(&blocks.pools, size):
        return 0
    reserve(&blocks.by_hash, event.hashes.count)
    block = <Block *>insert(&blocks.by_hash, hashes_of(batch, event)[event.hashes.count - 1])
    if ahead and event.window and not (block.end or blocks.pools.has_keys):
        # The window's last block waits for its lookahead, so the event ends with those before it.
        prefix_hash = _hash_at(blocks, start, tokens - ahead, event.tokens.count + ahead)
        link_block(blocks, block, prefix_hash, start.end + event.tokens.count)
    for i in range(event.hashes.count - 1, 0, -1):
        later = find_block(blocks, hashes_of(batch, event)[i])[0]
        while extras_left and extras[extras_left - 1].block == i:
            extras_left -= 1
            term = extra_key_term(blocks.hasher, &extras[extras_left], ahead, size + ahead)
            later.prefix_hash = minus(later.prefix_hash, term)
        block = <Block *>insert(&blocks.by_hash, hashes_of(batch, event)[i - 1])
        stop = later.end - start.end
        if block.end:
            spanned = size
        elif spanned + 1 < event.window and later.end and size < stop <= event.tokens.count:
            spanned += size
            prefix_hash = retract(blocks.hasher, later.prefix_hash, tokens + stop - size, size)
            link_block(blocks, block, prefix_hash, later.end - size)
    return 0


cdef inline int _link_partial_block(
    Blocks *blocks, Batch *batch, const Event *event, const Event *before
) except -1 nogil:
    """Link a partial block, whose parent is never announced, by the store of the filled block."""
    cdef Block *block = find_block(blocks, hashes_of(batch, event)[0])
    cdef size_t part = event.block_size, ahead = event.lookahead, end = 2 * part, found = 0
    if block.end or blocks_spanned(event) != 1 or before.type != STORED or before.extras.count:
        return 0
    if before.group != event.group or before.medium != GPU or before.lookahead != ahead:
        return 0
    cdef const uint32_t *tokens = tokens_of(batch, before)
    cdef Prefix start = parent_of(blocks, before)
    while start.known and blocks_spanned(before) and end < before.block_size:
        if not memcmp(tokens + end - part, tokens_of(batch, event), (part + ahead) * TOKEN_BYTES):
            if found:
                return 0
            found = end
        end += part
    if found:
        start.hash = _hash_at(blocks, start, tokens, found + ahead)
        link_block(blocks, block, start.hash, start.end + found)
    return 0


cdef inline uint64_t _hash_at(
    const Blocks *blocks, Prefix start, const uint32_t *tokens, size_t count
) noexcept nogil:
    """Return the prefix hash `count` tokens after `start`, if no extra key is among them."""
    return extend(blocks.hasher, start.hash, tokens + start.ahead, count - start.ahead)


cdef inline bint needs_guessing(const Blocks *blocks, const Event *event) noexcept nogil:
    """Whether the event is a GPU store of a model that has no dense group to explain it."""
    cdef size_t is_generated = event.has_parent and not event.hashes.count  # if it is of one block
    return (
        event.type == STORED
        and event.medium == GPU
        and blocks_spanned(event) > is_generated
        and all_skip_blocks(&blocks.pools)
    )


cdef inline Event last_window(const Event *event) noexcept nogil:
    """Return the event with only hashes that can be adjacent: a window, or two a block apart."""
    cdef Event run = event[0]
    cdef size_t reach = (max(event.window, 2u) + event.block_size - 2) // event.block_size
    if reach + 1 < event.hashes.count < blocks_spanned(event):
        run.hashes.count = 0 if event.extras.count else reach
        run.hashes.first += event.hashes.count - reach
    return run


cdef inline int guess_from_the_tail(Blocks *blocks, Batch *batch, Event *event) except -1 nogil:
    """With no dense group, link the listed hashes as the last blocks: those of a prompt's end.

    A long prompt is prefilled in several steps, of which the early ones list no hash. So a parent
    that was never announced is taken to be the end of the newest such step.
    """
    cdef Pool *pool = &blocks.pools.at[pool_of(&blocks.pools, event)]
    cdef Prefix prefix = parent_of(blocks, event)
    cdef Event run = last_window(event)
    if not prefix.known:
        prefix, pool.skipped_end.known = pool.skipped_end, False
        event.guessed_start = prefix.end if prefix.known else 0
    elif event.has_parent and not event.hashes.count:
        prefix.ahead = pool.facts.shape.lookahead  # such a store does not say it
    if not prefix.known or prefix.ahead > event.tokens.count:
        return 0
    if not event.hashes.count:
        prefix.hash = _hash_at(blocks, prefix, tokens_of(batch, event), event.tokens.count)
        pool.skipped_end = Prefix(True, prefix.hash, prefix.end + event.tokens.count, 0)
    elif _tail_fits(blocks, batch, &run, prefix.end):
        link_run(blocks, batch, &run, prefix, 0)
    return 0


cdef inline bint _tail_fits(
    const Blocks *blocks, Batch *batch, const Event *event, uint64_t start
) noexcept nogil:
    """Whether some listed hash is unlinked, and none is known to lie elsewhere."""
    cdef uint64_t end = start + event.tokens.count - event.hashes.count * event.block_size
    cdef bint unlinked = False
    cdef uint32_t known
    cdef size_t i
    for i in range(event.hashes.count):
        end += event.block_size
        known = find_block(blocks, hashes_of(batch, event)[i]).end
        unlinked |= known == 0
        if known not in (0, end):
            return False
    return unlinked
