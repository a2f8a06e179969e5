# Lists the prefixes that batches store, for `kvfold report`. A gateway never asks for them.


cdef size_t _listed_pool(const Pools *pools) noexcept nogil:
    """Return the first GPU pool that keeps every block, or else the first, or `pools.count`."""
    cdef size_t i, first = pools.count
    for i in range(pools.count):
        if pools.at[i].facts.medium == GPU:
            if not skips_blocks(&pools.at[i]):
                return i
            first = min(first, i)
    return first


cdef int keep_stores(Blocks *blocks, Batch *batch, Vector *stores) except -1 nogil:
    """Add the prefix hashes of the whole blocks that the batch has stored in that pool."""
    cdef size_t number = _listed_pool(&blocks.pools), i, j
    cdef const Event *event
    cdef const Block *block
    for i in range(batch.events.count if number < blocks.pools.count else 0):
        event = event_at(batch, i)
        if event.type != STORED or pool_of(&blocks.pools, event) != number:
            continue
        if event.block_size == blocks.pools.at[number].facts.shape.size:
            for j in range(event.hashes.count):
                block = find_block(blocks, hashes_of(batch, event)[j])
                if block.end:
                    (<uint64_t *>append(stores, 1, sizeof(uint64_t)))[0] = block.prefix_hash
    return 0


cdef tuple take_stores(Blocks *blocks, Vector *stores):
    cdef size_t number = _listed_pool(&blocks.pools)
    hashes = array.array("Q", (<char *>stores.items)[:stores.count * sizeof(uint64_t)])
    stores.count = 0
    if number == blocks.pools.count:
        return hashes, 0, 0
    return hashes, blocks.pools.at[number].facts.shape.size, blocks.pools.at[number].copies
