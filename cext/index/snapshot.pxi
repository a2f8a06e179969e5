# A publisher's entries as plain columns, which say nothing of the tables that held them.
#
# indexer/snapshot.py describes the columns.

cdef dict COLUMN_TYPES
COLUMN_TYPES = {"hashes": "Q", "names": "Q", "ends": "I", "ages": "H", "copies": "H", "links": "Q"}


cdef struct Columns:
    size_t count, link_count
    uint64_t *hashes
    uint64_t *names
    uint32_t *ends
    uint16_t *ages
    uint16_t *copies
    uint64_t *links


cdef Columns _view(dict arrays):
    return Columns(
        len(arrays["hashes"]),
        len(arrays["links"]) // 3,
        <uint64_t *>(<array.array>arrays["hashes"]).data.as_voidptr,
        <uint64_t *>(<array.array>arrays["names"]).data.as_voidptr,
        <uint32_t *>(<array.array>arrays["ends"]).data.as_voidptr,
        <uint16_t *>(<array.array>arrays["ages"]).data.as_voidptr,
        <uint16_t *>(<array.array>arrays["copies"]).data.as_voidptr,
        <uint64_t *>(<array.array>arrays["links"]).data.as_voidptr,
    )


cdef dict _lengths(size_t count, size_t lanes, size_t links):
    return dict.fromkeys(COLUMN_TYPES, count) | {"copies": count * lanes, "links": 3 * links}


cdef list describe_lanes(const Entries *entries):
    cdef size_t i
    lanes = [<dict>entries.lanes.at[i].facts for i in range(entries.lanes.count)]
    for lane in lanes:
        lane.update(lane.pop("shape"))
        lane["kind"] = KIND_NAMES[lane["kind"]]
    return lanes


cdef dict save_entries(const Entries *entries):
    lengths = _lengths(entries.table.used, entries.lanes.count, entries.supports.used)
    arrays = {
        name: array.clone(array.array(code), lengths[name], zero=False)
        for name, code in COLUMN_TYPES.items()
    }
    cdef Columns columns = _view(arrays)
    with nogil:
        _write(entries, columns)
    saved = {name: memoryview(column).cast("B") for name, column in arrays.items()}
    return saved | {"lanes": describe_lanes(entries), "has_keys": entries.lanes.has_keys}


cdef inline uint64_t _engine_hash(const Entries *entries, uint64_t key) noexcept nogil:
    return unscramble(key) ^ entries.namer.text_base


cdef void _write(const Entries *entries, Columns out) noexcept nogil:
    cdef size_t row = 0, i, lane
    cdef const uint64_t *support
    cdef Entry *entry
    for i in range(entries.table.count):
        entry = entry_at(entries, i)
        if entry.key:
            out.hashes[row], out.names[row] = _engine_hash(entries, entry.key), entry.name
            out.ends[row], out.ages[row] = entry.end, entries.now - entry.stamp
            for lane in range(entries.lanes.count):
                out.copies[row * entries.lanes.count + lane] = counts(entry)[lane]
            row += 1
    for i in range(entries.supports.count):
        support = row_at(&entries.supports, i)
        if support[0]:
            out.links[0] = _engine_hash(entries, unscramble(support[0]) - support[2])
            out.links[1], out.links[2] = _engine_hash(entries, support[1]), support[2]
            out.links += 3


cdef load_entries(Entries *entries, dict saved):
    """Fill entries that are empty and have no lanes. After a `ValueError`, empty them again."""
    arrays = {name: array.array(code) for name, code in COLUMN_TYPES.items()}
    for name, column in arrays.items():
        column.frombytes(saved[name])
    cdef Columns columns = _view(arrays)
    for lane in saved["lanes"]:
        _load_lane(entries, lane | {"shape": lane | {"kind": KIND_NAMES.index(lane["kind"])}})
    lengths = {name: len(column) for name, column in arrays.items()}
    if lengths != _lengths(columns.count, entries.lanes.count, columns.link_count):
        raise ValueError("its columns differ in length")
    entries.lanes.has_keys = saved["has_keys"]
    with nogil:
        _read(entries, columns)


cdef _load_lane(Entries *entries, Facts facts):
    cdef size_t count = entries.lanes.count
    if (
        count == MAX_LANES
        or find_lane(&entries.lanes, facts.group_idx, facts.medium, facts.owner) < count
        or facts.group_idx >= MAX_GROUPS
        or facts.medium >= MEDIA
        or facts.owner >= UNKNOWN_OWNER
        or max(facts.shape.size, facts.part) > MAX_BLOCK_SIZE
        or facts.shape.lookahead > min(facts.shape.margin, <uint32_t>MAX_LOOKAHEAD)
    ):
        raise ValueError(f"its lane {count} is not possible")
    add_lane(entries, facts.group_idx, facts.medium, facts.owner).facts = facts


cdef int _read(Entries *entries, Columns saved) except -1 nogil:
    cdef size_t row, lane
    cdef uint16_t copies
    cdef uint32_t votes
    cdef const uint64_t *link
    cdef uint64_t *support
    cdef Entry *entry
    reserve(&entries.table, saved.count)
    reserve(&entries.supports, saved.link_count)
    for row in range(saved.count):
        entries.now = max(entries.now, saved.ages[row])
    for row in range(saved.count):
        entry = <Entry *>insert(&entries.table, key_of(entries, saved.hashes[row]))
        name_entry(entries, entry, saved.names[row], saved.ends[row])
        entries.has_adrift |= entry.name == ADRIFT
        for lane in range(entries.lanes.count):
            copies = saved.copies[row * entries.lanes.count + lane]
            if copies & MAX_COPIES:
                add_copies(entries, entry, lane, copies & MAX_COPIES)
                counts(entry)[lane] |= copies & ~MAX_COPIES
                entries.has_presumed |= copies > MAX_COPIES
                entries.lanes.at[lane].is_decided |= entry.end != 0
        entry.stamp = entries.now - saved.ages[row]
        retire_if_unheld(entries, entry)
    for lane in range(entries.lanes.count):  # what many blocks have shown is not easily overruled
        votes = <uint32_t>min(entries.lanes.at[lane].copies + 1, <uint64_t>MAX_VOTES)
        entries.lanes.at[lane].votes = entries.lanes.at[lane].chunk_votes = votes
    for row in range(saved.link_count):
        link = saved.links + 3 * row
        support = insert(&entries.supports, support_key(key_of(entries, link[0]), link[2]))
        support[1], support[2] = key_of(entries, link[1]), link[2]
    return 0
