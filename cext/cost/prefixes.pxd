cimport cython


@cython.final
cdef class Prefixes:
    cdef const unsigned int[::1] _tokens
    cdef unsigned long long _root
    cdef list _made
    cdef readonly long length  # of the prompt

    cdef list _keys(self)
    cpdef double shared(self, dict counts, long least=*, double beyond=*) except -1


@cython.final
cdef class Prompts:
    cdef readonly long tokens
    cdef readonly dict counts  # of the prompts, by prefix

    cpdef long unshared(self, Prefixes prefixes, long length) except -1
