# `PrefixTable`: which pods of one model have each prefix cached.
#
# It maps (prefix hash, group, medium, word of 64 pods) to a word with one bit for each pod's slot.
# This is all that a lookup reads, and a lookup never waits long:
# - One `IndexWriter` at a time has `writing`. It takes `lock` only for a bounded burst of changes,
#   or to swap in a resized copy of a shard, which lookups go on reading while the copy is made.
# - A lookup takes `turnstile` and then `lock`. Locks are not fair, so a writer passes through
#   `turnstile` between two bursts.

cdef enum:
    PODS_PER_WORD = 64
    MAX_GROUPS = 64  # as in config.settings
    SHARDS = 32  # a pool's salt picks one, so that a large fleet's table resizes in parts
    CHANGES_AHEAD = 16  # buckets being prefetched while one is changed
    BURST = 16384  # changes; they take about half a millisecond


cdef struct BitChange:
    uint64_t key
    uint32_t shard
    bint cached


cdef inline uint64_t pool_salt(
    const Hasher *hasher, uint64_t pod_word, uint64_t group, uint64_t medium
) noexcept nogil:
    return as_key(hasher.root + (pod_word * MAX_GROUPS + group) * MEDIA + medium)


cdef inline uint64_t prefix_key(uint64_t prefix_hash, uint64_t salt) noexcept nogil:
    return as_key(prefix_hash ^ salt)


@cython.final
cdef class PrefixTable:
    cdef Hasher hasher
    cdef Table shards[SHARDS]
    cdef Table duplicates
    cdef cython.pythread_type_lock writing, turnstile, lock

    def __cinit__(self, uint64_t seed):
        cdef int i
        seed_hasher(&self.hasher, seed)
        for i in range(SHARDS):
            make_table(&self.shards[i], 0, 2)
        # Two engine hashes can share a prefix hash, as when an adapter is loaded from a new path.
        # This counts the extra ones, so that the bit stays until the last has gone.
        make_table(&self.duplicates, 0, 2)

    def __dealloc__(self):
        cdef int i
        for i in range(SHARDS):
            free_table(&self.shards[i])
        free_table(&self.duplicates)

    cdef int apply(self, const BitChange *changes, size_t count, size_t slot) except -1 nogil:
        """Apply one pod's changes in order. A lookup sees all of a burst or none of it."""
        cdef size_t burst
        cdef int i
        if not count:
            return 0
        with self.writing:
            while count:
                burst = min(count, <size_t>BURST)
                self._make_room(changes, burst)
                self._apply_burst(changes, burst, slot % PODS_PER_WORD)
                changes, count = changes + burst, count - burst
                if count:
                    with self.turnstile:
                        pass
            shrink_if_sparse(&self.duplicates)
            for i in range(SHARDS):
                if is_mostly_empty(&self.shards[i]):
                    self._resize(&self.shards[i], self.shards[i].used)
        return 0

    cdef int _make_room(self, const BitChange *changes, size_t count) except -1 nogil:
        cdef size_t more[SHARDS]
        cdef size_t i, shard
        memset(more, 0, sizeof(more))
        for i in range(count):
            shard = changes[i].shard
            more[shard] += changes[i].cached
            if lacks_room(&self.shards[shard], more[shard]):
                self._resize(&self.shards[shard], self.shards[shard].used + more[shard])
        for shard in range(<size_t>SHARDS):
            if more[shard]:
                touch_next_rows(&self.shards[shard], more[shard])
        return 0

    cdef int _resize(self, Table *shard, size_t rows) except -1 nogil:
        cdef Table old = shard[0], fresh
        copy_table(&fresh, shard, rows, shard.stride)
        with self.lock:
            shard[0] = fresh
        free_table(&old)
        return 0

    cdef int _apply_burst(self, const BitChange *changes, size_t count, int bit) except -1 nogil:
        cdef const BitChange *change
        cdef size_t i
        with self.lock:
            for i in range(count + CHANGES_AHEAD):
                if i < count:
                    prefetch_key(&self.shards[changes[i].shard], changes[i].key)
                if i < CHANGES_AHEAD:
                    continue
                change = &changes[i - CHANGES_AHEAD]
                if change.cached:
                    self._set(&self.shards[change.shard], change.key, bit)
                else:
                    self._clear(&self.shards[change.shard], change.key, bit)
        return 0

    cdef bint has(self, uint64_t prefix_hash, uint64_t salt, size_t slot) noexcept nogil:
        cdef int bit = slot % PODS_PER_WORD
        with self.lock:
            return find(&self.shards[salt % SHARDS], prefix_key(prefix_hash, salt))[1] >> bit & 1

    cdef inline int _set(self, Table *shard, uint64_t key, int bit) except -1 nogil:
        cdef uint64_t *row = insert(shard, key)
        if row[1] >> bit & 1:
            reserve(&self.duplicates, 1)
            row = insert(&self.duplicates, as_key(key + bit))
            row[1] += 1
        else:
            row[1] |= ONE << bit
        return 0

    cdef inline void _clear(self, Table *shard, uint64_t key, int bit) noexcept nogil:
        cdef Table *table = &self.duplicates
        cdef uint64_t *row = find(table, as_key(key + bit)) if table.used else NULL
        if row != NULL and row[0] != 0:
            row[1] -= 1
        else:
            table = shard
            row = find_backwards(table, key)
            row[1] &= ~(ONE << bit)
        if row[0] != 0 and row[1] == 0:
            erase(table, row)
