cimport cython
from libc.stdint cimport uint32_t, uint64_t

from kvfold.cext.wire.batch cimport MEDIA
from kvfold.cext.base.prefix_hash cimport Namer
from kvfold.cext.base.table cimport Table, as_key

cdef enum:
    BANK = 64  # pods that share a word
    MAX_GROUPS = 64  # as in config.settings
    SHARDS = 32  # a lane's salt picks one, so that a large fleet's table resizes in parts


cdef struct Flip:
    uint64_t key
    uint32_t shard
    bint held


@cython.final
cdef class PrefixTable:
    cdef Namer namer
    cdef Table shards[SHARDS]
    cdef Table twins
    cdef cython.pythread_type_lock writing, turnstile, lock

    cdef int flip(self, const Flip *flips, size_t count, int bit) except -1 nogil
    cdef bint holds(self, uint64_t name, uint64_t salt, int bit) noexcept nogil
    cdef int _make_room(self, const Flip *flips, size_t count) except -1 nogil
    cdef int _resize(self, Table *shard, size_t entries) except -1 nogil
    cdef int _flip_together(self, const Flip *flips, size_t count, int bit) except -1 nogil
    cdef inline int _set(self, Table *shard, uint64_t key, int bit) except -1 nogil
    cdef inline void _clear(self, Table *shard, uint64_t key, int bit) noexcept nogil


cdef inline uint64_t lane_salt(
    const Namer *namer, uint64_t bank, uint64_t group, uint64_t medium
) noexcept nogil:
    return as_key(namer.root + (bank * MAX_GROUPS + group) * MEDIA + medium)


cdef inline uint64_t holders_key(uint64_t name, uint64_t salt) noexcept nogil:
    return as_key(name ^ salt)
