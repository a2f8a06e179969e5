from kvfold.cext.batch cimport Batch
from kvfold.cext.entries cimport Entries
from kvfold.cext.holders cimport Holders


cdef bint has_loose_stores(Entries *entries, Batch *batch) noexcept nogil
cdef list place_loose_stores(Entries *entries, Holders holders, Batch *batch, locate)
