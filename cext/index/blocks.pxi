# One publisher's entries: engine hash to prefix name, with copies counted in each lane.
#
# Invariant: once `flips` have been published, the pod's bit in `PrefixTable` is set for exactly the
# named entries that have a copy in that lane.

cdef enum:
    USUAL_FLIPS = 1024  # room for these stays between batches
    ENTRY_HEAD = 22  # bytes before an entry's counts
    MAX_COPIES = 0x7fff  # a count's other bit:
    PREDATES_RESET = 0x8000  # on a slower tier: a reset may have emptied it
    PRESUMED = 0x8000  # on the GPU: it is an anchor whose store we never saw
    ADRIFT = 1  # as the `name` of an entry with no `end`: see inferring.pyx


cdef struct Entry:  # followed by one uint16_t count for each lane
    uint64_t key
    uint64_t name  # of the prefix and its lookahead
    uint32_t end  # the prefix's length in tokens; 0 while it has no name
    uint16_t stamp  # `now`, when it was last stored


cdef struct Entries:
    const Namer *namer
    size_t seat  # the pod's number among its model's
    Table table
    Lanes lanes
    Table supports  # (key, lane) to the key of the inferred block before it, and the lane
    Table parents  # key to the key of the block before it: see capping.pyx
    Vector flips  # yet to be published
    Vector retired  # keys of entries that have no copy, oldest first
    uint16_t now
    bint has_adrift, has_presumed


cdef inline uint64_t key_of(const Entries *entries, uint64_t engine_hash) noexcept nogil:
    return as_key(engine_hash ^ entries.namer.text_base)


cdef inline uint64_t support_key(uint64_t key, size_t lane) noexcept nogil:
    return as_key(key + lane)


cdef inline Entry *entry_of(const Entries *entries, uint64_t key) noexcept nogil:
    """The key's entry, or else one that is all zeros and must stay so."""
    return <Entry *>find(&entries.table, key)


cdef inline Entry *entry_at(const Entries *entries, size_t number) noexcept nogil:
    return <Entry *>row_at(&entries.table, number)


cdef inline uint16_t *counts(Entry *entry) noexcept nogil:
    return <uint16_t *>(<char *>entry + ENTRY_HEAD)


cdef inline size_t stride_for(size_t lanes) noexcept nogil:
    return (ENTRY_HEAD + lanes * sizeof(uint16_t) + 7) // 8


cdef inline Lane *add_lane(
    Entries *entries, uint32_t group, uint32_t medium, uint32_t owner
) except NULL nogil:
    cdef Lane *lane = &entries.lanes.at[entries.lanes.count]
    if stride_for(entries.lanes.count + 1) > entries.table.stride:
        rebuild(&entries.table, entries.table.used, stride_for(entries.lanes.count + 1))
    memset(lane, 0, sizeof(Lane))
    lane.facts.group_idx, lane.facts.medium, lane.facts.owner = group, medium, owner
    lane.salt = lane_salt(entries.namer, entries.seat // BANK, group, medium)
    entries.lanes.count += 1
    entries.lanes.version += 1
    return lane


cdef inline bint is_held(const Entries *entries, Entry *entry, bint on_gpu=False) noexcept nogil:
    cdef size_t i
    for i in range(entries.lanes.count):
        if counts(entry)[i] and not (on_gpu and entries.lanes.at[i].facts.medium != GPU):
            return True
    return False


cdef inline bint lane_has(
    const Entries *entries, PrefixTable holders, size_t lane, uint64_t name
) noexcept nogil:
    """Whether any entry of that name has a published copy there."""
    return holders.holds(name, entries.lanes.at[lane].salt, entries.seat % BANK)


cdef inline bint gpu_has(const Entries *entries, PrefixTable holders, uint64_t name) noexcept nogil:
    cdef size_t i
    for i in range(entries.lanes.count):
        if entries.lanes.at[i].facts.medium == GPU and lane_has(entries, holders, i, name):
            return True
    return False


cdef inline void confirm_groups_of(Entries *entries, Entry *entry) noexcept nogil:
    """Groups that hold the same hash are real."""
    cdef size_t i, holding = 0
    for i in range(entries.lanes.count):
        holding += counts(entry)[i] != 0 and entries.lanes.at[i].facts.medium == GPU
    for i in range(entries.lanes.count if holding > 1 else 0):
        if counts(entry)[i] and not entries.lanes.at[i].facts.confirmed:
            entries.lanes.at[i].facts.confirmed = True
            entries.lanes.version += 1


cdef inline int name_entry(
    Entries *entries, Entry *entry, uint64_t name, uint64_t end
) except -1 nogil:
    """Give an entry its name, and move the copies that it already has there."""
    cdef Lane *lane
    cdef size_t i
    if end > UINT32_MAX or (entry.end and entry.name == name):
        return 0
    cdef Entry renamed = Entry(entry.key, name, <uint32_t>end, 0)
    for i in range(entries.lanes.count):
        lane = &entries.lanes.at[i]
        if counts(entry)[i]:
            _flip(entries, entry, lane, False)
            _flip(entries, &renamed, lane, True)
            if not lane.facts.lists_whole_chunks:
                learn_chunk_end(&entries.lanes, lane, renamed.end)
    entry.name, entry.end = renamed.name, renamed.end
    return 0


cdef inline int add_copies(
    Entries *entries, Entry *entry, size_t lane, uint16_t copies
) except -1 nogil:
    """Past the most that can be counted, a block counts as gone too early: the safe side."""
    cdef uint16_t held = counts(entry)[lane] & MAX_COPIES
    copies = min(copies, <uint16_t>(MAX_COPIES - held))
    if copies and not held:
        _flip(entries, entry, &entries.lanes.at[lane], True)
    counts(entry)[lane] = held + copies
    entries.lanes.at[lane].copies += copies
    entry.stamp = entries.now
    return 0


cdef inline int release(
    Entries *entries, Entry *entry, size_t lane, uint16_t copies
) except -1 nogil:
    """Count up to so many copies as gone. An inferred block goes with the last one after it."""
    cdef uint64_t *support
    while counts(entry)[lane]:
        copies = min(copies, <uint16_t>(counts(entry)[lane] & MAX_COPIES))
        counts(entry)[lane] -= copies
        entries.lanes.at[lane].copies -= copies
        if counts(entry)[lane] & MAX_COPIES:
            break
        counts(entry)[lane] = 0
        _flip(entries, entry, &entries.lanes.at[lane], False)
        retire_if_unheld(entries, entry)
        if entries.has_presumed and not skips_blocks(&entries.lanes.at[lane]):
            _release_presumed(entries, entry, lane)
        if entries.supports.used:
            support = find(&entries.supports, support_key(entry.key, lane))
            if support[0]:
                entry, copies = entry_of(entries, support[1]), 1
                erase(&entries.supports, support)
    return 0


cdef inline int _release_presumed(Entries *entries, Entry *entry, size_t full) except -1 nogil:
    """A window's copy may have gone before we presumed it. It is no use without the full one."""
    cdef Lane *lane
    cdef size_t i
    for i in range(entries.lanes.count if entries.lanes.at[full].facts.medium == GPU else 0):
        lane = &entries.lanes.at[i]
        if counts(entry)[i] & PRESUMED and lane.facts.medium == GPU and skips_blocks(lane):
            release(entries, entry, i, MAX_COPIES)
    return 0


cdef inline int retire_if_unheld(Entries *entries, Entry *entry) except -1 nogil:
    if not is_held(entries, entry):
        (<uint64_t *>append(&entries.retired, 1, sizeof(uint64_t)))[0] = entry.key
    return 0


cdef inline int empty_lane(Entries *entries, size_t lane, uint16_t flags=0) except -1 nogil:
    """Release every copy there whose count has these flags."""
    cdef size_t i
    for i in range(entries.table.count if entries.lanes.at[lane].copies else 0):
        if counts(entry_at(entries, i))[lane] & flags == flags:
            release(entries, entry_at(entries, i), lane, MAX_COPIES)
    return 0


cdef inline int _flip(
    Entries *entries, const Entry *entry, const Lane *lane, bint held
) except -1 nogil:
    if entry.end:
        (<Flip *>append(&entries.flips, 1, sizeof(Flip)))[0] = Flip(
            holders_key(entry.name, lane.salt), lane.salt % SHARDS, held
        )
    return 0


cdef inline int publish(Entries *entries, PrefixTable holders) except -1 nogil:
    cdef size_t count = entries.flips.count
    entries.flips.count = 0
    holders.flip(<Flip *>entries.flips.items, count, entries.seat % BANK)
    if entries.flips.capacity > USUAL_FLIPS:
        set_capacity(&entries.flips, USUAL_FLIPS, sizeof(Flip))
    return 0


cdef inline void tick(Entries *entries) noexcept nogil:
    """When the stamps run out, halve them all: their order stays, and old ones grow coarse."""
    cdef size_t i
    if entries.now == UINT16_MAX:
        entries.now //= 2
        for i in range(entries.table.count):
            entry_at(entries, i).stamp //= 2
    entries.now += 1


cdef inline int forget_retired(Entries *entries, size_t keep) except -1 nogil:
    cdef uint64_t *keys = <uint64_t *>entries.retired.items
    cdef size_t count = entries.retired.count - keep, i
    cdef Entry *entry
    for i in range(count):
        if i + 16 < count:
            prefetch_key(&entries.table, keys[i + 16])
        entry = <Entry *>find_backwards(&entries.table, keys[i])
        if entry.key and not is_held(entries, entry):
            erase(&entries.table, <uint64_t *>entry)
            if entries.parents.used and find_backwards(&entries.parents, keys[i])[0]:
                erase(&entries.parents, row_at(&entries.parents, entries.parents.last))
    if keep:
        memmove(keys, keys + count, keep * sizeof(uint64_t))
    entries.retired.count = keep
    set_capacity(&entries.retired, 3 * keep + 1, sizeof(uint64_t))
    shrink_if_sparse(&entries.supports)
    shrink_if_sparse(&entries.parents)
    return shrink_if_sparse(&entries.table)
