# Blocks that a request has reused, and whose stores we missed.
#
# We have not got their hashes, and so will not know their removals. vLLM evicts a prefix from its
# end, so they are kept for as long as the first block after them whose hash we do know: their anchor.
# Each is an entry keyed by its name, and its count is of the blocks that directly follow it.
#
# Where no such block is known, their anchor is an entry of no block, which is adrift: it goes as soon
# as eviction reaches the blocks that we know, since those were used at about the same time.


cdef infer_blocks(
    Entries *entries, PrefixTable holders, anchor, prompt, uint32_t group, size_t start, size_t stop
):
    """Count the prompt's blocks between these positions as held in the group.

    `anchor` is the key of the last of them, or None if its hash is not known either.
    """
    cdef size_t lane = find_lane(&entries.lanes, group, GPU, ENGINE), j
    if lane == entries.lanes.count or not entries.lanes.at[lane].facts.shape.size:
        return
    cdef size_t size = entries.lanes.at[lane].facts.shape.size, blocks = stop // size
    names = names_of(entries.namer, prompt, size, entries.lanes.at[lane].facts.shape.lookahead)
    if not 0 < blocks <= <size_t>len(names):
        return
    reserve(&entries.table, blocks + 1)
    reserve(&entries.supports, blocks + 1)
    cdef uint64_t later = key_of(entries, names[blocks - 1] + 1) if anchor is None else anchor
    if anchor is None:
        (<Entry *>insert(&entries.table, later)).name = ADRIFT
        entries.has_adrift = True
    elif entry_of(entries, later).name != names[blocks - 1]:
        return
    if not counts(entry_of(entries, later))[lane]:
        add_copies(entries, entry_of(entries, later), lane, 1)
        counts(entry_of(entries, later))[lane] |= PRESUMED
        entries.has_presumed = True
    for j in range(blocks - (anchor is not None), start // size, -1):
        later = _infer_block(entries, holders, lane, later, names[j - 1], j * size)


cdef list find_anchors(const Entries *entries, prompts, size_t lookahead):
    """For each (prompt, length), the key of a GPU block that ends there, or None, in one scan."""
    cdef Table wanted
    cdef uint64_t *slot
    cdef Entry *entry
    cdef size_t i
    names = [
        next(iter(names_of(entries.namer, prompt, length, lookahead)), 0)
        for prompt, length in prompts
    ]
    make_table(&wanted, len(names), 2)
    try:
        for name in names:
            insert(&wanted, as_key(name))
        with nogil:
            for i in range(entries.table.count):
                entry = entry_at(entries, i)
                slot = find(&wanted, as_key(entry.name))
                if slot[0] and entry.end and entry.key != key_of(entries, entry.name):
                    slot[1] = entry.key if is_held(entries, entry, on_gpu=True) else slot[1]
        return [find(&wanted, as_key(name))[1] or None for name in names]
    finally:
        free_table(&wanted)


cdef int drop_adrift(Entries *entries) except -1 nogil:
    cdef Entry *entry
    cdef size_t i, lane
    for i in range(entries.table.count):
        entry = entry_at(entries, i)
        for lane in range(entries.lanes.count if entry.name == ADRIFT and not entry.end else 0):
            release(entries, entry, lane, MAX_COPIES)
    entries.has_adrift = False
    return 0


cdef uint64_t _infer_block(
    Entries *entries, PrefixTable holders, size_t lane, uint64_t later, uint64_t name, size_t end
) except 0:
    """Have `later` keep this block, if it needs keeping. Say which keeps the one before it."""
    cdef uint64_t key = key_of(entries, name)
    cdef bint inferred = counts(entry_of(entries, key))[lane] != 0
    cdef uint64_t kept = find(&entries.supports, support_key(later, lane))[1]
    if inferred and kept:
        return key
    if not inferred and lane_has(entries, holders, lane, name):
        return later
    cdef Entry *entry = <Entry *>insert(&entries.table, key)
    name_entry(entries, entry, name, end)
    add_copies(entries, entry, lane, 1)
    _link(entries, lane, later, key)
    if kept:  # an earlier block, and this one has gone missing between the two
        _link(entries, lane, key, kept)
    return key


cdef void _link(Entries *entries, size_t lane, uint64_t later, uint64_t earlier) noexcept:
    cdef uint64_t *support = insert(&entries.supports, support_key(later, lane))
    support[1], support[2] = earlier, lane
