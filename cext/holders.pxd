cimport cython
from libc.stdint cimport uint64_t

from kvfold.cext.batch cimport MEDIA
from kvfold.cext.naming cimport Namer
from kvfold.cext.table cimport Table, as_key

cdef enum:
    BANK = 64  # pods that share a word
    MAX_GROUPS = 64  # as in config.settings
    SHARDS = 256  # each resizes by itself, so that no rehash holds the lock for long


cdef struct Flip:
    uint64_t key
    bint held


@cython.final
cdef class Holders:
    cdef Namer namer
    cdef Table shards[SHARDS]
    cdef Table twins
    cdef cython.pythread_type_lock lock

    cdef int flip(self, const Flip *flips, size_t count, int bit) except -1 nogil
    cdef bint holds(self, uint64_t key, int bit) noexcept nogil
    cdef int _set(self, uint64_t key, int bit) except -1 nogil
    cdef int _clear(self, uint64_t key, int bit) except -1 nogil


cdef inline uint64_t lane_salt(
    const Namer *namer, uint64_t bank, uint64_t group, uint64_t medium
) noexcept nogil:
    return as_key(namer.root + (bank * MAX_GROUPS + group) * MEDIA + medium)


cdef inline uint64_t holders_key(uint64_t name, uint64_t salt) noexcept nogil:
    return as_key(name ^ salt)
