# What a parsed event says about its blocks.

cdef enum:
    MAX_BLOCK_SIZE = 65536  # tokens; mamba models reach a few thousand
    MAX_LOOKAHEAD = 256  # tokens; at most a draft's length
    MAX_HASHES = 1 << 22  # in one event


cdef inline size_t blocks_spanned(const Event *event) noexcept nogil:
    return event.tokens.count // event.block_size if event.block_size else 0


cdef inline bint stands_alone(const Event *event) noexcept nogil:
    """A tier's store with tokens and no group: LMCache's or SGLang's, not OffloadingConnector's."""
    cdef bint has_no_group = not event.has_group and event.kind == NO_KIND
    return event.medium != GPU and event.tokens.count > 0 and has_no_group


cdef inline bint is_within_limits(const Event *event) noexcept nogil:
    return (
        event.group < MAX_GROUPS
        and event.block_size <= MAX_BLOCK_SIZE
        and event.lookahead <= MAX_LOOKAHEAD
        and event.hashes.count <= MAX_HASHES
    )


cdef inline bint has_too_many_groups(Batch *batch) noexcept nogil:
    """Whether its numbers run on through the limit. Then those below it are no better."""
    cdef size_t i
    for i in range(batch.events.count):
        if event_at(batch, i).group == MAX_GROUPS:
            return True
    return False


cdef inline bint makes_sense(Batch *batch, const Event *event) noexcept nogil:
    cdef size_t i
    if event.type == UNKNOWN_TYPE or event.misaligned:
        return False
    if event.owner == UNKNOWN_OWNER or (event.owner != ENGINE and event.medium == GPU):
        return False  # the engine may have no way to that copy
    if event.tokens.count:
        if blocks_spanned(event) < max(event.hashes.count, <size_t>1):
            return False
        # LMCache, on other media, sends one token too many.
        if (event.medium == GPU or event.lookahead) and event.tokens.count % event.block_size:
            return False
    if event.has_parent:
        for i in range(event.hashes.count):
            if hashes_of(batch, event)[i] == event.parent:
                return False
    return True


cdef inline bint lacks_its_hashes(const Event *event) noexcept nogil:
    """Only the other kinds skip blocks. Such a store still shows that its group exists."""
    return event.kind in (FULL, MLA, SINK) and event.tokens.count > 0 and not event.hashes.count


cdef inline uint64_t root_of(const Namer *namer, const Event *event) noexcept nogil:
    """What a prompt's first block extends: the adapter, and a salt if it is sent as a field."""
    cdef uint64_t adapter = 0, salt = 0
    if event.lora_name.value:
        adapter = mark_term(namer, ADAPTER_MARK, event.lora_name.data, event.lora_name.value, 0)
    elif event.has_lora_id:  # before vLLM 0.14 there is only a number, which no request carries
        adapter = mark_term(namer, OPAQUE_MARK, NULL, 0, 0)
    if event.cache_salt.value:
        salt = mark_term(namer, TEXT_MARK, event.cache_salt.data, event.cache_salt.value, 0)
    return marked_root(namer, plus(adapter, salt))


cdef inline uint64_t key_term(
    const Namer *namer, const Mark *mark, size_t covered, size_t size
) noexcept nogil:
    """What an extra key adds to a name that reaches `size` tokens past its block's start.

    The name before it reached `covered` tokens in, and so has the images that begin there.
    """
    if mark.kind == IMAGE_MARK and mark.offset < covered:
        return 0
    if mark.offset >= size:
        return mark_term(namer, OPAQUE_MARK, NULL, 0, 0)
    return mark_term(namer, mark.kind, mark.text.data, mark.text.value, size - 1 - mark.offset)
