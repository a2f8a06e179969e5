# A hash table of fixed-width slots, with linear probing and no tombstones.
#
# A slot is `stride` words, of which the first is its key; 0 there means empty. Keys come from
# `as_key`, so they are already well spread. Pointers to slots go stale on `erase` and on resizing.

from libc.stdint cimport uint64_t
from libc.stdlib cimport calloc, free

from kvfold.cext.machine cimport prefetch, scramble, uint128_t
from kvfold.cext.vector cimport out_of_memory

cdef enum:
    MIN_CAPACITY = 8


cdef struct Table:
    uint64_t *slots
    size_t capacity
    size_t used
    size_t stride


cdef inline uint64_t as_key(uint64_t value) noexcept nogil:
    value = scramble(value)
    return value | (value == 0)


cdef inline uint64_t *_home_slot(const Table *table, uint64_t key) noexcept nogil:
    return table.slots + <size_t>(<uint128_t>key * table.capacity >> 64) * table.stride


cdef inline void prefetch_slot(const Table *table, uint64_t key) noexcept nogil:
    """Two cache lines, since a run of used slots often goes on into the next."""
    cdef const char *home = <char *>_home_slot(table, key)
    prefetch(home)
    prefetch(home + 64)


cdef inline uint64_t *_next_slot(const Table *table, uint64_t *slot) noexcept nogil:
    slot += table.stride
    return table.slots if slot == table.slots + table.capacity * table.stride else slot


cdef inline uint64_t *find(const Table *table, uint64_t key) noexcept nogil:
    """The key's slot, or else an empty one, which is all zeros."""
    cdef uint64_t *slot = _home_slot(table, key)
    while slot[0] != key and slot[0] != 0:
        slot = _next_slot(table, slot)
    return slot


cdef inline uint64_t *insert(Table *table, uint64_t key) noexcept nogil:
    """The key's slot, zeroed if it is new. `reserve` must have made room."""
    cdef uint64_t *slot = find(table, key)
    table.used += slot[0] == 0
    slot[0] = key
    return slot


cdef inline void erase(Table *table, uint64_t *hole) noexcept nogil:
    """Empty a used slot, and move back the later ones that were pushed past it."""
    cdef uint64_t *slot = _next_slot(table, hole)
    cdef size_t i
    while slot[0] != 0:
        # Unsigned distances wrap around in the same order as the table does.
        if <size_t>(slot - _home_slot(table, slot[0])) >= <size_t>(slot - hole):
            for i in range(table.stride):
                hole[i] = slot[i]
            hole = slot
        slot = _next_slot(table, slot)
    for i in range(table.stride):
        hole[i] = 0
    table.used -= 1


cdef inline int rebuild(Table *table, size_t entries, size_t stride) except -1 nogil:
    """Resize, so that `entries` fill half of it. The stride may grow. Also makes a new table."""
    cdef Table fresh = Table(NULL, MIN_CAPACITY + 2 * entries, 0, stride)
    cdef uint64_t *old
    cdef uint64_t *slot
    cdef size_t i, word
    fresh.slots = <uint64_t *>calloc(fresh.capacity * stride, sizeof(uint64_t))
    if fresh.slots == NULL:
        return out_of_memory()
    for i in range(table.capacity):
        old = table.slots + i * table.stride
        if old[0] != 0:
            slot = insert(&fresh, old[0])
            for word in range(1, table.stride):
                slot[word] = old[word]
    free(table.slots)
    table[0] = fresh
    return 0


cdef inline int reserve(Table *table, size_t more) except -1 nogil:
    if 10 * (table.used + more) > 7 * table.capacity:  # runs of used slots get long past 70%
        rebuild(table, table.used + more, table.stride)
    return 0


cdef inline int shrink_if_sparse(Table *table) except -1 nogil:
    if table.capacity > 5 * table.used + 8 * MIN_CAPACITY:
        rebuild(table, table.used, table.stride)
    return 0
