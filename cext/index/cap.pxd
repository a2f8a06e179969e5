from kvfold.cext.wire.batch cimport Batch, Event
from kvfold.cext.index.blocks cimport Entries

cdef enum:
    LINKED = 1 << 20  # parents are noted from so many blocks below the cap


cdef int link_to_parents(Entries *entries, Batch *batch, const Event *event) except -1 nogil
cdef int drop_leaves(Entries *entries, size_t count) except -1 nogil
