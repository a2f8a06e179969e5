from libc.stdint cimport uint8_t, uint32_t, uint64_t

from kvfold.cext.naming cimport MarkKind
from kvfold.cext.reader cimport Item
from kvfold.cext.vector cimport Vector


cdef enum EventType:
    STORED, REMOVED, CLEARED, UNKNOWN_TYPE


cdef enum:  # in the order of decoder.Medium
    GPU, CPU, STORAGE, UNKNOWN_MEDIUM, MEDIA


cdef struct Mark:  # an extra key of one listed block
    size_t block  # index into the event's hashes
    uint64_t offset  # tokens from the block's start
    MarkKind kind
    Item text


cdef struct Range:  # of one of the batch's vectors
    size_t first
    size_t count


cdef struct Event:
    EventType type
    Range hashes, tokens, marks
    const uint8_t *hash_at  # the first one, in the payload
    bint has_parent
    uint64_t parent
    uint32_t block_size, group, window, medium
    bint has_lora_id
    bint keys_misaligned  # there are marks, but `extra_keys` is not one entry a hash
    Item lora_name, cache_salt, kind  # `value` is 0 if it was not sent


cdef struct Batch:  # all zeros is an empty one; its items point into the payload
    Vector events, hashes, tokens, marks


cdef int parse_batch(Batch *batch, const uint8_t *payload, size_t size) except -1 nogil
cdef void free_batch(Batch *batch) noexcept nogil
