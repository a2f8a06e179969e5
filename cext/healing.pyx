"""Mending a publisher's entries from the prompts that it was sent. indexer/cache.py drives this.

A store is loose if the events alone do not explain it. Its tokens are looked for in those prompts.

Blocks that a request reused were held, but if we missed their stores, we have not got their hashes
and will not know their removals. vLLM evicts a prefix from its end, so such inferred blocks are
kept for as long as the first block after them whose hash we do know: their anchor. Each is an entry
keyed by its name, and its count is of the blocks that directly follow it.

A reply may show such blocks too. If the last of them has no known hash either, their anchor is an
entry of no block, which is adrift: it goes as soon as eviction reaches the blocks that we know,
since those were used at about the same time.
"""

import array

from cpython cimport array
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.stdlib cimport free

from kvfold.cext.batch cimport ENGINE, GPU, NO_KIND, STORED, Batch, Event
from kvfold.cext.entries cimport (
    ADRIFT, MOST_COPIES, PRESUMED, Entries, Entry, add_copies, counts, entry_at, entry_of, gpu_has,
    is_held, key_of, lane_has, name_entry, release, retire_if_unheld, support_key,
)
from kvfold.cext.events cimport blocks_spanned, event_at, hashes_of, tokens_of
from kvfold.cext.holders cimport Holders
from kvfold.cext.lanes cimport (
    Lane, Prefix, all_skip_blocks, find_lane, gpu_groups, lane_of, skips_blocks,
)
from kvfold.cext.placing cimport (
    guess_from_the_tail, last_window, name_run, needs_guessing, parent_of,
)
from kvfold.cext.prompt cimport Names, name_prompt, packed
from kvfold.cext.reader cimport Item
from kvfold.cext.table cimport Table, as_key, find, insert, rebuild, reserve

cdef array.array NO_TOKENS = array.array("I"), NO_NAMES = array.array("Q")


cdef array.array _names(const Entries *entries, prompt, size_t unit, size_t lookahead):
    if not unit:
        raise ValueError("blocks have at least one token")
    tokens, adapter, salt, images = prompt
    cdef array.array ids = packed(tokens, NO_TOKENS)
    cdef size_t count = (max(<size_t>len(ids), lookahead) - lookahead) // unit
    cdef array.array found = array.clone(NO_NAMES, count, zero=False)
    cdef Names names = Names(unit, lookahead, count, <uint64_t *>found.data.as_voidptr)
    name_prompt(entries.namer, &names, ids.data.as_uints, adapter, salt, images)
    return found


# Placing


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


cdef list place_loose_stores(Entries *entries, Holders holders, Batch *batch, locate):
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
    Entries *entries, Holders holders, const Event *event, prompt, size_t offset
):
    """If it can begin there: its parent's name, and the name before its block number `block`."""
    cdef Prefix parent = parent_of(entries, event)
    cdef size_t size = event.block_size, first = offset // size
    if (offset != 0) != event.has_parent or not _has_keys_of(event, prompt):
        return None
    names = _names(entries, prompt, size, _lookahead(entries, event))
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


cdef bint _has_known_hash(const Entries *entries, Holders holders, uint64_t name) noexcept:
    """Then a store with another parent is of someone else's prompt."""
    cdef Entry *inferred = entry_of(entries, key_of(entries, name))
    return gpu_has(entries, holders, name) and not is_held(entries, inferred)


cdef _place(
    Entries *entries, Holders holders, Batch *batch, Event *event,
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


# Inferring


cdef infer_blocks(
    Entries *entries, Holders holders, anchor, prompt, uint32_t group, size_t start, size_t stop
):
    """Count the prompt's blocks between these positions as held in the group.

    `anchor` is the key of the last of them, or None if its hash is not known either.
    """
    cdef size_t lane = find_lane(&entries.lanes, group, GPU, ENGINE), j
    if lane == entries.lanes.count or not entries.lanes.at[lane].facts.shape.size:
        return
    cdef size_t size = entries.lanes.at[lane].facts.shape.size, blocks = stop // size
    names = _names(entries, prompt, size, entries.lanes.at[lane].facts.shape.lookahead)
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
    cdef Table wanted = Table(NULL, 0, 0, 2)
    cdef uint64_t *slot
    cdef Entry *entry
    cdef size_t i
    names = [next(iter(_names(entries, each, length, lookahead)), 0) for each, length in prompts]
    rebuild(&wanted, len(names), 2)
    try:
        for name in names:
            insert(&wanted, as_key(name))
        with nogil:
            for i in range(entries.table.capacity):
                entry = entry_at(entries, i)
                slot = find(&wanted, as_key(entry.name))
                if slot[0] and entry.end and entry.key != key_of(entries, entry.name):
                    slot[1] = entry.key if is_held(entries, entry, on_gpu=True) else slot[1]
        return [find(&wanted, as_key(name))[1] or None for name in names]
    finally:
        free(wanted.slots)


cdef int drop_adrift(Entries *entries) except -1 nogil:
    cdef Entry *entry
    cdef size_t i, lane
    for i in range(entries.table.capacity):
        entry = entry_at(entries, i)
        for lane in range(entries.lanes.count if entry.name == ADRIFT and not entry.end else 0):
            release(entries, entry, lane, MOST_COPIES)
    entries.has_adrift = False
    return 0


cdef uint64_t _infer_block(
    Entries *entries, Holders holders, size_t lane, uint64_t later, uint64_t name, size_t end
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


# Distrusting


cdef distrust_blocks(Entries *entries, claims, int64_t clock):
    """Drop the blocks that the engine has not had, although they were counted at the time.

    A claim is (prompt, unit, lookahead, first, last, since): the blocks that end after `first`
    tokens and up to `last`, as they were when the ledger's `clock` read `since`.
    """
    cdef Table doubted = Table(NULL, 0, 0, 3)
    cdef uint64_t *doubt
    cdef size_t unit, lookahead, first, last
    cdef int64_t since
    rebuild(&doubted, 0, 3)
    try:
        for prompt, unit, lookahead, first, last, since in claims:
            for name in _names(entries, prompt, unit, lookahead)[first // unit:last // unit]:
                reserve(&doubted, 1)
                doubt = insert(&doubted, as_key(name))
                doubt[1], doubt[2] = max(entries.now - (clock - since), 0), first
        with nogil:
            _drop_doubted(entries, &doubted)
    finally:
        free(doubted.slots)


cdef int _drop_doubted(Entries *entries, const Table *doubted) except -1 nogil:
    cdef const uint64_t *doubt
    cdef Entry *entry
    cdef size_t i, lane
    for i in range(entries.table.capacity):
        entry = entry_at(entries, i)
        doubt = find(doubted, as_key(entry.name)) if entry.end else NULL
        for lane in range(entries.lanes.count if doubt and doubt[0] else 0):
            if entry.stamp > doubt[1]:
                _keep_the_new_copy(entries, entry, lane)
            elif _is_refuted(entries, &entries.lanes.at[lane], entry.end - doubt[2]):
                release(entries, entry, lane, MOST_COPIES)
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
    cdef uint32_t copies = counts(entry)[lane] & MOST_COPIES
    if own.facts.medium == GPU and copies > 1:
        if skips_blocks(own) or gpu_groups(&entries.lanes) == 1:
            release(entries, entry, lane, copies - 1)
    return 0
