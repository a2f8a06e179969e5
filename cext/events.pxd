# What a parsed event says about its blocks.

from libc.stdint cimport uint32_t, uint64_t

from kvfold.cext.batch cimport GPU, UNKNOWN_TYPE, Batch, Event, Mark
from kvfold.cext.holders cimport MAX_GROUPS
from kvfold.cext.naming cimport ADAPTER_MARK, OPAQUE_MARK, TEXT_MARK, Namer, mark_term, plus


cdef inline uint64_t *hashes_of(Batch *batch, const Event *event) noexcept nogil:
    return <uint64_t *>batch.hashes.items + event.hashes.first


cdef inline const uint32_t *tokens_of(Batch *batch, const Event *event) noexcept nogil:
    return <uint32_t *>batch.tokens.items + event.tokens.first


cdef inline const Mark *marks_of(Batch *batch, const Event *event) noexcept nogil:
    return <Mark *>batch.marks.items + event.marks.first


cdef inline size_t blocks_spanned(const Event *event) noexcept nogil:
    return event.tokens.count // event.block_size if event.block_size else 0


cdef inline bint makes_sense(Batch *batch, const Event *event) noexcept nogil:
    cdef size_t i
    if event.type == UNKNOWN_TYPE or event.group >= MAX_GROUPS or event.keys_misaligned:
        return False
    if event.tokens.count:
        if blocks_spanned(event) < max(event.hashes.count, <size_t>1):
            return False
        # LMCache, on other media, sends one token too many.
        if event.medium == GPU and event.tokens.count % event.block_size:
            return False
    if event.has_parent:
        for i in range(event.hashes.count):
            if hashes_of(batch, event)[i] == event.parent:
                return False
    return True


cdef inline uint64_t root_terms(const Namer *namer, const Event *event) noexcept nogil:
    """What the adapter, and a salt sent as a field, add to a prompt's first block."""
    cdef size_t after = event.block_size - 1
    cdef uint64_t adapter = 0, salt = 0
    if event.lora_name.value:
        adapter = mark_term(namer, ADAPTER_MARK, event.lora_name.data, event.lora_name.value, after)
    elif event.has_lora_id:  # before vLLM 0.14 there is only a number, which no request carries
        adapter = mark_term(namer, OPAQUE_MARK, NULL, 0, after)
    if event.cache_salt.value:
        salt = mark_term(namer, TEXT_MARK, event.cache_salt.data, event.cache_salt.value, after)
    return plus(adapter, salt)


cdef inline uint64_t key_term(const Namer *namer, const Mark *mark, size_t size) noexcept nogil:
    """What an extra key adds to the name of its block, which is of `size` tokens."""
    if mark.offset >= size:
        return mark_term(namer, OPAQUE_MARK, NULL, 0, 0)
    return mark_term(namer, mark.kind, mark.text.data, mark.text.value, size - 1 - mark.offset)
