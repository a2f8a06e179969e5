"""Who holds what, for one model: (prefix name, group, medium, bank of 64 pods) to a word of bits.

This is all that a lookup reads. Ledgers write it in short bursts under `lock`.
"""

cimport cython
from libc.stdint cimport uint64_t
from libc.stdlib cimport free

from kvfold.cext.machine cimport ONE
from kvfold.cext.naming cimport seed_namer
from kvfold.cext.table cimport (
    Table, as_key, erase, find, insert, prefetch_slot, rebuild, reserve, shrink_if_sparse,
)

cdef enum:
    AHEAD = 16  # slots being fetched while one is worked on


@cython.final
cdef class Holders:
    def __cinit__(self, uint64_t seed):
        cdef int i
        seed_namer(&self.namer, seed)
        for i in range(SHARDS):
            rebuild(&self.shards[i], 0, 2)
        # Two engine hashes can have one name, as when an adapter is reloaded from another path.
        # This counts the extra ones, so that the bit stays until the last has gone.
        rebuild(&self.twins, 0, 2)

    def __dealloc__(self):
        cdef int i
        for i in range(SHARDS):
            free(self.shards[i].slots)
        free(self.twins.slots)

    cdef int flip(self, const Flip *flips, size_t count, int bit) except -1 nogil:
        """Make one pod's changes, in order. A lookup sees all of them or none."""
        cdef size_t i
        with self.lock:
            for i in range(count + AHEAD):
                if i < count:
                    prefetch_slot(&self.shards[flips[i].key % SHARDS], flips[i].key)
                if i < AHEAD:
                    continue
                if flips[i - AHEAD].held:
                    self._set(flips[i - AHEAD].key, bit)
                else:
                    self._clear(flips[i - AHEAD].key, bit)
        return 0

    cdef bint holds(self, uint64_t key, int bit) noexcept nogil:
        with self.lock:
            return find(&self.shards[key % SHARDS], key)[1] >> bit & 1

    cdef int _set(self, uint64_t key, int bit) except -1 nogil:
        cdef Table *shard = &self.shards[key % SHARDS]
        reserve(shard, 1)
        cdef uint64_t *slot = insert(shard, key)
        if slot[1] >> bit & 1:
            reserve(&self.twins, 1)
            slot = insert(&self.twins, as_key(key + bit))
            slot[1] += 1
        else:
            slot[1] |= ONE << bit
        return 0

    cdef int _clear(self, uint64_t key, int bit) except -1 nogil:
        cdef Table *table = &self.twins
        cdef uint64_t *slot = find(table, as_key(key + bit)) if table.used else NULL
        if slot != NULL and slot[0] != 0:
            slot[1] -= 1
        else:
            table = &self.shards[key % SHARDS]
            slot = find(table, key)
            slot[1] &= ~(ONE << bit)
        if slot[0] != 0 and slot[1] == 0:
            erase(table, slot)
            shrink_if_sparse(table)
        return 0
