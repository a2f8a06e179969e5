# Invalidates the blocks that an engine's `cached_tokens` has shown not to be cached.


cdef invalidate_blocks(Blocks *blocks, ranges, int64_t clock):
    """Drop the blocks that the engine did not have, although the index counted them then.

    A range is (prompt, unit, lookahead, first, last, since): the blocks that end after `first`
    tokens and up to `last`, as they were when the writer's `clock` read `since`.
    """
    cdef Table suspects  # prefix hash to the stamp at `since`, and `first`
    cdef uint64_t *suspect
    cdef size_t unit, lookahead, first, last
    cdef int64_t since
    make_table(&suspects, 0, 3)
    try:
        for prompt, unit, lookahead, first, last, since in ranges:
            hashes = prefix_hashes_of(blocks.hasher, prompt, unit, lookahead)
            for prefix_hash in hashes[first // unit:last // unit]:
                reserve(&suspects, 1)
                suspect = insert(&suspects, as_key(prefix_hash))
                suspect[1], suspect[2] = max(blocks.now - (clock - since), 0), first
        with nogil:
            _drop_suspects(blocks, &suspects)
    finally:
        free_table(&suspects)


cdef int _drop_suspects(Blocks *blocks, const Table *suspects) except -1 nogil:
    cdef const uint64_t *suspect
    cdef Block *block
    cdef size_t i, pool
    for i in range(blocks.by_hash.count):
        block = block_at(blocks, i)
        suspect = find(suspects, as_key(block.prefix_hash)) if block.end else NULL
        for pool in range(blocks.pools.count if suspect and suspect[0] else 0):
            if block.stamp > suspect[1]:
                _keep_the_new_copy(blocks, block, pool)
            elif _is_refuted(blocks, &blocks.pools.at[pool], block.end - suspect[2]):
                release(blocks, block, pool, MAX_COPIES)
    return 0


cdef bint _is_refuted(const Blocks *blocks, const Pool *pool, size_t past_hit) noexcept nogil:
    """Off the GPU only the first missing chunk is refuted: later ones are not announced again."""
    if pool.facts.medium == GPU or all_skip_blocks(&blocks.pools):
        return True
    return past_hit <= max(pool.facts.chunk, pool.facts.shape.size)


cdef int _keep_the_new_copy(Blocks *blocks, Block *block, size_t pool) except -1 nogil:
    """Keep one copy of a block that was stored since the request: that one is real.

    But a hybrid model's full group stores a second copy whenever another group was the one to miss.
    """
    cdef const Pool *own = &blocks.pools.at[pool]
    cdef uint32_t copies = counts(block)[pool] & MAX_COPIES
    if own.facts.medium == GPU and copies > 1:
        if skips_blocks(own) or gpu_groups(&blocks.pools) == 1:
            release(blocks, block, pool, copies - 1)
    return 0
