from kvfold.cext.wire.batch cimport Batch
from kvfold.cext.index.blocks cimport Entries
from kvfold.cext.index.prefix_table cimport PrefixTable


cdef bint has_loose_stores(Entries *entries, Batch *batch) noexcept nogil
cdef list place_loose_stores(Entries *entries, PrefixTable holders, Batch *batch, locate)
