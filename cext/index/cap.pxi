# Chooses the blocks to drop at `max_blocks_per_pod`: the oldest, but none before its descendants.
#
# A block has the highest priority of any block after it, and of equals the deepest goes first.
# Recording parents takes time and memory, so it starts only near the cap. A block with no record
# (stored earlier, loaded or assumed) may follow any shallower block that has none. So while any has
# one, all new blocks get one: nothing would keep a recorded parent for an unrecorded child.

cdef enum:
    PARENTS_MARGIN = 1 << 20  # parents are recorded from so many blocks below the cap
    STAMPS = 0x10000


cdef struct Row:
    uint32_t priority  # its stamp, plus STAMPS on the GPU: slower media may send no removals
    uint32_t parent  # a row's number, or 0 if there is none
    bint is_recorded


cdef int record_parents(Blocks *blocks, Batch *batch, const Event *event) except -1 nogil:
    """Record each stored block's parent, which is 0 for a first block or in a sparse store."""
    cdef const uint64_t *keys = hashes_of(batch, event)
    cdef uint64_t parent = event.parent if event.has_parent else 0
    cdef uint64_t *record
    cdef size_t i
    reserve(&blocks.parents, event.hashes.count)
    for i in range(event.hashes.count if event.tokens.count else 0):
        record = insert(&blocks.parents, keys[i])
        if event.hashes.count == blocks_spanned(event):
            # Of groups with different block sizes, the finest passes through all the blocks.
            if not record[1] or find_block(blocks, parent).end > find_block(blocks, record[1]).end:
                record[1] = parent
            parent = keys[i]
    return 0


cdef int drop_leaves(Blocks *blocks, size_t count) except -1 nogil:
    """Release the `count` blocks of lowest priority. There must be that many."""
    cdef Row *rows = <Row *>calloc(blocks.by_hash.count, sizeof(Row))
    cdef uint32_t *by_priority = <uint32_t *>calloc(3 * STAMPS, sizeof(uint32_t))
    cdef uint64_t *ties = <uint64_t *>calloc(blocks.by_hash.count, sizeof(uint64_t))
    try:
        if rows == NULL or by_priority == NULL or ties == NULL:
            return out_of_memory()
        _set_priorities(blocks, rows)
        _raise_ancestors(blocks, rows)
        _raise_unrecorded(blocks, rows, by_priority + 2 * STAMPS)
        return _drop(blocks, rows, count, by_priority, ties)
    finally:
        free(rows)
        free(by_priority)
        free(ties)


cdef void _set_priorities(const Blocks *blocks, Row *rows) noexcept nogil:
    cdef const uint64_t *record
    cdef Block *block
    cdef size_t i, words
    for i in range(blocks.by_hash.count):
        block = block_at(blocks, i)
        if block.key:
            record = find(&blocks.parents, block.key)
            words = <uint64_t *>find_block(blocks, record[1]) - blocks.by_hash.rows
            rows[i].priority = is_cached(blocks, block, on_gpu=True) * STAMPS + block.stamp
            rows[i].parent, rows[i].is_recorded = words // blocks.by_hash.stride, record[0] != 0


cdef void _raise_ancestors(const Blocks *blocks, Row *rows) noexcept nogil:
    """Raise each block to its descendants' priority. Newest first keeps most walks short."""
    cdef size_t i, above
    for i in range(blocks.by_hash.count - 1, 0, -1):
        above = rows[i].parent
        while above and rows[above].priority < rows[i].priority:
            rows[above].priority = rows[i].priority
            above = rows[above].parent


cdef void _raise_unrecorded(const Blocks *blocks, Row *rows, uint32_t *deepest) noexcept nogil:
    """Give each unrecorded block the newest stamp of any deeper one. `deepest` is all zeros."""
    cdef size_t i, stamp, step
    for i in range(blocks.by_hash.count):
        if not rows[i].is_recorded:
            stamp = rows[i].priority % STAMPS
            deepest[stamp] = max(deepest[stamp], block_at(blocks, i).end)
    for stamp in range(UINT16_MAX, 0, -1):
        deepest[stamp - 1] = max(deepest[stamp - 1], deepest[stamp])
    for i in range(blocks.by_hash.count):
        step = STAMPS // 2 if block_at(blocks, i).end and not rows[i].is_recorded else 0
        while step:
            stamp = rows[i].priority % STAMPS + step
            if stamp < STAMPS and deepest[stamp] > block_at(blocks, i).end:
                rows[i].priority += step
            step //= 2


cdef int _drop(
    Blocks *blocks, const Row *rows, size_t count, uint32_t *tally, uint64_t *ties
) except -1 nogil:
    cdef size_t cutoff = 0, tied = 0, i
    cdef Block *block
    for i in range(blocks.by_hash.count):
        tally[rows[i].priority] += block_at(blocks, i).key != 0
    while count > tally[cutoff]:
        count -= tally[cutoff]
        cutoff += 1
    for i in range(blocks.by_hash.count):
        block = block_at(blocks, i)
        if block.key and rows[i].priority < cutoff:
            release_all(blocks, block)
        elif block.key and rows[i].priority == cutoff:
            ties[tied] = <uint64_t><uint32_t>(block.end - 1) << 32 | i  # orphans are the deepest
            tied += 1
    qsort(ties, tied, sizeof(uint64_t), _largest_first)
    for i in range(count):
        release_all(blocks, block_at(blocks, <uint32_t>ties[i]))
    return 0


cdef int _largest_first(const void *a, const void *b) noexcept nogil:
    cdef uint64_t first = (<const uint64_t *>a)[0], second = (<const uint64_t *>b)[0]
    return (first < second) - (first > second)
