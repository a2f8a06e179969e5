# Learns a publisher's layout from its stores. A pool is one KV-cache group on one medium.
#
# An engine's layout never changes while it runs, so a store that contradicts it is refused. But the
# first store may have been the wrong one, so stores vote: a longer run of like stores overrules
# what was known. Linkable stores, whose prefix is known, decide. Others count only until one comes.

cdef enum:
    MAX_POOLS = 128  # each adds two bytes to every block
    MAX_VOTES = 32
    ODD_END_COST = 8  # the votes that a chunk size loses to a chunk that ends off its multiples
    MAX_MISSED = 32  # batches in a row that a group may be missing from
    MAX_MISSED_IF_CONFIRMED = 256


cdef struct Shape:  # what all of a pool's stores agree on; a field is 0 until one has shown it
    uint32_t size, kind, window
    uint32_t lookahead
    uint32_t margin  # tokens at a prompt's end that are never part of a hit
    bint stands_alone, pinned


cdef struct Facts:  # `Pool` in indexer/core/layout.py explains the fields
    uint32_t group_idx, medium, owner
    Shape shape
    uint32_t part, chunk
    bint size_is_sure, confirmed, lapsed, lists_whole_chunks


cdef struct Prefix:
    bint known
    uint64_t hash
    uint64_t end  # in tokens
    size_t ahead  # tokens past `end` that the hash covers


cdef struct Pool:
    Facts facts
    Shape candidate
    uint32_t votes, candidate_votes, chunk_votes, last_part, batches_missed
    bint is_decided  # by a linkable store
    uint64_t last_batch
    Prefix skipped_end  # the end of the newest run of blocks that were all skipped
    uint64_t salt  # of its keys in `PrefixTable`
    uint64_t copies


cdef struct Pools:
    Pool at[MAX_POOLS]
    size_t count
    bint has_keys  # the publisher has sent an adapter, a salt or an image
    bint sends_all_keys  # on slower media too, as the shared tier does
    uint64_t version  # changes when a pool is added or its facts change


cdef inline size_t find_pool(
    const Pools *pools, uint32_t group, uint32_t medium, uint32_t owner
) noexcept nogil:
    """Return the pool's number, or `pools.count` if there is no such pool yet."""
    cdef const Facts *facts
    cdef size_t i
    for i in range(pools.count):
        facts = &pools.at[i].facts
        if facts.group_idx == group and facts.medium == medium and facts.owner == owner:
            return i
    return pools.count


cdef inline size_t pool_of(const Pools *pools, const Event *event) noexcept nogil:
    return find_pool(pools, event.group, event.medium, event.owner)


cdef inline size_t gpu_groups(const Pools *pools) noexcept nogil:
    cdef size_t i, groups = 0
    for i in range(pools.count):
        groups += pools.at[i].facts.medium == GPU
    return groups


cdef inline bint is_sparse(uint32_t kind) noexcept nogil:
    return kind in (WINDOWED, WINDOWED_MLA, CHUNKED_LOCAL, MAMBA)


cdef inline bint skips_blocks(const Pool *pool) noexcept nogil:
    return is_sparse(pool.facts.shape.kind)


cdef inline bint all_skip_blocks(const Pools *pools) noexcept nogil:
    cdef size_t i
    for i in range(pools.count):
        if pools.at[i].facts.medium == GPU and not skips_blocks(&pools.at[i]):
            return False
    return True


cdef inline bint has_other_block_size(const Pools *pools, size_t size) noexcept nogil:
    cdef size_t i
    for i in range(pools.count):
        if pools.at[i].facts.medium == GPU and pools.at[i].facts.shape.size != size:
            return True
    return False


cdef inline bint learn_from_store(
    Pools *pools, Pool *pool, const Event *event, bint is_linkable
) noexcept nogil:
    """Update the pool's facts from a store. Return False if the store contradicts them."""
    cdef Facts before = pool.facts
    cdef Shape shape = _fill_blanks(pool, event)
    cdef bint one_block = event.hashes.count == 1 == blocks_spanned(event)
    cdef uint32_t weight = _weight(pool, event, one_block)
    cdef bint fits = (
        weight > 0
        and (one_block or not pool.facts.size_is_sure)
        and event.medium == GPU
        and gpu_groups(pools) > 1
        and _learn_partial_block(pool, shape, one_block, is_linkable)
    ) or _vote(pool, shape, _votes_for(pool, weight, is_linkable))
    if fits:
        pool.facts.size_is_sure |= event.tokens.count > 0 and weight == 2
        pool.facts.lists_whole_chunks |= event.tokens.count > 0 and event.kind != NO_KIND
        pools.has_keys |= event.has_lora_id or event.extras.count + event.lora_name.value > 0
    else:
        pool.facts = before
    pools.version += memcmp(&before, &pool.facts, sizeof(Facts)) != 0
    return fits or event.medium != GPU  # off the GPU, a prompt's last chunk may be short


cdef inline uint32_t _weight(const Pool *pool, const Event *event, bint one_block) noexcept nogil:
    """Return how much a store shows of the layout. A single block may be partial or short."""
    if not (event.hashes.count or is_sparse(event.kind)):
        return 0
    if event.medium != GPU and 0 < event.block_size < pool.facts.shape.size:
        return pool.facts.shape.size % event.block_size == 0
    return 1 if one_block else 2


cdef inline uint32_t _votes_for(Pool *pool, uint32_t weight, bint is_linkable) noexcept nogil:
    """Return the store's votes. The first linkable store cancels all earlier votes."""
    if not is_linkable:
        return weight if not pool.votes or (weight > 1 and not pool.is_decided) else 0
    if weight and not pool.is_decided:
        pool.is_decided, pool.votes, pool.candidate_votes = True, 0, 0
    return weight


cdef inline Shape _fill_blanks(Pool *pool, const Event *event) noexcept nogil:
    """Return the shape that the event shows. It and the known shape fill each other's blanks."""
    cdef Shape *known = &pool.facts.shape
    cdef Shape shape = known[0]
    shape.stands_alone, shape.pinned = stands_alone(event), event.pinned
    if event.tokens.count and (event.medium == GPU or stands_alone(event)):
        shape.size = event.block_size
    if event.kind != NO_KIND:
        shape.kind, shape.window = event.kind, event.window or shape.window
    if event.tokens.count and event.hashes.count:
        shape.lookahead, shape.margin = event.lookahead, max(event.lookahead, 1u) + event.paired
    known.size = known.size or shape.size
    # All GPU stores give their kind or none does, so a late kind may only confirm full attention.
    if known.kind or event.medium != GPU or not is_sparse(shape.kind):
        known.kind, known.window = known.kind or shape.kind, known.window or shape.window
    if not known.margin:
        known.lookahead, known.margin = shape.lookahead, shape.margin
    if not pool.votes:
        known[0] = shape
    return shape


cdef inline bint _learn_partial_block(
    Pool *pool, Shape shape, bint one_block, bint is_linkable
) noexcept nogil:
    """Return whether a second block size is due to partial blocks, which may come first."""
    cdef Facts *facts = &pool.facts
    cdef uint32_t size = facts.shape.size, other = shape.size
    shape.size = size
    if other == size or memcmp(&shape, &facts.shape, sizeof(Shape)):
        return False
    if one_block and size % other == 0:
        if is_linkable and not (pool.is_decided or facts.confirmed):
            return False  # only unlinkable stores have shown larger blocks
        if other == pool.last_part or not facts.part:
            facts.part = other
        pool.last_part = other
        return True
    if other % size == 0 and not facts.size_is_sure and (is_linkable or not pool.is_decided):
        facts.part, facts.shape.size, pool.votes = facts.part or size, other, 1
        pool.is_decided = is_linkable
        return True
    return False


cdef inline bint _vote(Pool *pool, Shape shape, uint32_t weight) noexcept nogil:
    cdef bint differs = memcmp(&shape, &pool.facts.shape, sizeof(Shape)) != 0
    if not weight:
        return not differs
    if differs:
        if memcmp(&shape, &pool.candidate, sizeof(Shape)):
            pool.candidate, pool.candidate_votes = shape, 0
        pool.candidate_votes += weight
        if pool.candidate_votes <= pool.votes:
            return False
        pool.facts.shape, pool.facts.part, pool.facts.size_is_sure = shape, 0, False
        pool.votes = 0
    pool.votes, pool.candidate_votes = min(pool.votes + weight, <uint32_t>MAX_VOTES), 0
    return True


cdef inline void review_groups(Pools *pools, Batch *batch, uint64_t number) noexcept nogil:
    """Mark groups as confirmed or lapsed. A real group stores every range that the others do."""
    cdef Pool *pool
    cdef bint confirmed, lapsed
    cdef size_t least, i
    for i in range(pools.count if gpu_groups(pools) > 1 else 0):
        pool = &pools.at[i]
        if pool.facts.medium != GPU:
            continue
        confirmed, lapsed = pool.facts.confirmed, False
        if pool.last_batch == number:
            pool.batches_missed = 0
            confirmed = confirmed or _shares_a_range(batch, pool)
        else:
            least = pool.facts.shape.size if confirmed else 1  # to reach one of its boundaries
            pool.batches_missed += 0 < _longest_gpu_store(batch) >= least
            lapsed = pool.facts.lapsed or pool.batches_missed >= (
                <uint32_t>MAX_MISSED_IF_CONFIRMED if confirmed else <uint32_t>MAX_MISSED
            )
        pools.version += confirmed != pool.facts.confirmed or lapsed != pool.facts.lapsed
        pool.facts.confirmed, pool.facts.lapsed = confirmed, lapsed


cdef inline size_t _longest_gpu_store(Batch *batch) noexcept nogil:
    cdef size_t i, longest = 0
    for i in range(batch.events.count):
        if event_at(batch, i).type == STORED and event_at(batch, i).medium == GPU:
            longest = max(longest, event_at(batch, i).tokens.count)
    return longest


cdef inline bint _shares_a_range(Batch *batch, const Pool *pool) noexcept nogil:
    """Whether the group's first store in the batch starts where another group's does."""
    cdef uint32_t group = pool.facts.group_idx
    cdef const Event *own = NULL
    cdef const Event *other
    cdef const uint32_t *tokens = <uint32_t *>batch.tokens.items
    cdef size_t i
    for i in range(batch.events.count - 1, -1, -1):
        other = event_at(batch, i)
        if other.type == STORED and other.group == group and other.tokens.count:
            own = other
    for i in range(batch.events.count if own else 0):
        other = event_at(batch, i)
        if other.type != STORED or other.group == group or not other.tokens.count:
            continue
        if other.parent == own.parent and tokens[other.tokens.first] == tokens[own.tokens.first]:
            return True
    return False


cdef inline bint shows_whole_blocks(
    Batch *batch, const Pool *pool, const Event *first
) noexcept nogil:
    """Whether a group's first store in a batch shows that earlier ones were partial blocks.

    After a late start its parent is unknown, as a bogus store's is. But other groups store it too.
    """
    return (
        pool.is_decided
        and not pool.facts.size_is_sure
        and first.block_size > pool.facts.shape.size
        and _shares_a_range(batch, pool)
    )


cdef inline void learn_chunk_end(Pools *pools, Pool *pool, uint32_t end) noexcept nogil:
    """Learn the offload chunk size, which is not sent: whole chunks end on its multiples."""
    cdef uint32_t chunk = pool.facts.chunk
    if pool.facts.medium == GPU or not end:
        return
    if chunk and end % chunk == 0:
        pool.chunk_votes = min(pool.chunk_votes + 1, <uint32_t>MAX_VOTES)
        return
    cdef size_t gpu = find_pool(pools, pool.facts.group_idx, GPU, 0)
    if gpu < pools.count and end % max(pools.at[gpu].facts.shape.size, <uint32_t>1):
        return
    if pool.chunk_votes >= MAX_VOTES // 2:
        pool.chunk_votes -= ODD_END_COST
    else:
        pool.facts.chunk = <uint32_t>gcd(chunk, end)
        pools.version += 1
