# Assumes that blocks are cached when a request has reused them, although their stores were missed.
#
# Their engine hashes are unknown, so their removals will not be recognized. vLLM evicts a prefix
# from its end, so they are kept as long as their first known block: the first after them whose hash
# is known. An assumed block's key is its prefix hash, and it counts a copy for each direct child.
#
# With no known block they are unanchored, and depend on a placeholder. That is dropped as soon as
# eviction reaches any known block, since those were used at about the same time.


cdef assume_blocks(Blocks *blocks, known_key, prompt, uint32_t group, size_t start, size_t stop):
    """Count the prompt's blocks between these token positions as cached in the group.

    `known_key` is the key of the last of them, or None if its engine hash is not known either.
    """
    cdef size_t pool = find_pool(&blocks.pools, group, GPU, ENGINE), j
    if pool == blocks.pools.count or not blocks.pools.at[pool].facts.shape.size:
        return
    cdef Shape shape = blocks.pools.at[pool].facts.shape
    cdef size_t size = shape.size, count = stop // size
    hashes = prefix_hashes_of(blocks.hasher, prompt, size, shape.lookahead)
    if not 0 < count <= <size_t>len(hashes):
        return
    reserve(&blocks.by_hash, count + 1)
    reserve(&blocks.dependents, count + 1)
    cdef uint64_t later = key_of(blocks, hashes[count - 1] + 1) if known_key is None else known_key
    if known_key is None:
        (<Block *>insert(&blocks.by_hash, later)).prefix_hash = UNANCHORED
        blocks.has_unanchored = True
    elif find_block(blocks, later).prefix_hash != hashes[count - 1]:
        return
    if not counts(find_block(blocks, later))[pool]:
        add_copies(blocks, find_block(blocks, later), pool, 1)
        counts(find_block(blocks, later))[pool] |= STORE_UNSEEN
        blocks.has_unseen_stores = True
    for j in range(count - (known_key is not None), start // size, -1):
        later = _assume_block(blocks, pool, later, hashes[j - 1], j * size)


cdef list find_known_blocks(const Blocks *blocks, prompts, size_t lookahead):
    """Return for each (prompt, length) the key of a GPU block that ends there, or None."""
    cdef Table wanted
    cdef uint64_t *row
    cdef Block *block
    cdef size_t i
    hashes = [
        next(iter(prefix_hashes_of(blocks.hasher, prompt, length, lookahead)), 0)
        for prompt, length in prompts
    ]
    make_table(&wanted, len(hashes), 2)
    try:
        for prefix_hash in hashes:
            insert(&wanted, as_key(prefix_hash))
        with nogil:  # one scan serves all the prompts
            for i in range(blocks.by_hash.count):
                block = block_at(blocks, i)
                row = find(&wanted, as_key(block.prefix_hash))
                if row[0] and block.end and block.key != key_of(blocks, block.prefix_hash):
                    row[1] = block.key if is_cached(blocks, block, on_gpu=True) else row[1]
        return [find(&wanted, as_key(prefix_hash))[1] or None for prefix_hash in hashes]
    finally:
        free_table(&wanted)


cdef int drop_unanchored(Blocks *blocks) except -1 nogil:
    cdef Block *block
    cdef size_t i
    for i in range(blocks.by_hash.count):
        block = block_at(blocks, i)
        if block.prefix_hash == UNANCHORED and not block.end:
            release_all(blocks, block)
    blocks.has_unanchored = False
    return 0


cdef uint64_t _assume_block(
    Blocks *blocks, size_t pool, uint64_t later, uint64_t prefix_hash, size_t end
) except 0:
    """Assume one block, if it is missing. Return the key that its parent is to depend on."""
    cdef uint64_t key = key_of(blocks, prefix_hash)
    cdef bint assumed = counts(find_block(blocks, key))[pool] != 0
    cdef uint64_t kept = find(&blocks.dependents, dependent_key(later, pool))[1]
    if assumed and kept:
        return key
    if not assumed and pool_has(blocks, pool, prefix_hash):
        return later
    cdef Block *block = <Block *>insert(&blocks.by_hash, key)
    link_block(blocks, block, prefix_hash, end)
    add_copies(blocks, block, pool, 1)
    add_dependent(blocks, pool, later, key)
    if kept:  # an earlier block, and this one has gone missing between the two
        add_dependent(blocks, pool, key, kept)
    return key


cdef void add_dependent(Blocks *blocks, size_t pool, uint64_t key, uint64_t earlier) noexcept nogil:
    cdef uint64_t *dependent = insert(&blocks.dependents, dependent_key(key, pool))
    dependent[1], dependent[2] = earlier, pool
