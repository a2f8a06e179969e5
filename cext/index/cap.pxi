# Which blocks go at the cap: the oldest, but none before the blocks that follow it.
#
# A block is worth as much as the best one after it, and of equals the deepest goes first. Noting
# parents takes time and memory, so a pod does without until it comes near its cap. A block with no
# link (stored before, loaded or inferred) may follow any shallower one that has none. So once some
# have a link, all that are stored get one: nothing would keep a linked parent for an unlinked child.

cdef enum:
    LINKED = 1 << 20  # parents are noted from so many blocks below the cap
    STAMPS = 0x10000


cdef struct Row:
    uint32_t worth  # its stamp, plus STAMPS on the GPU: slower tiers are those with no removals
    uint32_t parent  # a row's number; 0, which no entry has, if there is none
    bint is_linked


cdef int link_to_parents(Entries *entries, Batch *batch, const Event *event) except -1 nogil:
    """A first block has the parent 0, and so has one of a store that skips blocks."""
    cdef const uint64_t *keys = hashes_of(batch, event)
    cdef uint64_t parent = event.parent if event.has_parent else 0
    cdef uint64_t *link
    cdef size_t i
    reserve(&entries.parents, event.hashes.count)
    for i in range(event.hashes.count if event.tokens.count else 0):
        link = insert(&entries.parents, keys[i])
        if event.hashes.count == blocks_spanned(event):
            # Of groups with different block sizes, the finest passes through all the blocks.
            if not link[1] or entry_of(entries, parent).end > entry_of(entries, link[1]).end:
                link[1] = parent
            parent = keys[i]
    return 0


cdef int drop_leaves(Entries *entries, size_t count) except -1 nogil:
    """Release the `count` entries of least worth. There must be so many."""
    cdef Row *rows = <Row *>calloc(entries.table.count, sizeof(Row))
    cdef uint32_t *by_worth = <uint32_t *>calloc(3 * STAMPS, sizeof(uint32_t))
    cdef uint64_t *ties = <uint64_t *>calloc(entries.table.count, sizeof(uint64_t))
    try:
        if rows == NULL or by_worth == NULL or ties == NULL:
            return out_of_memory()
        _appraise(entries, rows)
        _raise_ancestors(entries, rows)
        _raise_unlinked(entries, rows, by_worth + 2 * STAMPS)
        return _drop(entries, rows, count, by_worth, ties)
    finally:
        free(rows)
        free(by_worth)
        free(ties)


cdef void _appraise(const Entries *entries, Row *rows) noexcept nogil:
    cdef const uint64_t *link
    cdef Entry *entry
    cdef size_t i, words
    for i in range(entries.table.count):
        entry = entry_at(entries, i)
        if entry.key:
            link = find(&entries.parents, entry.key)
            words = <uint64_t *>entry_of(entries, link[1]) - entries.table.rows
            rows[i].worth = is_held(entries, entry, on_gpu=True) * STAMPS + entry.stamp
            rows[i].parent, rows[i].is_linked = words // entries.table.stride, link[0] != 0


cdef void _raise_ancestors(const Entries *entries, Row *rows) noexcept nogil:
    """Later rows are mostly the newer, so from the end most walks stop at once."""
    cdef size_t i, above
    for i in range(entries.table.count - 1, 0, -1):
        above = rows[i].parent
        while above and rows[above].worth < rows[i].worth:
            rows[above].worth = rows[i].worth
            above = rows[above].parent


cdef void _raise_unlinked(const Entries *entries, Row *rows, uint32_t *deepest) noexcept nogil:
    """Give each the newest stamp of any that is deeper. `deepest` is zeros, one for each stamp."""
    cdef size_t i, stamp, step
    for i in range(entries.table.count):
        if not rows[i].is_linked:
            stamp = rows[i].worth % STAMPS
            deepest[stamp] = max(deepest[stamp], entry_at(entries, i).end)
    for stamp in range(UINT16_MAX, 0, -1):
        deepest[stamp - 1] = max(deepest[stamp - 1], deepest[stamp])
    for i in range(entries.table.count):
        step = STAMPS // 2 if entry_at(entries, i).end and not rows[i].is_linked else 0
        while step:
            stamp = rows[i].worth % STAMPS + step
            if stamp < STAMPS and deepest[stamp] > entry_at(entries, i).end:
                rows[i].worth += step
            step //= 2


cdef int _drop(
    Entries *entries, const Row *rows, size_t count, uint32_t *tally, uint64_t *ties
) except -1 nogil:
    cdef size_t bar = 0, tied = 0, i
    cdef Entry *entry
    for i in range(entries.table.count):
        tally[rows[i].worth] += entry_at(entries, i).key != 0
    while count > tally[bar]:
        count -= tally[bar]
        bar += 1
    for i in range(entries.table.count):
        entry = entry_at(entries, i)
        if entry.key and rows[i].worth < bar:
            _release_all(entries, entry)
        elif entry.key and rows[i].worth == bar:
            ties[tied] = <uint64_t><uint32_t>(entry.end - 1) << 32 | i  # orphans are the deepest
            tied += 1
    qsort(ties, tied, sizeof(uint64_t), _largest_first)
    for i in range(count):
        _release_all(entries, entry_at(entries, <uint32_t>ties[i]))
    return 0


cdef int _largest_first(const void *a, const void *b) noexcept nogil:
    cdef uint64_t first = (<const uint64_t *>a)[0], second = (<const uint64_t *>b)[0]
    return (first < second) - (first > second)


cdef int _release_all(Entries *entries, Entry *entry) except -1 nogil:
    cdef size_t lane
    for lane in range(entries.lanes.count):
        release(entries, entry, lane, MAX_COPIES)
    return 0
