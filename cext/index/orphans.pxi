# Placing loose stores, which the events alone do not explain, by the prompts that were sent.


cdef bint has_loose_stores(Entries *entries, Batch *batch) noexcept nogil:
    cdef size_t i
    for i in range(batch.events.count):
        if _is_loose(entries, batch, event_at(batch, i)):
            return True
    return False


cdef bint _is_loose(Entries *entries, Batch *batch, const Event *event) noexcept nogil:
    if event.type != STORED or not event.tokens.count:
        return False
    if event.hashes.count < blocks_spanned(event):  # the keys of skipped blocks were not sent
        return needs_guessing(entries, event)
    return event.has_parent and _lacks_parent(entries, batch, event)


cdef bint _lacks_parent(Entries *entries, Batch *batch, const Event *event) noexcept nogil:
    """Its parent has no name, or is not held although full attention cannot do without it."""
    cdef size_t number = lane_of(&entries.lanes, event)
    cdef const Lane *lane = &entries.lanes.at[number]
    cdef Entry *parent = entry_of(entries, event.parent)
    if event.hashes.count and not counts(entry_of(entries, hashes_of(batch, event)[0]))[number]:
        return False  # the batch has removed it again
    if not parent.end:
        return True
    if event.medium != GPU or skips_blocks(lane) or event.block_size != lane.facts.shape.size:
        return False
    if lane.facts.shape.kind == NO_KIND and gpu_groups(&entries.lanes) > 1:
        return False
    return not counts(parent)[number]


cdef list place_loose_stores(Entries *entries, PrefixTable holders, Batch *batch, locate):
    """Name the loose stores that fit just one place in the prompts.

    `locate(tokens as bytes, block size)` gives each (prompt, offset) where they may begin. The
    result has (anchor, prompt, offset) for each store that follows blocks which we had missed.
    """
    cdef Event *event
    cdef size_t i
    loose = [
        (i, event_at(batch, i).has_parent and _lacks_parent(entries, batch, event_at(batch, i)))
        for i in range(batch.events.count)
        if _is_loose(entries, batch, event_at(batch, i))
    ]
    anchors = []
    for i, lacked_parent in loose:
        event = event_at(batch, i)
        tokens = (<char *>tokens_of(batch, event))[:event.tokens.count * sizeof(uint32_t)]
        places = {
            found: (prompt, offset)
            for prompt, offset in locate(tokens, event.block_size)
            if (found := _prefixes_at(entries, holders, event, prompt, offset))
        }
        if len(places) == 1:
            (parent_name, name, block), (prompt, offset) = places.popitem()
            _place(entries, holders, batch, event, offset, parent_name, name, block)
            if lacked_parent and event.medium == GPU and event.guessed_start != offset:
                anchors.append((event.parent, prompt, offset))
        elif places and not lacked_parent:  # they differ in keys that it skipped: match none
            (parent_name, name, block), (prompt, offset) = places.popitem()
            _place(entries, holders, batch, event, offset, parent_name, name + 1, block)
    return anchors


cdef tuple _prefixes_at(
    Entries *entries, PrefixTable holders, const Event *event, prompt, size_t offset
):
    """If it can begin there: its parent's name, and the name before its block number `block`."""
    cdef Prefix parent = parent_of(entries, event)
    cdef size_t size = event.block_size, first = offset // size
    if (offset != 0) != event.has_parent or not _has_keys_of(event, prompt):
        return None
    names = names_of(entries.namer, prompt, size, _lookahead(entries, event))
    if <size_t>len(names) < max(first, <size_t>1):
        return None
    parent_name = names[first - 1] if first else 0
    if event.has_parent and parent.known and parent.name != parent_name:
        return None
    if event.medium == GPU and not parent.known and _has_known_hash(entries, holders, parent_name):
        return None
    cdef size_t block = min(blocks_spanned(event) - event.hashes.count, <size_t>len(names) - first)
    return parent_name, names[first + block - 1] if block else parent_name, block


cdef size_t _lookahead(const Entries *entries, const Event *event) noexcept:
    if event.hashes.count:
        return event.lookahead
    return entries.lanes.at[lane_of(&entries.lanes, event)].facts.shape.lookahead


cdef bint _has_keys_of(const Event *event, prompt) except -1:
    _, adapter, salt, _ = prompt
    if event.cache_salt.value and not _spells(event.cache_salt, salt):
        return False
    return event.medium != GPU or _spells(event.lora_name, adapter)


cdef bint _spells(Item sent, str text) except -1:
    encoded = (text or "").encode("utf-8", "surrogatepass")
    return encoded == (sent.data[:sent.value] if sent.value else b"")


cdef bint _has_known_hash(const Entries *entries, PrefixTable holders, uint64_t name) noexcept:
    """Then a store with another parent is of someone else's prompt."""
    cdef Entry *inferred = entry_of(entries, key_of(entries, name))
    return gpu_has(entries, holders, name) and not is_held(entries, inferred)


cdef _place(
    Entries *entries, PrefixTable holders, Batch *batch, Event *event,
    size_t offset, uint64_t parent_name, uint64_t name, size_t block,
):
    cdef Entry *parent
    cdef Event run = last_window(event)
    cdef Prefix prefix = Prefix(True, name, offset + block * event.block_size, event.lookahead)
    if event.has_parent and event.medium == GPU:  # LMCache gives 0 for a parent it did not store
        reserve(&entries.table, 1)
        parent = <Entry *>insert(&entries.table, event.parent)
        name_entry(entries, parent, parent_name, offset)
        retire_if_unheld(entries, parent)
    if not event.hashes.count:
        guess_from_the_tail(entries, holders, batch, event)
    elif prefix.end:
        name_run(entries, holders, batch, &run, prefix, block)
