# The structs of a parsed batch of KV events.

from libc.stdint cimport uint8_t, uint32_t, uint64_t

from kvfold.cext.base.prompt cimport ExtraKeyKind
from kvfold.cext.base.vector cimport Vector


cdef enum ItemKind:
    INVALID, NIL, BOOL, UNSIGNED, NEGATIVE, FLOAT, STRING, BINARY, EXTENSION, ARRAY, MAP


cdef struct Item:
    ItemKind kind
    uint64_t value  # an integer modulo 2**64, the length of `data`, or a container's count
    const uint8_t *data


cdef enum EventType:
    STORED, REMOVED, CLEARED, UNKNOWN_TYPE


cdef enum:  # in the order of decoder.Medium
    GPU, CPU, STORAGE, UNKNOWN_MEDIUM, MEDIA


cdef enum:  # in the order of KIND_NAMES
    NO_KIND, FULL, MLA, SINK, WINDOWED, WINDOWED_MLA, CHUNKED_LOCAL, MAMBA, UNKNOWN_KIND


cdef enum:  # who owns a copy: the engine, its `kvcr` offloader, or another
    ENGINE, KVCR, UNKNOWN_OWNER


cdef struct ExtraKey:  # one entry of `extra_keys`
    size_t block  # index into the event's hashes
    uint64_t offset  # tokens from the block's start
    ExtraKeyKind kind
    Item text


cdef struct Range:  # a slice of one of the batch's vectors
    size_t first
    size_t count


cdef struct Event:
    EventType type
    Range hashes, tokens, extras
    const uint8_t *hash_at  # the first one, in the payload
    size_t merged  # how many later removals were merged into this one
    bint has_parent
    uint64_t parent
    uint32_t block_size, group, kind, window, medium, owner
    uint32_t lookahead  # tokens past a block that its hash covers; the last block's follow `tokens`
    bint has_group, has_lora_id
    bint paired  # tokens came as [token, next], which is a lookahead of one
    bint pinned  # the medium was "cpu_pinned", which is SGLang's host cache
    bint misaligned  # `extra_keys` or `lookahead_token_ids` does not line up with the hashes
    Item lora_name, cache_salt  # `value` is 0 if it was not sent
    uint64_t guessed_start  # not from the wire: see `guess_from_the_tail`


cdef struct Batch:  # all zeros is an empty batch; its items point into the payload
    Vector events, hashes, tokens, extras


cdef int parse_batch(Batch *batch, const uint8_t *payload, size_t size) except -1 nogil
cdef void free_batch(Batch *batch) noexcept nogil


cdef inline Event *event_at(Batch *batch, size_t number) noexcept nogil:
    return <Event *>batch.events.items + number


cdef inline uint64_t *hashes_of(Batch *batch, const Event *event) noexcept nogil:
    return <uint64_t *>batch.hashes.items + event.hashes.first


cdef inline const uint32_t *tokens_of(Batch *batch, const Event *event) noexcept nogil:
    return <uint32_t *>batch.tokens.items + event.tokens.first


cdef inline const ExtraKey *extras_of(Batch *batch, const Event *event) noexcept nogil:
    return <ExtraKey *>batch.extras.items + event.extras.first
