# Which prefix each stored hash stands for, from the events alone.
#
# A hash means the same prefix in every group and medium, and the event that explains it may come
# after one that uses it. With a lookahead of k, a block's name covers the k tokens after it too.

cdef enum:
    NAMING_ROUNDS = 4  # engines need one; more serve a child that is listed before its parent
    TOKEN_BYTES = 4


cdef inline Py_ssize_t name_batch(Entries *entries, PrefixTable holders, Batch *batch) except -1 nogil:
    """Name all that can be named for certain. Say how many hashes of dense events stay unnamed."""
    cdef Event *event
    cdef size_t i, unnamed = 0, unnamed_before = 0
    cdef int _
    for _ in range(NAMING_ROUNDS):
        unnamed = 0
        for i in range(batch.events.count):
            event = event_at(batch, i)
            if event.type == STORED and 0 < event.hashes.count == blocks_spanned(event):
                unnamed += name_run(entries, holders, batch, event, parent_of(entries, event), 0)
        if unnamed in (0, unnamed_before):
            break
        unnamed_before = unnamed
    for i in range(batch.events.count):
        event = event_at(batch, i)
        if event.type == STORED and 0 < event.hashes.count < blocks_spanned(event):
            _name_smaller_blocks(entries, batch, event)
        elif unnamed and i and event.type == STORED and event.hashes.count == 1:
            _name_part_of_filled_block(entries, batch, event, event_at(batch, i - 1))
    return unnamed


cdef inline Prefix parent_of(const Entries *entries, const Event *event) noexcept nogil:
    """The prefix before the event's tokens."""
    if not event.has_parent:
        return Prefix(True, root_of(entries.namer, event), 0, 0)
    cdef Entry *parent = entry_of(entries, event.parent)
    return Prefix(parent.end != 0, parent.name, parent.end, event.lookahead)


cdef inline Py_ssize_t name_run(
    Entries *entries, PrefixTable holders, Batch *batch, const Event *event, Prefix prefix, size_t block
) except -1 nogil:
    """Name the hashes as the event's last blocks; say how many stay unnamed.

    `prefix` is what comes before the event's block number `block`.
    """
    cdef const uint32_t *tokens = tokens_of(batch, event)
    cdef const Mark *mark = marks_of(batch, event)
    cdef const Mark *marks_end = mark + event.marks.count
    cdef size_t size = event.block_size, ahead = event.lookahead, covered, i
    cdef size_t start = (blocks_spanned(event) - event.hashes.count) * size
    cdef size_t named = block * size + prefix.ahead  # of the event's tokens, by `prefix`
    cdef Py_ssize_t unnamed = 0
    cdef uint64_t name, terms
    cdef Entry *entry
    prefix.end += start - block * size
    reserve(&entries.table, event.hashes.count)
    for i in range(event.hashes.count):
        terms = 0
        while mark < marks_end and mark.block == i:
            covered = max(named, start) - start
            terms = plus(terms, key_term(entries.namer, mark, covered, size + ahead))
            mark += 1
        start += size
        entry = <Entry *>insert(&entries.table, hashes_of(batch, event)[i])
        if prefix.known:
            name = extend(entries.namer, prefix.name, tokens + named, start + ahead - named)
            name = plus(name, terms)
            if event.medium == GPU or _tier_may_name(entries, holders, event, entry, name):
                name_entry(entries, entry, name, prefix.end + size)
        prefix.known, prefix.name, prefix.end = entry.end != 0, entry.name, entry.end
        named = start + ahead
        unnamed += entry.end == 0
    return unnamed


cdef inline bint _tier_may_name(
    const Entries *entries, PrefixTable holders, const Event *event, const Entry *entry, uint64_t name
) noexcept nogil:
    """Tiers leave out salts and images, and LMCache adapters too. Then the GPU must vouch."""
    if event.marks.count or event.pinned or entries.lanes.tells_keys:
        return True
    return not entry.end and (not entries.lanes.has_keys or gpu_has(entries, holders, name))


cdef inline int _name_smaller_blocks(
    Entries *entries, Batch *batch, const Event *event
) except -1 nogil:
    """Name what a window event lists and no denser group has named.

    Such a hash is of a smaller block, in a window that ends on a named one. Counting back
    from that needs none of the skipped blocks' extra keys, which are not sent.
    """
    cdef const uint32_t *tokens = tokens_of(batch, event) + event.lookahead
    cdef const Mark *marks = marks_of(batch, event)
    cdef size_t size = event.block_size, ahead = event.lookahead
    cdef size_t marks_left = event.marks.count, i, stop
    cdef size_t spanned = size  # tokens of the window that have been named
    cdef Prefix start = parent_of(entries, event)
    cdef Entry later
    cdef Entry *entry
    if not start.known or not has_other_block_size(&entries.lanes, size):
        return 0
    reserve(&entries.table, event.hashes.count)
    entry = <Entry *>insert(&entries.table, hashes_of(batch, event)[event.hashes.count - 1])
    if ahead and event.window and not (entry.end or entries.lanes.has_keys):
        # The window's last block waits for its lookahead, so the event ends with those before it.
        later.name = _name_at(entries, start, tokens - ahead, event.tokens.count + ahead)
        name_entry(entries, entry, later.name, start.end + event.tokens.count)
    for i in range(event.hashes.count - 1, 0, -1):
        later = entry_of(entries, hashes_of(batch, event)[i])[0]
        while marks_left and marks[marks_left - 1].block == i:
            marks_left -= 1
            later.name = minus(
                later.name, key_term(entries.namer, &marks[marks_left], ahead, size + ahead)
            )
        entry = <Entry *>insert(&entries.table, hashes_of(batch, event)[i - 1])
        stop = later.end - start.end
        if entry.end:
            spanned = size
        elif spanned + 1 < event.window and later.end and size < stop <= event.tokens.count:
            spanned += size
            later.name = retract(entries.namer, later.name, tokens + stop - size, size)
            name_entry(entries, entry, later.name, later.end - size)
    return 0


cdef inline int _name_part_of_filled_block(
    Entries *entries, Batch *batch, const Event *event, const Event *before
) except -1 nogil:
    """A partial block's parent is never announced. But when the block fills, it is stored again."""
    cdef Entry *entry = entry_of(entries, hashes_of(batch, event)[0])
    cdef size_t part = event.block_size, ahead = event.lookahead, end = 2 * part, found = 0
    if entry.end or blocks_spanned(event) != 1 or before.type != STORED or before.marks.count:
        return 0
    if before.group != event.group or before.medium != GPU or before.lookahead != ahead:
        return 0
    cdef const uint32_t *tokens = tokens_of(batch, before)
    cdef Prefix start = parent_of(entries, before)
    while start.known and blocks_spanned(before) and end < before.block_size:
        if not memcmp(tokens + end - part, tokens_of(batch, event), (part + ahead) * TOKEN_BYTES):
            if found:
                return 0
            found = end
        end += part
    if found:
        start.name = _name_at(entries, start, tokens, found + ahead)
        name_entry(entries, entry, start.name, start.end + found)
    return 0


cdef inline uint64_t _name_at(
    const Entries *entries, Prefix start, const uint32_t *tokens, size_t count
) noexcept nogil:
    """The name after so many of the tokens that follow `start`, if no key is among them."""
    return extend(entries.namer, start.name, tokens + start.ahead, count - start.ahead)


cdef inline bint needs_guessing(const Entries *entries, const Event *event) noexcept nogil:
    """Whether it is a store that no group without gaps will explain."""
    cdef size_t is_generated = event.has_parent and not event.hashes.count  # if it is of one block
    return (
        event.type == STORED
        and event.medium == GPU
        and blocks_spanned(event) > is_generated
        and all_skip_blocks(&entries.lanes)
    )


cdef inline Event last_window(const Event *event) noexcept nogil:
    """The event with only the hashes that can be of one run: a window, or two a block apart."""
    cdef Event run = event[0]
    cdef size_t reach = (max(event.window, 2u) + event.block_size - 2) // event.block_size
    if reach + 1 < event.hashes.count < blocks_spanned(event):
        run.hashes.count = 0 if event.marks.count else reach
        run.hashes.first += event.hashes.count - reach
    return run


cdef inline int guess_from_the_tail(
    Entries *entries, PrefixTable holders, Batch *batch, Event *event
) except -1 nogil:
    """With no dense group, take the listed blocks for the last ones: those kept at a prompt's end.

    A long prompt is prefilled in several steps, of which the early ones list no hash. So a parent
    that was never announced is taken for the end of the newest such step.
    """
    cdef Lane *lane = &entries.lanes.at[lane_of(&entries.lanes, event)]
    cdef Prefix prefix = parent_of(entries, event)
    cdef Event run = last_window(event)
    if not prefix.known:
        prefix, lane.tip.known = lane.tip, False
        event.guessed_start = prefix.end if prefix.known else 0
    elif event.has_parent and not event.hashes.count:
        prefix.ahead = lane.facts.shape.lookahead  # such a store does not say it
    if not prefix.known or prefix.ahead > event.tokens.count:
        return 0
    if not event.hashes.count:
        prefix.name = _name_at(entries, prefix, tokens_of(batch, event), event.tokens.count)
        lane.tip = Prefix(True, prefix.name, prefix.end + event.tokens.count, 0)
    elif _tail_fits(entries, batch, &run, prefix.end):
        name_run(entries, holders, batch, &run, prefix, 0)
    return 0


cdef inline bint _tail_fits(
    const Entries *entries, Batch *batch, const Event *event, uint64_t start
) noexcept nogil:
    """Whether some hash is unnamed, and none is known to lie elsewhere."""
    cdef uint64_t end = start + event.tokens.count - event.hashes.count * event.block_size
    cdef bint unnamed = False
    cdef uint32_t known
    cdef size_t i
    for i in range(event.hashes.count):
        end += event.block_size
        known = entry_of(entries, hashes_of(batch, event)[i]).end
        unnamed |= known == 0
        if known not in (0, end):
            return False
    return unnamed
