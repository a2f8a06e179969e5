# Saves and loads a publisher's blocks as plain columns, independent of the tables' layout.
#
# `SavedBlocks` in indexer/core/snapshot.py describes the columns.

cdef dict COLUMN_TYPES = {
    "hashes": "Q", "prefix_hashes": "Q", "ends": "I", "ages": "H", "copies": "H", "dependents": "Q"
}


cdef dict _lengths(size_t count, size_t pools, size_t triples):
    return dict.fromkeys(COLUMN_TYPES, count) | {"copies": count * pools, "dependents": 3 * triples}


cdef list describe_pools(const Blocks *blocks):
    cdef size_t i
    pools = [<dict>blocks.pools.at[i].facts for i in range(blocks.pools.count)]
    for pool in pools:
        pool.update(pool.pop("shape"))
        pool["kind"] = KIND_NAMES[pool["kind"]]
    return pools


cdef dict save_blocks(const Blocks *blocks):
    lengths = _lengths(blocks.by_hash.used, blocks.pools.count, blocks.dependents.used)
    arrays = {
        field: array.clone(array.array(code), lengths[field], zero=False)
        for field, code in COLUMN_TYPES.items()
    }
    _write(blocks, arrays)
    saved = {field: memoryview(column).cast("B") for field, column in arrays.items()}
    return saved | {"pools": describe_pools(blocks), "has_keys": blocks.pools.has_keys}


cdef inline uint64_t _engine_hash(const Blocks *blocks, uint64_t key) noexcept nogil:
    return unscramble(key) ^ blocks.hasher.text_base


cdef _write(const Blocks *blocks, dict arrays):
    cdef uint64_t[::1] hashes = arrays["hashes"], prefix_hashes = arrays["prefix_hashes"]
    cdef uint64_t[::1] triples = arrays["dependents"]
    cdef uint32_t[::1] ends = arrays["ends"]
    cdef uint16_t[::1] ages = arrays["ages"], copies = arrays["copies"]
    cdef size_t row = 0, triple = 0, i, pool
    cdef const uint64_t *dependent
    cdef Block *block
    with nogil, cython.boundscheck(False):
        for i in range(blocks.by_hash.count):
            block = block_at(blocks, i)
            if block.key:
                hashes[row], prefix_hashes[row] = _engine_hash(blocks, block.key), block.prefix_hash
                ends[row], ages[row] = block.end, blocks.now - block.stamp
                for pool in range(blocks.pools.count):
                    copies[row * blocks.pools.count + pool] = counts(block)[pool]
                row += 1
        for i in range(blocks.dependents.count):
            dependent = row_at(&blocks.dependents, i)
            if dependent[0]:
                triples[triple] = _engine_hash(blocks, unscramble(dependent[0]) - dependent[2])
                triples[triple + 1] = _engine_hash(blocks, dependent[1])
                triples[triple + 2] = dependent[2]
                triple += 3


cdef load_blocks(Blocks *blocks, dict saved):
    """Fill `blocks`, which must be empty and have no pools. After a `ValueError`, clear it."""
    arrays = {field: array.array(code) for field, code in COLUMN_TYPES.items()}
    for field, column in arrays.items():
        column.frombytes(saved[field])
    for pool in saved["pools"]:
        _load_pool(blocks, pool | {"shape": pool | {"kind": KIND_NAMES.index(pool["kind"])}})
    lengths = {field: len(column) for field, column in arrays.items()}
    if lengths != _lengths(lengths["hashes"], blocks.pools.count, lengths["dependents"] // 3):
        raise ValueError("its columns differ in length")
    blocks.pools.has_keys = saved["has_keys"]
    _read(blocks, arrays)


cdef _load_pool(Blocks *blocks, Facts facts):
    cdef size_t count = blocks.pools.count
    if (
        count == MAX_POOLS
        or find_pool(&blocks.pools, facts.group_idx, facts.medium, facts.owner) < count
        or facts.group_idx >= MAX_GROUPS
        or facts.medium >= MEDIA
        or facts.owner >= UNKNOWN_OWNER
        or max(facts.shape.size, facts.part) > MAX_BLOCK_SIZE
        or facts.shape.lookahead > min(facts.shape.margin, <uint32_t>MAX_LOOKAHEAD)
    ):
        raise ValueError(f"its pool {count} is not possible")
    add_pool(blocks, facts.group_idx, facts.medium, facts.owner).facts = facts


cdef _read(Blocks *blocks, dict arrays):
    cdef uint64_t[::1] hashes = arrays["hashes"], prefix_hashes = arrays["prefix_hashes"]
    cdef uint64_t[::1] triples = arrays["dependents"]
    cdef uint32_t[::1] ends = arrays["ends"]
    cdef uint16_t[::1] ages = arrays["ages"], copies = arrays["copies"]
    cdef size_t rows = len(hashes), dependents = len(triples) // 3, row, pool, i
    cdef uint16_t count
    cdef uint32_t votes
    cdef uint64_t key, earlier
    cdef Block *block
    with nogil, cython.boundscheck(False):
        reserve(&blocks.by_hash, rows)
        reserve(&blocks.dependents, dependents)
        for row in range(rows):
            blocks.now = max(blocks.now, ages[row])
        for row in range(rows):
            block = <Block *>insert(&blocks.by_hash, key_of(blocks, hashes[row]))
            link_block(blocks, block, prefix_hashes[row], ends[row])
            blocks.has_unanchored |= block.prefix_hash == UNANCHORED
            for pool in range(blocks.pools.count):
                count = copies[row * blocks.pools.count + pool]
                if count & MAX_COPIES:
                    add_copies(blocks, block, pool, count & MAX_COPIES)
                    counts(block)[pool] |= count & ~MAX_COPIES
                    blocks.has_unseen_stores |= count > MAX_COPIES
                    blocks.pools.at[pool].is_decided |= block.end != 0
            block.stamp = blocks.now - ages[row]
            note_if_evicted(blocks, block)
        for pool in range(blocks.pools.count):  # a layout that many blocks show is hard to overrule
            votes = <uint32_t>min(blocks.pools.at[pool].copies + 1, <uint64_t>MAX_VOTES)
            blocks.pools.at[pool].votes = blocks.pools.at[pool].chunk_votes = votes
        for i in range(0, 3 * dependents, 3):
            key, earlier = key_of(blocks, triples[i]), key_of(blocks, triples[i + 1])
            add_dependent(blocks, triples[i + 2], key, earlier)
