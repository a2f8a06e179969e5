from libc.stdint cimport uint64_t


cdef struct Hash:
    uint64_t[2] halves  # of 61 bits each


cdef Hash secret_hash(str text) noexcept
