from libc.stdint cimport int64_t

from kvfold.cext.entries cimport Entries


cdef distrust_blocks(Entries *entries, claims, int64_t clock)
