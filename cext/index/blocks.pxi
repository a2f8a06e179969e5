# One publisher's blocks: for each engine hash, its prefix hash and its copies in each pool.
#
# Invariant: after `flush_changes`, the pod's bit in `PrefixTable` is set for exactly the linked
# blocks (those with a prefix hash) that have a copy in that pool.

cdef enum:
    USUAL_CHANGES = 1024  # the room that `changes` keeps between batches
    COUNTS_OFFSET = 22  # bytes in a `Block` before its counts
    MAX_COPIES = 0x7fff  # a count's top bit is one of these two flags:
    PREDATES_RESET = 0x8000  # off the GPU: a reset may have dropped this copy
    STORE_UNSEEN = 0x8000  # on the GPU: a first known block whose store was missed; see assume.pxi
    UNANCHORED = 1  # as the `prefix_hash` of a block with no `end`; see assume.pxi


cdef struct Block:  # followed by one uint16_t count of copies for each pool
    uint64_t key
    uint64_t prefix_hash  # covers the prefix and its lookahead
    uint32_t end  # the prefix's length in tokens; 0 until the block is linked
    uint16_t stamp  # `now`, when it was last stored


cdef struct Blocks:
    PyObject *prefix_table  # the `IndexWriter` owns the reference
    const Hasher *hasher
    size_t slot  # the pod's number among its model's pods
    Table by_hash
    Pools pools
    Table dependents  # (key, pool) to the key of the assumed block before it, and the pool
    Table parents  # key to the key of the block before it; see cap.pxi
    Vector changes  # not yet applied to the prefix table
    Vector evicted  # keys of blocks that have no copy left, oldest first
    uint16_t now
    bint has_unanchored, has_unseen_stores


cdef inline uint64_t key_of(const Blocks *blocks, uint64_t engine_hash) noexcept nogil:
    return as_key(engine_hash ^ blocks.hasher.text_base)


cdef inline uint64_t dependent_key(uint64_t key, size_t pool) noexcept nogil:
    return as_key(key + pool)


cdef inline Block *find_block(const Blocks *blocks, uint64_t key) noexcept nogil:
    """Return the key's block, or else a block of all zeros, which must not be changed."""
    return <Block *>find(&blocks.by_hash, key)


cdef inline Block *block_at(const Blocks *blocks, size_t number) noexcept nogil:
    return <Block *>row_at(&blocks.by_hash, number)


cdef inline uint16_t *counts(Block *block) noexcept nogil:
    return <uint16_t *>(<char *>block + COUNTS_OFFSET)


cdef inline size_t stride_for(size_t pools) noexcept nogil:
    return (COUNTS_OFFSET + pools * sizeof(uint16_t) + 7) // 8


cdef inline Pool *add_pool(
    Blocks *blocks, uint32_t group, uint32_t medium, uint32_t owner
) except NULL nogil:
    cdef Pool *pool = &blocks.pools.at[blocks.pools.count]
    if stride_for(blocks.pools.count + 1) > blocks.by_hash.stride:
        rebuild(&blocks.by_hash, blocks.by_hash.used, stride_for(blocks.pools.count + 1))
    memset(pool, 0, sizeof(Pool))
    pool.facts.group_idx, pool.facts.medium, pool.facts.owner = group, medium, owner
    pool.salt = pool_salt(blocks.hasher, blocks.slot // PODS_PER_WORD, group, medium)
    blocks.pools.count += 1
    blocks.pools.version += 1
    return pool


cdef inline bint is_cached(const Blocks *blocks, Block *block, bint on_gpu=False) noexcept nogil:
    cdef size_t i
    for i in range(blocks.pools.count):
        if counts(block)[i] and not (on_gpu and blocks.pools.at[i].facts.medium != GPU):
            return True
    return False


cdef inline bint pool_has(const Blocks *blocks, size_t pool, uint64_t prefix_hash) noexcept nogil:
    """Whether the prefix table shows that the pod has this prefix in the pool."""
    cdef uint64_t salt = blocks.pools.at[pool].salt
    return (<PrefixTable>blocks.prefix_table).has(prefix_hash, salt, blocks.slot)


cdef inline bint gpu_has(const Blocks *blocks, uint64_t prefix_hash) noexcept nogil:
    cdef size_t i
    for i in range(blocks.pools.count):
        if blocks.pools.at[i].facts.medium == GPU and pool_has(blocks, i, prefix_hash):
            return True
    return False


cdef inline void confirm_groups_of(Blocks *blocks, Block *block) noexcept nogil:
    """Confirm the groups that have this block, if several do: a bogus group would not."""
    cdef size_t i, groups = 0
    for i in range(blocks.pools.count):
        groups += counts(block)[i] != 0 and blocks.pools.at[i].facts.medium == GPU
    for i in range(blocks.pools.count if groups > 1 else 0):
        if counts(block)[i] and not blocks.pools.at[i].facts.confirmed:
            blocks.pools.at[i].facts.confirmed = True
            blocks.pools.version += 1


cdef inline int link_block(
    Blocks *blocks, Block *block, uint64_t prefix_hash, uint64_t end
) except -1 nogil:
    """Give a block its prefix hash, and move any copies that it has to that prefix."""
    cdef Pool *pool
    cdef size_t i
    if end > UINT32_MAX or (block.end and block.prefix_hash == prefix_hash):
        return 0
    cdef Block linked = Block(block.key, prefix_hash, <uint32_t>end, 0)
    for i in range(blocks.pools.count):
        pool = &blocks.pools.at[i]
        if counts(block)[i]:
            _queue_change(blocks, block, pool, False)
            _queue_change(blocks, &linked, pool, True)
            if not pool.facts.lists_whole_chunks:
                learn_chunk_end(&blocks.pools, pool, linked.end)
    block.prefix_hash, block.end = linked.prefix_hash, linked.end
    return 0


cdef inline int add_copies(
    Blocks *blocks, Block *block, size_t pool, uint16_t copies
) except -1 nogil:
    """Count more copies. Past `MAX_COPIES` a block seems evicted too early, which is safe."""
    cdef uint16_t before = counts(block)[pool] & MAX_COPIES
    copies = min(copies, <uint16_t>(MAX_COPIES - before))
    if copies and not before:
        _queue_change(blocks, block, &blocks.pools.at[pool], True)
    counts(block)[pool] = before + copies
    blocks.pools.at[pool].copies += copies
    block.stamp = blocks.now
    return 0


cdef inline int release(Blocks *blocks, Block *block, size_t pool, uint16_t copies) except -1 nogil:
    """Remove up to so many copies. An assumed block goes with the last block that follows it."""
    cdef uint64_t *dependent
    while counts(block)[pool]:
        copies = min(copies, <uint16_t>(counts(block)[pool] & MAX_COPIES))
        counts(block)[pool] -= copies
        blocks.pools.at[pool].copies -= copies
        if counts(block)[pool] & MAX_COPIES:
            break
        counts(block)[pool] = 0
        _queue_change(blocks, block, &blocks.pools.at[pool], False)
        note_if_evicted(blocks, block)
        if blocks.has_unseen_stores and not skips_blocks(&blocks.pools.at[pool]):
            _release_unseen(blocks, block, pool)
        if blocks.dependents.used:
            dependent = find(&blocks.dependents, dependent_key(block.key, pool))
            if dependent[0]:
                block, copies = find_block(blocks, dependent[1]), 1
                erase(&blocks.dependents, dependent)
    return 0


cdef int release_all(Blocks *blocks, Block *block) except -1 nogil:
    cdef size_t pool
    for pool in range(blocks.pools.count):
        release(blocks, block, pool, MAX_COPIES)
    return 0


cdef inline int _release_unseen(Blocks *blocks, Block *block, size_t full) except -1 nogil:
    """Drop a window's unseen copy with the full group's. It may be gone, and is no use alone."""
    cdef Pool *pool
    cdef size_t i
    for i in range(blocks.pools.count if blocks.pools.at[full].facts.medium == GPU else 0):
        pool = &blocks.pools.at[i]
        if counts(block)[i] & STORE_UNSEEN and pool.facts.medium == GPU and skips_blocks(pool):
            release(blocks, block, i, MAX_COPIES)
    return 0


cdef inline int note_if_evicted(Blocks *blocks, Block *block) except -1 nogil:
    if not is_cached(blocks, block):
        (<uint64_t *>append(&blocks.evicted, 1, sizeof(uint64_t)))[0] = block.key
    return 0


cdef inline int empty_pool(Blocks *blocks, size_t pool, uint16_t flags=0) except -1 nogil:
    """Release every copy in the pool whose count has these flags."""
    cdef size_t i
    for i in range(blocks.by_hash.count if blocks.pools.at[pool].copies else 0):
        if counts(block_at(blocks, i))[pool] & flags == flags:
            release(blocks, block_at(blocks, i), pool, MAX_COPIES)
    return 0


cdef inline int _queue_change(
    Blocks *blocks, const Block *block, const Pool *pool, bint cached
) except -1 nogil:
    if block.end:
        (<BitChange *>append(&blocks.changes, 1, sizeof(BitChange)))[0] = BitChange(
            prefix_key(block.prefix_hash, pool.salt), pool.salt % SHARDS, cached
        )
    return 0


cdef inline int flush_changes(Blocks *blocks) except -1 nogil:
    cdef size_t count = blocks.changes.count
    blocks.changes.count = 0
    (<PrefixTable>blocks.prefix_table).apply(<BitChange *>blocks.changes.items, count, blocks.slot)
    if blocks.changes.capacity > USUAL_CHANGES:
        set_capacity(&blocks.changes, USUAL_CHANGES, sizeof(BitChange))
    return 0


cdef inline void tick(Blocks *blocks) noexcept nogil:
    """Advance `now`. When stamps run out, halve them all, which keeps their order."""
    cdef size_t i
    if blocks.now == UINT16_MAX:
        blocks.now //= 2
        for i in range(blocks.by_hash.count):
            block_at(blocks, i).stamp //= 2
    blocks.now += 1


cdef inline int forget_evicted(Blocks *blocks, size_t keep) except -1 nogil:
    cdef uint64_t *keys = <uint64_t *>blocks.evicted.items
    cdef size_t count = blocks.evicted.count - keep, i
    cdef Block *block
    for i in range(count):
        if i + 16 < count:
            prefetch_key(&blocks.by_hash, keys[i + 16])
        block = <Block *>find_backwards(&blocks.by_hash, keys[i])
        if block.key and not is_cached(blocks, block):
            erase(&blocks.by_hash, <uint64_t *>block)
            if blocks.parents.used and find_backwards(&blocks.parents, keys[i])[0]:
                erase(&blocks.parents, row_at(&blocks.parents, blocks.parents.last))
    if keep:
        memmove(keys, keys + count, keep * sizeof(uint64_t))
    blocks.evicted.count = keep
    set_capacity(&blocks.evicted, 3 * keep + 1, sizeof(uint64_t))
    shrink_if_sparse(&blocks.dependents)
    shrink_if_sparse(&blocks.parents)
    return shrink_if_sparse(&blocks.by_hash)
