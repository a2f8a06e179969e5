"""One publisher's blocks: engine hash to prefix name, with copies counted per group and medium.

A hash means the same prefix in every group and medium, and the event that explains it may come
after one that uses it. So a batch is first read whole, then its hashes are named, and only then
are copies counted, in order. A block that cannot be named (an orphan) is counted all the same,
and starts to match if a later event names it.

Invariant: between batches, the pod's bit in `Holders` is set for exactly the named entries that
have a copy in that lane (a group on a medium).
"""

cimport cython
from libc.stdint cimport UINT16_MAX, UINT32_MAX, uint8_t, uint16_t, uint32_t, uint64_t
from libc.stdlib cimport free
from libc.string cimport memmove, memset

from kvfold.cext.batch cimport (
    CLEARED, GPU, MEDIA, REMOVED, STORED, UNKNOWN_TYPE, Batch, Event, Mark, free_batch, parse_batch,
)
from kvfold.cext.events cimport (
    blocks_spanned, hashes_of, key_term, makes_sense, marks_of, root_terms, tokens_of,
)
from kvfold.cext.holders cimport BANK, Flip, Holders, holders_key, lane_salt
from kvfold.cext.lanes cimport (
    Lane, Lanes, add_lane, has_other_block_size, lane_of, learn_chunk_end, learn_from_store,
)
from kvfold.cext.naming cimport Namer, extend, minus, plus, retract
from kvfold.cext.table cimport (
    Table, as_key, erase, find, insert, prefetch_slot, rebuild, reserve, shrink_if_sparse,
)
from kvfold.cext.vector cimport Vector, append, set_capacity

cdef enum:
    # Names outlive their last copy by about this many removals: a tier may announce its own late.
    REMEMBERED = 1024
    NAMING_ROUNDS = 4  # engines need one; more serve a child that is listed before its parent
    USUAL_FLIPS = 1024  # room for these stays between batches
    ENTRY_HEAD = 20  # bytes before an entry's counts


cdef struct Entry:  # followed by one uint16_t count of copies for each lane
    uint64_t key
    uint64_t name
    uint32_t end  # the prefix's length in tokens; 0 while it has no name


cdef inline uint16_t *_copies(Entry *entry) noexcept nogil:
    return <uint16_t *>(<char *>entry + ENTRY_HEAD)


cdef inline size_t _stride(size_t lanes) noexcept nogil:
    return (ENTRY_HEAD + lanes * sizeof(uint16_t) + 7) // 8


@cython.final
cdef class Ledger:
    """Applies one publisher's payloads. `seat` is its number among the model's pods."""

    cdef Holders holders
    cdef size_t seat
    cdef cython.pythread_type_lock lock
    cdef Table entries
    cdef Lanes lanes
    cdef Vector flips  # of the batch in hand
    cdef Vector retired  # keys of entries that lost their last copy, oldest first
    cdef readonly uint64_t orphans  # stores of blocks that had no name
    cdef readonly uint64_t ignored  # events of unknown type, or that contradict themselves

    def __cinit__(self, Holders holders not None, size_t seat):
        self.holders = holders
        self.seat = seat
        rebuild(&self.entries, 0, _stride(0))

    def __dealloc__(self):
        free(self.entries.slots)
        free(self.flips.items)
        free(self.retired.items)

    def apply(self, bytes payload not None):
        """Apply a whole batch. If it is malformed, apply nothing and return False."""
        cdef const uint8_t *data = payload
        cdef size_t size = len(payload)
        cdef Batch batch
        cdef bint well_formed
        memset(&batch, 0, sizeof(Batch))
        try:
            with nogil:
                well_formed = parse_batch(&batch, data, size)
                if well_formed:
                    with self.lock:
                        self._apply(&batch)
        finally:
            free_batch(&batch)
        return well_formed

    def clear(self, bint keep_layout):
        with nogil, self.lock:
            self._drop_copies(gpu_only=False)
            self._publish()
            self._forget_retired(keep=0)
            if not keep_layout:
                self.lanes.count, self.lanes.has_keys = 0, False
                self.lanes.version += 1

    @property
    def layout_version(self):
        """Changes when `layout()` does."""
        return self.lanes.version

    def layout(self):
        """(group, medium, size, kind, window) for each lane, as learned from the events."""
        cdef Lane lane
        found = []
        with self.lock:
            for lane in self.lanes.at[:self.lanes.count]:
                kind = lane.kind[:lane.kind_size].decode("utf-8", "replace")
                found.append((lane.group, lane.medium, lane.size, kind, lane.window))
        return found

    def copies(self):
        """How many blocks each medium holds. It takes no lock, so a batch may be half counted."""
        cdef size_t i
        totals = [0] * MEDIA
        for i in range(self.lanes.count):
            totals[self.lanes.at[i].medium] += self.lanes.at[i].copies
        return totals

    cdef int _apply(self, Batch *batch) except -1 nogil:
        cdef Event *events = <Event *>batch.events.items
        cdef size_t i, last_clear = 0
        self._admit(batch)
        self._name_all(batch)
        for i in range(batch.events.count):
            if events[i].type == CLEARED:
                last_clear = i  # a clear reads the whole table, and undoes all that others did
        for i in range(batch.events.count):
            if events[i].type == STORED:
                self._count_stored(batch, &events[i])
            elif events[i].type == REMOVED:
                self._count_removed(batch, &events[i])
            elif events[i].type == CLEARED and i == last_clear:
                self._drop_copies(gpu_only=True)
        self._publish()
        if self.retired.count >= 2 * REMEMBERED:
            self._forget_retired(keep=REMEMBERED)
        return 0

    # Admitting a batch

    cdef int _admit(self, Batch *batch) except -1 nogil:
        """Turn hashes into keys, set senseless events aside, learn the layout and make room."""
        cdef uint64_t *keys = <uint64_t *>batch.hashes.items
        cdef uint64_t seed = self.holders.namer.text_base
        cdef size_t i, stored = 0
        cdef Event *event
        for i in range(batch.hashes.count):
            keys[i] = as_key(keys[i] ^ seed)
            prefetch_slot(&self.entries, keys[i])
        for i in range(batch.events.count):
            event = <Event *>batch.events.items + i
            event.parent = as_key(event.parent ^ seed)
            if not makes_sense(batch, event):
                event.type = UNKNOWN_TYPE
                self.ignored += 1
            elif event.type == STORED:
                if lane_of(&self.lanes, event) == self.lanes.count:
                    self._add_lane(event)
                learn_from_store(&self.lanes, event)
                stored += event.hashes.count
        return reserve(&self.entries, stored)

    cdef int _add_lane(self, const Event *event) except -1 nogil:
        cdef size_t stride = _stride(self.lanes.count + 1), bank = self.seat // BANK
        if stride > self.entries.stride:
            rebuild(&self.entries, self.entries.used, stride)
        cdef uint64_t salt = lane_salt(&self.holders.namer, bank, event.group, event.medium)
        add_lane(&self.lanes, event, salt)
        return 0

    # Naming hashes

    cdef int _name_all(self, Batch *batch) except -1 nogil:
        cdef Event *events = <Event *>batch.events.items
        cdef Event *event
        cdef size_t i, unnamed, unnamed_before = 0
        cdef int _
        for _ in range(NAMING_ROUNDS):
            unnamed = 0
            for i in range(batch.events.count):
                event = &events[i]
                if event.type == STORED and 0 < event.hashes.count == blocks_spanned(event):
                    unnamed += self._name_dense(batch, event)
            if unnamed in (0, unnamed_before):
                break
            unnamed_before = unnamed
        for i in range(batch.events.count):
            event = &events[i]
            if event.type == STORED and 1 < event.hashes.count < blocks_spanned(event):
                self._name_sparse(batch, event)
        return 0

    cdef Entry _parent_of(self, const Event *event) noexcept nogil:
        """The prefix before the event's tokens. Its `key` is 0 if it is not known."""
        if not event.has_parent:
            return Entry(1, self.holders.namer.root, 0)
        cdef Entry *parent = <Entry *>find(&self.entries, event.parent)
        return parent[0] if parent.end else Entry(0, 0, 0)

    cdef Py_ssize_t _name_dense(self, Batch *batch, const Event *event) except -1 nogil:
        """Name the hashes of an event that lists every block; say how many stay unnamed."""
        cdef const Namer *namer = &self.holders.namer
        cdef const uint32_t *tokens = tokens_of(batch, event)
        cdef const Mark *mark = marks_of(batch, event)
        cdef const Mark *marks_end = mark + event.marks.count
        cdef size_t size = event.block_size, i
        cdef Py_ssize_t unnamed = 0
        cdef Entry prefix = self._parent_of(event)
        cdef uint64_t terms = 0 if event.has_parent else root_terms(namer, event)
        cdef Entry *entry
        # Other media leave out salts and images, so their tokens alone may name a block wrongly.
        cdef bint certain = event.medium == GPU or event.marks.count
        for i in range(event.hashes.count):
            while mark < marks_end and mark.block == i:
                terms = plus(terms, key_term(namer, mark, size))
                mark += 1
            entry = <Entry *>insert(&self.entries, hashes_of(batch, event)[i])
            if prefix.key and (certain or not (entry.end or self.lanes.has_keys)):
                prefix.name = plus(extend(namer, prefix.name, tokens + i * size, size), terms)
                self._name(entry, prefix.name, prefix.end + size)
            prefix = entry[0] if entry.end else Entry(0, 0, 0)
            unnamed += entry.end == 0
            terms = 0
        return unnamed

    cdef int _name_sparse(self, Batch *batch, const Event *event) except -1 nogil:
        """Name what a window or mamba event lists and no denser group has named.

        Such a hash is of a smaller block, in a window that ends on a named one. Counting back
        from that needs none of the skipped blocks' extra keys, which are not sent.
        """
        cdef const Namer *namer = &self.holders.namer
        cdef const uint32_t *tokens = tokens_of(batch, event)
        cdef const Mark *marks = marks_of(batch, event)
        cdef size_t size = event.block_size, marks_left = event.marks.count, i, stop
        cdef size_t spanned = size  # tokens of the window that have been named
        cdef Entry start = self._parent_of(event), later
        cdef Entry *entry
        if not start.key or not has_other_block_size(&self.lanes, size):
            return 0
        for i in range(event.hashes.count - 1, 0, -1):
            later = (<Entry *>find(&self.entries, hashes_of(batch, event)[i]))[0]
            while marks_left and marks[marks_left - 1].block == i:
                marks_left -= 1
                later.name = minus(later.name, key_term(namer, &marks[marks_left], size))
            entry = <Entry *>insert(&self.entries, hashes_of(batch, event)[i - 1])
            stop = <size_t>later.end - start.end
            if entry.end:
                spanned = size
            elif spanned + 1 < event.window and later.end and size < stop <= event.tokens.count:
                spanned += size
                later.name = retract(namer, later.name, tokens + stop - size, size)
                self._name(entry, later.name, later.end - size)
        return 0

    cdef int _name(self, Entry *entry, uint64_t name, uint64_t end) except -1 nogil:
        """Give an entry its name, and move the copies that it already has there."""
        cdef size_t i
        if end > UINT32_MAX or (entry.end and entry.name == name):
            return 0
        cdef Entry renamed = Entry(entry.key, name, <uint32_t>end)
        for i in range(self.lanes.count):
            if _copies(entry)[i]:
                self._flip(entry, &self.lanes.at[i], False)
                self._flip(&renamed, &self.lanes.at[i], True)
                if not self.lanes.at[i].lists_whole_chunks:
                    learn_chunk_end(&self.lanes, &self.lanes.at[i], renamed.end)
        entry.name, entry.end = renamed.name, renamed.end
        return 0

    # Counting copies

    cdef int _count_stored(self, Batch *batch, const Event *event) except -1 nogil:
        cdef size_t number = lane_of(&self.lanes, event), i
        cdef Lane *lane = &self.lanes.at[number]
        cdef bint one_chunk = lane.lists_whole_chunks and event.tokens.count
        cdef Entry *entry
        for i in range(event.hashes.count):
            entry = <Entry *>insert(&self.entries, hashes_of(batch, event)[i])
            if _copies(entry)[number] == UINT16_MAX:
                continue  # it will count as gone too early, which is the safe side
            if _copies(entry)[number] == 0:
                self._flip(entry, lane, True)
            _copies(entry)[number] += 1
            lane.copies += 1
            self.orphans += entry.end == 0
            if not one_chunk or i == event.hashes.count - 1:
                learn_chunk_end(&self.lanes, lane, entry.end)
        return 0

    cdef int _count_removed(self, Batch *batch, const Event *event) except -1 nogil:
        cdef size_t number = lane_of(&self.lanes, event), i
        cdef const uint64_t *keys = hashes_of(batch, event)
        if number < self.lanes.count:
            for i in range(event.hashes.count):
                self._release(<Entry *>find(&self.entries, keys[i]), number, 1)
        return 0

    cdef int _drop_copies(self, bint gpu_only) except -1 nogil:
        cdef size_t number, i
        cdef Entry *entry
        cdef Lane *lane
        for number in range(self.lanes.count):
            lane = &self.lanes.at[number]
            if lane.copies and (lane.medium == GPU or not gpu_only):
                for i in range(self.entries.capacity):
                    entry = <Entry *>(self.entries.slots + i * self.entries.stride)
                    self._release(entry, number, _copies(entry)[number])
        return 0

    cdef inline int _release(self, Entry *entry, size_t number, uint16_t copies) except -1 nogil:
        if _copies(entry)[number] == 0:
            return 0
        _copies(entry)[number] -= copies
        self.lanes.at[number].copies -= copies
        if _copies(entry)[number] == 0:
            self._flip(entry, &self.lanes.at[number], False)
            if not self._is_held(entry):
                (<uint64_t *>append(&self.retired, 1, sizeof(uint64_t)))[0] = entry.key
        return 0

    cdef inline bint _is_held(self, Entry *entry) noexcept nogil:
        cdef size_t i
        for i in range(self.lanes.count):
            if _copies(entry)[i]:
                return True
        return False

    cdef inline int _flip(self, const Entry *entry, const Lane *lane, bint held) except -1 nogil:
        if entry.end:
            (<Flip *>append(&self.flips, 1, sizeof(Flip)))[0] = Flip(
                holders_key(entry.name, lane.salt), held
            )
        return 0

    # Ending a batch

    cdef int _publish(self) except -1 nogil:
        cdef size_t count = self.flips.count
        self.flips.count = 0
        self.holders.flip(<Flip *>self.flips.items, count, self.seat % BANK)
        if self.flips.capacity > USUAL_FLIPS:
            set_capacity(&self.flips, USUAL_FLIPS, sizeof(Flip))
        return 0

    cdef int _forget_retired(self, size_t keep) except -1 nogil:
        cdef uint64_t *keys = <uint64_t *>self.retired.items
        cdef size_t count = self.retired.count - keep, i
        cdef Entry *entry
        for i in range(count):
            if i + 16 < count:
                prefetch_slot(&self.entries, keys[i + 16])
            entry = <Entry *>find(&self.entries, keys[i])
            if entry.key and not self._is_held(entry):
                erase(&self.entries, <uint64_t *>entry)
        if keep:
            memmove(keys, keys + count, keep * sizeof(uint64_t))
        self.retired.count = keep
        set_capacity(&self.retired, 3 * keep + 1, sizeof(uint64_t))
        return shrink_if_sparse(&self.entries)
