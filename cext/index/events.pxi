# Checks on a parsed event, and the terms that its extra keys add to a prefix hash.

cdef enum:
    MAX_BLOCK_SIZE = 65536  # tokens; mamba models reach a few thousand
    MAX_LOOKAHEAD = 256  # tokens; at most a draft's length
    MAX_HASHES = 1 << 22  # in one event


cdef inline size_t blocks_spanned(const Event *event) noexcept nogil:
    return event.tokens.count // event.block_size if event.block_size else 0


cdef inline bint stands_alone(const Event *event) noexcept nogil:
    """Whether it is an offloaded store with tokens and no group, as LMCache and SGLang send."""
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
    """Whether the group numbers run through the limit, so that lower ones are suspect too."""
    cdef size_t i
    for i in range(batch.events.count):
        if event_at(batch, i).group == MAX_GROUPS:
            return True
    return False


cdef inline bint is_consistent(Batch *batch, const Event *event) noexcept nogil:
    cdef size_t i
    if event.type == UNKNOWN_TYPE or event.misaligned:
        return False
    if event.owner == UNKNOWN_OWNER or (event.owner != ENGINE and event.medium == GPU):
        return False  # the engine may be unable to load that copy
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
    """Whether a full-attention store lists no hash. It still shows that its group exists."""
    return event.kind in (FULL, MLA, SINK) and event.tokens.count > 0 and not event.hashes.count


cdef inline uint64_t root_of(const Hasher *hasher, const Event *event) noexcept nogil:
    """Return the hash that a first block extends. It covers the adapter and a salt field."""
    cdef uint64_t adapter = 0, salt = 0
    if event.lora_name.value:
        adapter = key_term(hasher, ADAPTER_KEY, event.lora_name.data, event.lora_name.value, 0)
    elif event.has_lora_id:  # before vLLM 0.14 there is only a number, which no request carries
        adapter = key_term(hasher, OPAQUE_KEY, NULL, 0, 0)
    if event.cache_salt.value:
        salt = key_term(hasher, TEXT_KEY, event.cache_salt.data, event.cache_salt.value, 0)
    return keyed_root(hasher, plus(adapter, salt))


cdef inline uint64_t extra_key_term(
    const Hasher *hasher, const ExtraKey *extra, size_t covered, size_t size
) noexcept nogil:
    """Return what an extra key adds to a hash that ends `size` tokens into its block.

    The hash before it reached `covered` tokens in, and so already has the images that begin there.
    """
    if extra.kind == IMAGE_KEY and extra.offset < covered:
        return 0
    if extra.offset >= size:
        return key_term(hasher, OPAQUE_KEY, NULL, 0, 0)
    return key_term(hasher, extra.kind, extra.text.data, extra.text.value, size - 1 - extra.offset)
