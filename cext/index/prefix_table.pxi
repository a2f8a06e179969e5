# Who holds what, for one model: (prefix name, group, medium, bank of 64 pods) to a word of bits.
#
# This is all that a lookup reads, and it never waits long:
# - One ledger at a time has `writing`. It takes `lock` only for a bounded burst of changes, or to put
#   in a resized copy of a shard, which lookups go on reading while the copy is made.
# - A lookup takes `turnstile` and then `lock`. Locks are not fair, so a ledger passes through
#   `turnstile` between two bursts.

cdef enum:
    BANK = 64  # pods that share a word
    MAX_GROUPS = 64  # as in config.settings
    SHARDS = 32  # a lane's salt picks one, so that a large fleet's table resizes in parts
    FLIPS_AHEAD = 16  # slots being fetched while one is worked on
    BURST = 16384  # flips; about half a millisecond's


cdef struct Flip:
    uint64_t key
    uint32_t shard
    bint held


cdef inline uint64_t lane_salt(
    const Namer *namer, uint64_t bank, uint64_t group, uint64_t medium
) noexcept nogil:
    return as_key(namer.root + (bank * MAX_GROUPS + group) * MEDIA + medium)


cdef inline uint64_t holders_key(uint64_t name, uint64_t salt) noexcept nogil:
    return as_key(name ^ salt)


@cython.final
cdef class PrefixTable:
    cdef Namer namer
    cdef Table shards[SHARDS]
    cdef Table twins
    cdef cython.pythread_type_lock writing, turnstile, lock

    def __cinit__(self, uint64_t seed):
        cdef int i
        seed_namer(&self.namer, seed)
        for i in range(SHARDS):
            make_table(&self.shards[i], 0, 2)
        # Two engine hashes can have one name, as when an adapter is reloaded from another path.
        # This counts the extra ones, so that the bit stays until the last has gone.
        make_table(&self.twins, 0, 2)

    def __dealloc__(self):
        cdef int i
        for i in range(SHARDS):
            free_table(&self.shards[i])
        free_table(&self.twins)

    cdef int flip(self, const Flip *flips, size_t count, int bit) except -1 nogil:
        """Make one pod's changes, in order. A lookup sees all of a burst or none."""
        cdef size_t burst
        cdef int i
        if not count:
            return 0
        with self.writing:
            while count:
                burst = min(count, <size_t>BURST)
                self._make_room(flips, burst)
                self._flip_together(flips, burst, bit)
                flips, count = flips + burst, count - burst
                if count:
                    with self.turnstile:
                        pass
            shrink_if_sparse(&self.twins)
            for i in range(SHARDS):
                if is_mostly_empty(&self.shards[i]):
                    self._resize(&self.shards[i], self.shards[i].used)
        return 0

    cdef int _make_room(self, const Flip *flips, size_t count) except -1 nogil:
        cdef size_t more[SHARDS]
        cdef size_t i, shard
        memset(more, 0, sizeof(more))
        for i in range(count):
            shard = flips[i].shard
            more[shard] += flips[i].held
            if lacks_room(&self.shards[shard], more[shard]):
                self._resize(&self.shards[shard], self.shards[shard].used + more[shard])
        for shard in range(<size_t>SHARDS):
            if more[shard]:
                touch_next_rows(&self.shards[shard], more[shard])
        return 0

    cdef int _resize(self, Table *shard, size_t entries) except -1 nogil:
        cdef Table old = shard[0], fresh
        copy_table(&fresh, shard, entries, shard.stride)
        with self.lock:
            shard[0] = fresh
        free_table(&old)
        return 0

    cdef int _flip_together(self, const Flip *flips, size_t count, int bit) except -1 nogil:
        cdef const Flip *flip
        cdef size_t i
        with self.lock:
            for i in range(count + FLIPS_AHEAD):
                if i < count:
                    prefetch_key(&self.shards[flips[i].shard], flips[i].key)
                if i < FLIPS_AHEAD:
                    continue
                flip = &flips[i - FLIPS_AHEAD]
                if flip.held:
                    self._set(&self.shards[flip.shard], flip.key, bit)
                else:
                    self._clear(&self.shards[flip.shard], flip.key, bit)
        return 0

    cdef bint holds(self, uint64_t name, uint64_t salt, int bit) noexcept nogil:
        with self.lock:
            return find(&self.shards[salt % SHARDS], holders_key(name, salt))[1] >> bit & 1

    cdef inline int _set(self, Table *shard, uint64_t key, int bit) except -1 nogil:
        cdef uint64_t *row = insert(shard, key)
        if row[1] >> bit & 1:
            reserve(&self.twins, 1)
            row = insert(&self.twins, as_key(key + bit))
            row[1] += 1
        else:
            row[1] |= ONE << bit
        return 0

    cdef inline void _clear(self, Table *shard, uint64_t key, int bit) noexcept nogil:
        cdef Table *table = &self.twins
        cdef uint64_t *row = find(table, as_key(key + bit)) if table.used else NULL
        if row != NULL and row[0] != 0:
            row[1] -= 1
        else:
            table = shard
            row = find_backwards(table, key)
            row[1] &= ~(ONE << bit)
        if row[0] != 0 and row[1] == 0:
            erase(table, row)
