cimport cython
from libc.stdint cimport uint64_t


@cython.final
cdef class Bitmap:
    cdef uint64_t *words  # bits past `size` are always 0
    cdef Py_ssize_t size

    cdef Py_ssize_t next_bit(self, bint value, Py_ssize_t start, Py_ssize_t stop) noexcept nogil
    cdef void fill(self, Py_ssize_t start, Py_ssize_t stop) noexcept nogil
    cdef void add(self, Bitmap other) noexcept nogil
    cdef Py_ssize_t highest(self) noexcept nogil
