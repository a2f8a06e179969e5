from libc.stdint cimport uint32_t

from kvfold.cext.index.blocks cimport Entries
from kvfold.cext.index.prefix_table cimport PrefixTable


cdef infer_blocks(
    Entries *entries, PrefixTable holders, anchor, prompt, uint32_t group, size_t start, size_t stop
)
cdef list find_anchors(const Entries *entries, prompts, size_t lookahead)
cdef int drop_adrift(Entries *entries) except -1 nogil
