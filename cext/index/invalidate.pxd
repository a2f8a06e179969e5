from libc.stdint cimport int64_t

from kvfold.cext.index.blocks cimport Entries


cdef distrust_blocks(Entries *entries, claims, int64_t clock)
