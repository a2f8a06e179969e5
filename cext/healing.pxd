from libc.stdint cimport int64_t, uint32_t, uint64_t

from kvfold.cext.batch cimport Batch
from kvfold.cext.entries cimport Entries
from kvfold.cext.holders cimport Holders


cdef bint has_loose_stores(Entries *entries, Batch *batch) noexcept nogil
cdef list place_loose_stores(Entries *entries, Holders holders, Batch *batch, locate)
cdef infer_blocks(
    Entries *entries, Holders holders, anchor, prompt, uint32_t group, size_t start, size_t stop
)
cdef list find_anchors(const Entries *entries, prompts, size_t lookahead)
cdef int drop_adrift(Entries *entries) except -1 nogil
cdef distrust_blocks(Entries *entries, claims, int64_t clock)
