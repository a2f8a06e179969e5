# `IndexWriter`: applies one publisher's batches to its blocks and to the prefix table.
#
# A batch is parsed whole, then its hashes are linked to prefixes, and only then are copies counted,
# in order. A block that cannot be linked (an orphan) is counted all the same. It starts to match
# once a later event, or a prompt that the pod was sent, links it.

cdef enum:
    # Evicted blocks stay linked for about this many removals, as an offload may be reported late.
    EVICTED_KEPT = 1024
    MAX_AT_ONCE = 256  # batches


@cython.final
cdef class IndexWriter:
    """`slot` is the publisher's number in the table, and `cap` the most blocks it may have."""

    cdef PrefixTable table
    cdef size_t cap
    cdef cython.pythread_type_lock lock
    cdef Blocks blocks
    cdef public bint keeps_stores  # for `take_stores`
    cdef Vector stores
    cdef readonly uint64_t clock  # batches so far
    cdef readonly uint64_t events  # in well-formed batches
    cdef readonly uint64_t stored, removed  # blocks that those events have listed
    cdef readonly uint64_t orphans  # stores of blocks that were not linked
    cdef readonly uint64_t ignored  # events of unknown type, inconsistent, or past a limit
    cdef readonly uint64_t dropped  # blocks, to keep to the cap

    def __cinit__(self, PrefixTable table not None, size_t slot, size_t cap, bint sends_all_keys):
        self.table, self.cap, self.blocks.pools.sends_all_keys = table, cap, sends_all_keys
        self.blocks.prefix_table = <PyObject *>table
        self.blocks.hasher, self.blocks.slot = &table.hasher, slot
        make_table(&self.blocks.by_hash, 0, stride_for(0))
        make_table(&self.blocks.dependents, 0, 3)
        make_table(&self.blocks.parents, 0, 2)

    def __dealloc__(self):
        free_table(&self.blocks.by_hash)
        free_table(&self.blocks.dependents)
        free_table(&self.blocks.parents)
        free(self.blocks.changes.items)
        free(self.blocks.evicted.items)
        free(self.stores.items)

    def apply(self, list payloads not None, locate=None):
        """Apply batches in order, each whole or not at all. Return (batches taken, missed).

        Getting the GIL back can take milliseconds, so it is released once for them all. But this
        stops after a batch that is malformed, changes the layout or has orphan stores. `missed` is
        None if that batch was malformed, and else what `resolve_orphans` returns with `locate`.
        """
        cdef const unsigned char *data[MAX_AT_ONCE]
        cdef size_t sizes[MAX_AT_ONCE]
        cdef size_t count = 0, taken = 0
        cdef uint64_t version
        cdef bint may_resolve = locate is not None, well_formed = True, has_orphans = False
        cdef Batch batch
        cdef bytes payload
        missed, kept = [], payloads[:MAX_AT_ONCE]
        for payload in kept:
            sizes[count], data[count] = len(payload), payload
            count += 1
        memset(&batch, 0, sizeof(Batch))
        try:
            with nogil, self.lock:
                version = self.blocks.pools.version
                while taken < count and not has_orphans and version == self.blocks.pools.version:
                    well_formed = parse_batch(&batch, data[taken], sizes[taken])
                    taken += 1
                    if not well_formed:
                        break
                    self._apply(&batch)
                    has_orphans = may_resolve and has_orphan_stores(&self.blocks, &batch)
                    if has_orphans:
                        with gil:
                            missed = resolve_orphans(&self.blocks, &batch, locate)
                    if self.keeps_stores:
                        keep_stores(&self.blocks, &batch, &self.stores)
                    self._flush_and_trim()
        finally:
            free_batch(&batch)
        return taken, missed if well_formed else None

    def take_stores(self):
        """Return the fields of `cache.Stores`, for the batches since the last call."""
        with self.lock:
            return take_stores(&self.blocks, &self.stores)

    def assume_cached(self, known_key, prompt, uint32_t group, size_t start, size_t stop):
        with self.lock:
            assume_blocks(&self.blocks, known_key, prompt, group, start, stop)
            with nogil:
                self._flush_and_trim()

    def known_blocks(self, prompts, size_t lookahead):
        with self.lock:
            return find_known_blocks(&self.blocks, prompts, lookahead)

    def invalidate(self, ranges):
        with self.lock:
            invalidate_blocks(&self.blocks, ranges, self.clock)
            with nogil:
                self._flush_and_trim()

    def clear(self, bint keep_layout):
        with nogil, self.lock:
            self._clear(keep_layout)

    def save(self):
        with self.lock:
            return save_blocks(&self.blocks)

    def load(self, dict saved not None):
        """Replace everything by what `save` returned. After an error, no block is left."""
        with self.lock:
            with nogil:
                self._clear(keep_layout=False)
            try:
                load_blocks(&self.blocks, saved)
            except BaseException:
                self._clear(keep_layout=False)
                raise
            with nogil:
                self._flush_and_trim()

    @property
    def layout_version(self):
        """A number that changes whenever `layout()` does."""
        return self.blocks.pools.version

    def layout(self):
        """Return what the events have shown of each pool, as the fields of `layout.Pool`."""
        with self.lock:
            return describe_pools(&self.blocks)

    def copies(self):
        """Return each pool's (medium, group, copies). With no lock, it may count half a batch."""
        cdef const Pool *pools = self.blocks.pools.at
        return [
            (pools[i].facts.medium, pools[i].facts.group_idx, pools[i].copies)
            for i in range(self.blocks.pools.count)
        ]

    cdef int _apply(self, Batch *batch) except -1 nogil:
        cdef Blocks *blocks = &self.blocks
        cdef size_t i, last_clear = 0
        cdef Event *event
        self.clock += 1
        tick(blocks)
        self._validate(batch)
        self._learn(batch)
        cdef bint has_unlinked = link_batch(blocks, batch) > 0
        for i in range(batch.events.count):
            event = event_at(batch, i)
            if event.type == CLEARED:
                last_clear = i  # a clear scans the whole table, so only the last one is done
            elif needs_guessing(blocks, event):
                guess_from_the_tail(blocks, batch, event)
        for i in range(batch.events.count):
            event = event_at(batch, i)
            if event.type == STORED:
                self._count_stored(batch, event)
            elif event.type == REMOVED:
                self._count_removed(batch, event)
            elif event.type == CLEARED and i == last_clear:
                self._reset()
        flush_changes(blocks)
        if has_unlinked and blocks.pools.has_keys:  # the GPU can now confirm offloaded chunks
            link_batch(blocks, batch)
        return 0

    cdef int _validate(self, Batch *batch) except -1 nogil:
        """Turn hashes into keys, ignore inconsistent events, and give each store a pool."""
        cdef Blocks *blocks = &self.blocks
        cdef uint64_t *keys = <uint64_t *>batch.hashes.items
        cdef bint may_add_pools = not (blocks.pools.count and has_too_many_groups(batch))
        cdef Event *event
        cdef size_t i
        for i in range(batch.hashes.count):
            keys[i] = key_of(blocks, keys[i])
            prefetch_key(&blocks.by_hash, keys[i])
        for i in range(batch.events.count):
            event = event_at(batch, i)
            event.parent = key_of(blocks, event.parent)
            self.events += 1 + event.merged
            if not (is_within_limits(event) and is_consistent(batch, event)):
                self._ignore(event)
            elif event.type != STORED or pool_of(&blocks.pools, event) < blocks.pools.count:
                continue
            elif blocks.pools.count < MAX_POOLS and may_add_pools:
                add_pool(blocks, event.group, event.medium, event.owner)
            else:
                self._ignore(event)
        return 0

    cdef void _learn(self, Batch *batch) noexcept nogil:
        cdef Pools *pools = &self.blocks.pools
        cdef Event *event
        cdef Pool *pool
        cdef bint is_linkable
        cdef size_t i
        for i in range(batch.events.count):
            event = event_at(batch, i)
            if event.type == STORED:
                pool = &pools.at[pool_of(pools, event)]
                is_linkable = (
                    event.medium != GPU
                    or not event.has_parent
                    or find_block(&self.blocks, event.parent).end != 0
                    or (pool.last_batch != self.clock and shows_whole_blocks(batch, pool, event))
                )
                pool.last_batch = self.clock
                if not learn_from_store(pools, pool, event, is_linkable) or lacks_its_hashes(event):
                    self._ignore(event)
        review_groups(pools, batch, self.clock)

    cdef inline void _ignore(self, Event *event) noexcept nogil:
        event.type = UNKNOWN_TYPE
        self.ignored += 1 + event.merged

    cdef int _count_stored(self, Batch *batch, const Event *event) except -1 nogil:
        cdef Blocks *blocks = &self.blocks
        cdef size_t number = pool_of(&blocks.pools, event), i
        cdef Pool *pool = &blocks.pools.at[number]
        cdef bint one_chunk = pool.facts.lists_whole_chunks and event.tokens.count, ends_chunk
        cdef bint is_unconfirmed = (
            event.medium == GPU and not pool.facts.confirmed and gpu_groups(&blocks.pools) > 1
        )
        cdef const uint64_t *keys = hashes_of(batch, event)
        self.stored += event.hashes.count
        reserve(&blocks.by_hash, event.hashes.count)
        cdef Block *block = block_at(blocks, 0)
        for i in range(event.hashes.count):
            block = <Block *>insert_after(&blocks.by_hash, keys[i], <uint64_t *>block)
            ends_chunk = not one_chunk or i == event.hashes.count - 1
            if event.medium == GPU:
                if counts(block)[number] & STORE_UNSEEN and skips_blocks(pool):
                    release(blocks, block, number, MAX_COPIES)  # this store replaces it
            elif ends_chunk and counts(block)[number] & PREDATES_RESET:
                empty_pool(blocks, number, PREDATES_RESET)  # it would not store what it kept
            add_copies(blocks, block, number, 1)
            self.orphans += block.end == 0
            if is_unconfirmed:
                confirm_groups_of(blocks, block)
            if ends_chunk:
                learn_chunk_end(&blocks.pools, pool, block.end)
        if blocks.parents.used or blocks.by_hash.used + PARENTS_MARGIN > self.cap:
            record_parents(blocks, batch, event)
        return 0

    cdef int _count_removed(self, Batch *batch, const Event *event) except -1 nogil:
        cdef Blocks *blocks = &self.blocks
        cdef size_t number = pool_of(&blocks.pools, event), i
        cdef const uint64_t *keys = hashes_of(batch, event)
        cdef Block *block
        self.removed += event.hashes.count
        for i in range(event.hashes.count if number < blocks.pools.count else 0):
            block = <Block *>find_backwards(&blocks.by_hash, keys[i])
            if blocks.has_unanchored and event.medium == GPU and counts(block)[number]:
                drop_unanchored(blocks)
            release(blocks, block, number, 1)
        return 0

    cdef int _reset(self) except -1 nogil:
        """Apply `AllBlocksCleared`: empty the GPU, and flag CPU copies, which may be gone too."""
        cdef Blocks *blocks = &self.blocks
        cdef size_t number, i
        for number in range(blocks.pools.count):
            if blocks.pools.at[number].facts.medium == GPU:
                empty_pool(blocks, number)
            elif blocks.pools.at[number].facts.medium == CPU:
                for i in range(blocks.by_hash.count):
                    if counts(block_at(blocks, i))[number]:
                        counts(block_at(blocks, i))[number] |= PREDATES_RESET
        return 0

    cdef int _clear(self, bint keep_layout) except -1 nogil:
        cdef Blocks *blocks = &self.blocks
        cdef size_t number
        for number in range(blocks.pools.count):
            empty_pool(blocks, number)
            blocks.pools.at[number].skipped_end.known = False
        flush_changes(blocks)
        forget_evicted(blocks, keep=0)
        if not keep_layout:
            blocks.pools.count, blocks.pools.has_keys = 0, False
            blocks.pools.version += 1
        return 0

    cdef int _flush_and_trim(self) except -1 nogil:
        """Flush changes and bound the memory. Past the cap, drop an eighth more to make it rare."""
        cdef Blocks *blocks = &self.blocks
        cdef size_t excess
        if blocks.evicted.count >= 2 * EVICTED_KEPT:
            forget_evicted(blocks, keep=EVICTED_KEPT)
        if blocks.by_hash.used > self.cap:
            forget_evicted(blocks, keep=0)
        if blocks.by_hash.used > self.cap:
            excess = blocks.by_hash.used - (self.cap - self.cap // 8)
            drop_leaves(blocks, excess)
            forget_evicted(blocks, keep=0)
            self.dropped += excess
        return flush_changes(blocks)
