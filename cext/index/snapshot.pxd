from kvfold.cext.index.blocks cimport Entries


cdef list describe_lanes(const Entries *entries)
cdef dict save_entries(const Entries *entries)
cdef load_entries(Entries *entries, dict saved)
