cimport cython


@cython.final
cdef class Prefixes:
    cdef const unsigned int[::1] _tokens
    cdef list _keys

    cpdef double shared(self, dict counts, long least=*, double beyond=*) except -1
