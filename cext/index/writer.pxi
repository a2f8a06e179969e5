# Applies one publisher's batches to its entries.
#
# A batch is first read whole, then its hashes are named, and only then are copies counted, in order.
# A block that cannot be named (an orphan) is counted all the same, and starts to match if a later
# event, or a prompt that the pod was sent, names it.

cdef enum:
    # Names outlive their last copy by about this many removals: a tier may announce its own late.
    REMEMBERED = 1024
    MAX_AT_ONCE = 256  # batches


@cython.final
cdef class IndexWriter:
    """`seat` is the publisher's number among the model's, and `cap` the most blocks it may have."""

    cdef PrefixTable holders
    cdef size_t cap
    cdef cython.pythread_type_lock lock
    cdef Entries entries
    cdef readonly uint64_t clock  # batches so far
    cdef readonly uint64_t events  # in well-formed batches
    cdef readonly uint64_t stored, removed  # blocks that those have listed
    cdef readonly uint64_t orphans  # stores of blocks that had no name
    cdef readonly uint64_t ignored  # events that are of unknown type, absurd, or past a limit
    cdef readonly uint64_t dropped  # blocks, to keep to the cap

    def __cinit__(self, PrefixTable holders not None, size_t seat, size_t cap, bint tells_keys=False):
        self.holders, self.cap, self.entries.lanes.tells_keys = holders, cap, tells_keys
        self.entries.namer, self.entries.seat = &holders.namer, seat
        make_table(&self.entries.table, 0, stride_for(0))
        make_table(&self.entries.supports, 0, 3)
        make_table(&self.entries.parents, 0, 2)

    def __dealloc__(self):
        free_table(&self.entries.table)
        free_table(&self.entries.supports)
        free_table(&self.entries.parents)
        free(self.entries.flips.items)
        free(self.entries.retired.items)

    def apply(self, list payloads not None, locate=None):
        """Apply batches in order: each whole, or nothing of a malformed one.

        Getting the GIL back can take milliseconds, so it is let go once for them all. But this
        stops after a batch that is malformed, changes the layout or has loose stores. It gives
        the number that it took, and of the last: None if it was malformed, else the list of
        `place_loose_stores`, whose `locate` this is.
        """
        cdef const unsigned char *data[MAX_AT_ONCE]
        cdef size_t sizes[MAX_AT_ONCE]
        cdef size_t count = 0, taken = 0
        cdef uint64_t version
        cdef bint may_place = locate is not None, well_formed = True, is_loose = False
        cdef Batch batch
        cdef bytes payload
        anchors, kept = [], payloads[:MAX_AT_ONCE]
        for payload in kept:
            sizes[count], data[count] = len(payload), payload
            count += 1
        memset(&batch, 0, sizeof(Batch))
        try:
            with nogil, self.lock:
                version = self.entries.lanes.version
                while taken < count and not is_loose and version == self.entries.lanes.version:
                    well_formed = parse_batch(&batch, data[taken], sizes[taken])
                    taken += 1
                    if not well_formed:
                        break
                    self._apply(&batch)
                    is_loose = may_place and has_loose_stores(&self.entries, &batch)
                    if is_loose:
                        with gil:
                            anchors = self._place(&batch, locate)
                    self._tidy()
        finally:
            free_batch(&batch)
        return taken, anchors if well_formed else None

    def infer(self, anchor, prompt, uint32_t group, size_t start, size_t stop):
        with self.lock:
            infer_blocks(&self.entries, self.holders, anchor, prompt, group, start, stop)
            with nogil:
                self._tidy()

    def anchors(self, prompts, size_t lookahead):
        with self.lock:
            return find_anchors(&self.entries, prompts, lookahead)

    def distrust(self, claims):
        with self.lock:
            distrust_blocks(&self.entries, claims, self.clock)
            with nogil:
                self._tidy()

    def clear(self, bint keep_layout):
        with nogil, self.lock:
            self._clear(keep_layout)

    def save(self):
        with self.lock:
            return save_entries(&self.entries)

    def load(self, dict saved not None):
        """Replace everything by what `save` gave. After an error, the ledger is empty."""
        with self.lock:
            with nogil:
                self._clear(keep_layout=False)
            try:
                load_entries(&self.entries, saved)
            except BaseException:
                self._clear(keep_layout=False)
                raise
            with nogil:
                self._tidy()

    @property
    def layout_version(self):
        """Changes when `layout()` does."""
        return self.entries.lanes.version

    def layout(self):
        """What the events have shown of each lane, as the fields of `indexer.layout.Lane`."""
        with self.lock:
            return describe_lanes(&self.entries)

    def copies(self):
        """Each lane's medium, group and blocks. It takes no lock, so may count half a batch."""
        cdef const Lane *lanes = self.entries.lanes.at
        return [
            (lanes[i].facts.medium, lanes[i].facts.group_idx, lanes[i].copies)
            for i in range(self.entries.lanes.count)
        ]

    cdef int _apply(self, Batch *batch) except -1 nogil:
        cdef Entries *entries = &self.entries
        cdef size_t i, last_clear = 0
        cdef Event *event
        self.clock += 1
        tick(entries)
        self._admit(batch)
        self._learn(batch)
        cdef bint has_unnamed = name_batch(entries, self.holders, batch) > 0
        for i in range(batch.events.count):
            event = event_at(batch, i)
            if event.type == CLEARED:
                last_clear = i  # a clear reads the whole table, and undoes all that others did
            elif needs_guessing(entries, event):
                guess_from_the_tail(entries, self.holders, batch, event)
        for i in range(batch.events.count):
            event = event_at(batch, i)
            if event.type == STORED:
                self._count_stored(batch, event)
            elif event.type == REMOVED:
                self._count_removed(batch, event)
            elif event.type == CLEARED and i == last_clear:
                self._reset()
        publish(entries, self.holders)
        if has_unnamed and entries.lanes.has_keys:  # the GPU can now vouch for a tier's chunks
            name_batch(entries, self.holders, batch)
        return 0

    cdef list _place(self, Batch *batch, locate):
        anchors = place_loose_stores(&self.entries, self.holders, batch, locate)
        name_batch(&self.entries, self.holders, batch)
        return anchors

    cdef int _admit(self, Batch *batch) except -1 nogil:
        """Turn hashes into keys, set senseless events aside, and give each store a lane."""
        cdef Entries *entries = &self.entries
        cdef uint64_t *keys = <uint64_t *>batch.hashes.items
        cdef bint may_add_lanes = not (entries.lanes.count and has_too_many_groups(batch))
        cdef Event *event
        cdef size_t i
        for i in range(batch.hashes.count):
            keys[i] = key_of(entries, keys[i])
            prefetch_key(&entries.table, keys[i])
        for i in range(batch.events.count):
            event = event_at(batch, i)
            event.parent = key_of(entries, event.parent)
            self.events += 1 + event.merged
            if not (is_within_limits(event) and makes_sense(batch, event)):
                self._ignore(event)
            elif event.type != STORED or lane_of(&entries.lanes, event) < entries.lanes.count:
                continue
            elif entries.lanes.count < MAX_LANES and may_add_lanes:
                add_lane(entries, event.group, event.medium, event.owner)
            else:
                self._ignore(event)
        return 0

    cdef void _learn(self, Batch *batch) noexcept nogil:
        cdef Lanes *lanes = &self.entries.lanes
        cdef Event *event
        cdef Lane *lane
        cdef bint is_placed
        cdef size_t i
        for i in range(batch.events.count):
            event = event_at(batch, i)
            if event.type == STORED:
                lane = &lanes.at[lane_of(lanes, event)]
                is_placed = (
                    event.medium != GPU
                    or not event.has_parent
                    or entry_of(&self.entries, event.parent).end != 0
                    or (lane.last_batch != self.clock and shows_whole_blocks(batch, lane, event))
                )
                lane.last_batch = self.clock
                if not learn_from_store(lanes, lane, event, is_placed) or lacks_its_hashes(event):
                    self._ignore(event)
        review_groups(lanes, batch, self.clock)

    cdef inline void _ignore(self, Event *event) noexcept nogil:
        event.type = UNKNOWN_TYPE
        self.ignored += 1 + event.merged

    cdef int _count_stored(self, Batch *batch, const Event *event) except -1 nogil:
        cdef Entries *entries = &self.entries
        cdef size_t number = lane_of(&entries.lanes, event), i
        cdef Lane *lane = &entries.lanes.at[number]
        cdef bint one_chunk = lane.facts.lists_whole_chunks and event.tokens.count, ends_chunk
        cdef bint is_unconfirmed = (
            event.medium == GPU and not lane.facts.confirmed and gpu_groups(&entries.lanes) > 1
        )
        cdef const uint64_t *keys = hashes_of(batch, event)
        self.stored += event.hashes.count
        reserve(&entries.table, event.hashes.count)
        cdef Entry *entry = entry_at(entries, 0)
        for i in range(event.hashes.count):
            entry = <Entry *>insert_after(&entries.table, keys[i], <uint64_t *>entry)
            ends_chunk = not one_chunk or i == event.hashes.count - 1
            if event.medium == GPU:
                if counts(entry)[number] & PRESUMED and skips_blocks(lane):
                    release(entries, entry, number, MAX_COPIES)  # this copy is the sure one
            elif ends_chunk and counts(entry)[number] & PREDATES_RESET:
                empty_lane(entries, number, PREDATES_RESET)  # it would not store what it has
            add_copies(entries, entry, number, 1)
            self.orphans += entry.end == 0
            if is_unconfirmed:
                confirm_groups_of(entries, entry)
            if ends_chunk:
                learn_chunk_end(&entries.lanes, lane, entry.end)
        if entries.parents.used or entries.table.used + LINKED > self.cap:
            link_to_parents(entries, batch, event)
        return 0

    cdef int _count_removed(self, Batch *batch, const Event *event) except -1 nogil:
        cdef Entries *entries = &self.entries
        cdef size_t number = lane_of(&entries.lanes, event), i
        cdef const uint64_t *keys = hashes_of(batch, event)
        cdef Entry *entry
        self.removed += event.hashes.count
        for i in range(event.hashes.count if number < entries.lanes.count else 0):
            entry = <Entry *>find_backwards(&entries.table, keys[i])
            if entries.has_adrift and event.medium == GPU and counts(entry)[number]:
                drop_adrift(entries)
            release(entries, entry, number, 1)
        return 0

    cdef int _reset(self) except -1 nogil:
        """`AllBlocksCleared` empties the GPU. Whether it emptied the CPU tier, only time tells."""
        cdef Entries *entries = &self.entries
        cdef size_t number, i
        for number in range(entries.lanes.count):
            if entries.lanes.at[number].facts.medium == GPU:
                empty_lane(entries, number)
            elif entries.lanes.at[number].facts.medium == CPU:
                for i in range(entries.table.count):
                    if counts(entry_at(entries, i))[number]:
                        counts(entry_at(entries, i))[number] |= PREDATES_RESET
        return 0

    cdef int _clear(self, bint keep_layout) except -1 nogil:
        cdef Entries *entries = &self.entries
        cdef size_t number
        for number in range(entries.lanes.count):
            empty_lane(entries, number)
            entries.lanes.at[number].tip.known = False
        publish(entries, self.holders)
        forget_retired(entries, keep=0)
        if not keep_layout:
            entries.lanes.count, entries.lanes.has_keys = 0, False
            entries.lanes.version += 1
        return 0

    cdef int _tidy(self) except -1 nogil:
        """Publish, and bound the memory. Past the cap, drop an eighth more, so that it is rare."""
        cdef Entries *entries = &self.entries
        cdef size_t excess
        if entries.retired.count >= 2 * REMEMBERED:
            forget_retired(entries, keep=REMEMBERED)
        if entries.table.used > self.cap:
            forget_retired(entries, keep=0)
        if entries.table.used > self.cap:
            excess = entries.table.used - (self.cap - self.cap // 8)
            drop_leaves(entries, excess)
            forget_retired(entries, keep=0)
            self.dropped += excess
        return publish(entries, self.holders)
