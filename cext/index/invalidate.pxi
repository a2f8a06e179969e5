# Dropping the blocks that an engine's reply has contradicted.


cdef distrust_blocks(Entries *entries, claims, int64_t clock):
    """Drop the blocks that the engine has not had, although they were counted at the time.

    A claim is (prompt, unit, lookahead, first, last, since): the blocks that end after `first`
    tokens and up to `last`, as they were when the ledger's `clock` read `since`.
    """
    cdef Table doubted  # name to the stamp then, and `first`
    cdef uint64_t *doubt
    cdef size_t unit, lookahead, first, last
    cdef int64_t since
    make_table(&doubted, 0, 3)
    try:
        for prompt, unit, lookahead, first, last, since in claims:
            names = names_of(entries.namer, prompt, unit, lookahead)
            for name in names[first // unit:last // unit]:
                reserve(&doubted, 1)
                doubt = insert(&doubted, as_key(name))
                doubt[1], doubt[2] = max(entries.now - (clock - since), 0), first
        with nogil:
            _drop_doubted(entries, &doubted)
    finally:
        free_table(&doubted)


cdef int _drop_doubted(Entries *entries, const Table *doubted) except -1 nogil:
    cdef const uint64_t *doubt
    cdef Entry *entry
    cdef size_t i, lane
    for i in range(entries.table.count):
        entry = entry_at(entries, i)
        doubt = find(doubted, as_key(entry.name)) if entry.end else NULL
        for lane in range(entries.lanes.count if doubt and doubt[0] else 0):
            if entry.stamp > doubt[1]:
                _keep_the_new_copy(entries, entry, lane)
            elif _is_refuted(entries, &entries.lanes.at[lane], entry.end - doubt[2]):
                release(entries, entry, lane, MAX_COPIES)
    return 0


cdef bint _is_refuted(const Entries *entries, const Lane *lane, size_t past_hit) noexcept nogil:
    """A tier's first missing chunk ends the hit. It would not announce the later ones again."""
    if lane.facts.medium == GPU or all_skip_blocks(&entries.lanes):
        return True
    return past_hit <= max(lane.facts.chunk, lane.facts.shape.size)


cdef int _keep_the_new_copy(Entries *entries, Entry *entry, size_t lane) except -1 nogil:
    """A block stored since the request is real, and the only copy.

    But a hybrid's full group stores a second one whenever another group was the one to miss.
    """
    cdef const Lane *own = &entries.lanes.at[lane]
    cdef uint32_t copies = counts(entry)[lane] & MAX_COPIES
    if own.facts.medium == GPU and copies > 1:
        if skips_blocks(own) or gpu_groups(&entries.lanes) == 1:
            release(entries, entry, lane, copies - 1)
    return 0
