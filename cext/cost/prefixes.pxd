cimport cython
from cpython cimport array
from libc.stdint cimport uint64_t


@cython.final
@cython.no_gc
cdef class PrefixCounts:
    cdef void *_table  # a `Table`, whose rows are a key and its count

    cdef long count(self, uint64_t key) noexcept
    cdef int add(self, const uint64_t *keys, size_t count) except -1
    cdef int remove(self, const uint64_t *keys, size_t count) except -1


@cython.final
@cython.no_gc
cdef class Prefixes:
    cdef array.array _tokens
    cdef uint64_t _root
    cdef uint64_t *_keys
    cdef size_t _key_count
    cdef readonly long length  # of the prompt

    cdef int _make_keys(self) except -1
    cdef uint64_t key(self, size_t length) except 0
    cpdef double shared(self, PrefixCounts counts, long least=*, double beyond=*) except -1
    cpdef add_to(self, PrefixCounts counts, double beyond=*)
    cpdef remove_from(self, PrefixCounts counts, double beyond=*)


@cython.final
@cython.no_gc
cdef class Prompts:
    cdef readonly long tokens
    cdef readonly PrefixCounts counts  # of the prompts

    cpdef long unshared(self, Prefixes prefixes, long length) except -1
    cpdef add(self, Prefixes prefixes, long length)
    cpdef remove(self, Prefixes prefixes, long length)


@cython.final
@cython.no_gc
cdef class Branches:
    cdef PrefixCounts _prompts, _places
    cdef array.array _ring  # the key of each whole prompt, and that of its place
    cdef size_t _added

    cdef long count(self, Prefixes prefixes, long hit) except -1
    cdef add(self, Prefixes prefixes, long hit, long length)
