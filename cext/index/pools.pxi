# A publisher's layout, as learned from its stores. A lane is one group on one medium.
#
# An engine's layout never changes while it runs, so a store that contradicts it is refused. But the
# first store may have been the absurd one: a longer run of like stores overrules what was known.
# Stores that can be placed decide. Those of an unknown parent only stand in until one has come.

cdef enum:
    MAX_LANES = 128  # each adds two bytes to every entry
    MAX_VOTES = 32
    ODD_END_COST = 8  # in votes
    PATIENCE = 32  # batches in a row that a group may be missing from
    PATIENCE_ONCE_CONFIRMED = 256


cdef struct Shape:  # what all of a lane's stores say alike; 0 until one has said it
    uint32_t size, kind, window
    uint32_t lookahead
    uint32_t margin  # tokens at a prompt's end that are never part of a hit
    bint stands_alone, pinned


cdef struct Facts:  # indexer.layout.Lane says what they mean
    uint32_t group_idx, medium, owner
    Shape shape
    uint32_t part, chunk
    bint size_is_sure, confirmed, lapsed, lists_whole_chunks


cdef struct Prefix:
    bint known
    uint64_t name
    uint64_t end  # in tokens
    size_t ahead  # tokens past `end` that the name covers


cdef struct Lane:
    Facts facts
    Shape rival
    uint32_t votes, rival_votes, chunk_votes, last_part, batches_missed
    bint is_decided  # by a store that could be placed
    uint64_t last_batch
    Prefix tip  # the end of the newest run of blocks that were all skipped
    uint64_t salt  # of its keys in `PrefixTable`
    uint64_t copies


cdef struct Lanes:
    Lane at[MAX_LANES]
    size_t count
    bint has_keys  # the publisher has sent an adapter, a salt or an image
    bint tells_keys  # on slower media too, as kvfold's own tier does
    uint64_t version  # changes when a lane is added or its facts change


cdef inline size_t find_lane(
    const Lanes *lanes, uint32_t group, uint32_t medium, uint32_t owner
) noexcept nogil:
    """The lane's number, or `count` if there is none yet."""
    cdef const Facts *facts
    cdef size_t i
    for i in range(lanes.count):
        facts = &lanes.at[i].facts
        if facts.group_idx == group and facts.medium == medium and facts.owner == owner:
            return i
    return lanes.count


cdef inline size_t lane_of(const Lanes *lanes, const Event *event) noexcept nogil:
    return find_lane(lanes, event.group, event.medium, event.owner)


cdef inline size_t gpu_groups(const Lanes *lanes) noexcept nogil:
    cdef size_t i, groups = 0
    for i in range(lanes.count):
        groups += lanes.at[i].facts.medium == GPU
    return groups


cdef inline bint is_sparse(uint32_t kind) noexcept nogil:
    return kind in (WINDOWED, WINDOWED_MLA, CHUNKED_LOCAL, MAMBA)


cdef inline bint skips_blocks(const Lane *lane) noexcept nogil:
    return is_sparse(lane.facts.shape.kind)


cdef inline bint all_skip_blocks(const Lanes *lanes) noexcept nogil:
    cdef size_t i
    for i in range(lanes.count):
        if lanes.at[i].facts.medium == GPU and not skips_blocks(&lanes.at[i]):
            return False
    return True


cdef inline bint has_other_block_size(const Lanes *lanes, size_t size) noexcept nogil:
    cdef size_t i
    for i in range(lanes.count):
        if lanes.at[i].facts.medium == GPU and lanes.at[i].facts.shape.size != size:
            return True
    return False


cdef inline bint learn_from_store(
    Lanes *lanes, Lane *lane, const Event *event, bint is_placed
) noexcept nogil:
    """False if the event contradicts what is known."""
    cdef Facts before = lane.facts
    cdef Shape said = _fill_blanks(lane, event)
    cdef bint one_block = event.hashes.count == 1 == blocks_spanned(event)
    cdef uint32_t weight = _weight(lane, event, one_block)
    cdef bint fits = (
        weight > 0
        and (one_block or not lane.facts.size_is_sure)
        and event.medium == GPU
        and gpu_groups(lanes) > 1
        and _learn_partial_block(lane, said, one_block, is_placed)
    ) or _vote(lane, said, _say(lane, weight, is_placed))
    if fits:
        lane.facts.size_is_sure |= event.tokens.count > 0 and weight == 2
        lane.facts.lists_whole_chunks |= event.tokens.count > 0 and event.kind != NO_KIND
        lanes.has_keys |= event.has_lora_id or event.marks.count + event.lora_name.value > 0
    else:
        lane.facts = before
    lanes.version += memcmp(&before, &lane.facts, sizeof(Facts)) != 0
    return fits or event.medium != GPU  # there, a prompt's last chunk may be short


cdef inline uint32_t _weight(const Lane *lane, const Event *event, bint one_block) noexcept nogil:
    """What its word on the layout is worth. One block may be a part of one, or a short chunk."""
    if not (event.hashes.count or is_sparse(event.kind)):
        return 0
    if event.medium != GPU and 0 < event.block_size < lane.facts.shape.size:
        return lane.facts.shape.size % event.block_size == 0
    return 1 if one_block else 2


cdef inline uint32_t _say(Lane *lane, uint32_t weight, bint is_placed) noexcept nogil:
    """Its votes. The first store that can be placed voids those before it."""
    if not is_placed:
        return weight if not lane.votes or (weight > 1 and not lane.is_decided) else 0
    if weight and not lane.is_decided:
        lane.is_decided, lane.votes, lane.rival_votes = True, 0, 0
    return weight


cdef inline Shape _fill_blanks(Lane *lane, const Event *event) noexcept nogil:
    """What the event says, completed by what is known, which it completes in turn."""
    cdef Shape *known = &lane.facts.shape
    cdef Shape said = known[0]
    said.stands_alone, said.pinned = stands_alone(event), event.pinned
    if event.tokens.count and (event.medium == GPU or stands_alone(event)):
        said.size = event.block_size
    if event.kind != NO_KIND:
        said.kind, said.window = event.kind, event.window or said.window
    if event.tokens.count and event.hashes.count:
        said.lookahead, said.margin = event.lookahead, max(event.lookahead, 1u) + event.paired
    known.size = known.size or said.size
    # A GPU's stores all say their kind or none does, so a late one may only confirm full attention.
    if known.kind or event.medium != GPU or not is_sparse(said.kind):
        known.kind, known.window = known.kind or said.kind, known.window or said.window
    if not known.margin:
        known.lookahead, known.margin = said.lookahead, said.margin
    if not lane.votes:
        known[0] = said
    return said


cdef inline bint _learn_partial_block(
    Lane *lane, Shape said, bint one_block, bint is_placed
) noexcept nogil:
    """A partial block is a store of one smaller block. It may come before any whole one."""
    cdef Facts *facts = &lane.facts
    cdef uint32_t size = facts.shape.size, other = said.size
    said.size = size
    if other == size or memcmp(&said, &facts.shape, sizeof(Shape)):
        return False
    if one_block and size % other == 0:
        if is_placed and not (lane.is_decided or facts.confirmed):
            return False  # only strays have told of larger blocks
        if other == lane.last_part or not facts.part:
            facts.part = other
        lane.last_part = other
        return True
    if other % size == 0 and not facts.size_is_sure and (is_placed or not lane.is_decided):
        facts.part, facts.shape.size, lane.votes = facts.part or size, other, 1
        lane.is_decided = is_placed
        return True
    return False


cdef inline bint _vote(Lane *lane, Shape said, uint32_t weight) noexcept nogil:
    cdef bint differs = memcmp(&said, &lane.facts.shape, sizeof(Shape)) != 0
    if not weight:
        return not differs
    if differs:
        if memcmp(&said, &lane.rival, sizeof(Shape)):
            lane.rival, lane.rival_votes = said, 0
        lane.rival_votes += weight
        if lane.rival_votes <= lane.votes:
            return False
        lane.facts.shape, lane.facts.part, lane.facts.size_is_sure = said, 0, False
        lane.votes = 0
    lane.votes, lane.rival_votes = min(lane.votes + weight, <uint32_t>MAX_VOTES), 0
    return True


cdef inline void review_groups(Lanes *lanes, Batch *batch, uint64_t number) noexcept nogil:
    """A real group announces every range that the others do; one made by an odd event does not."""
    cdef Lane *lane
    cdef bint confirmed, lapsed
    cdef size_t least, i
    for i in range(lanes.count if gpu_groups(lanes) > 1 else 0):
        lane = &lanes.at[i]
        if lane.facts.medium != GPU:
            continue
        confirmed, lapsed = lane.facts.confirmed, False
        if lane.last_batch == number:
            lane.batches_missed = 0
            confirmed = confirmed or _shares_a_range(batch, lane)
        else:
            least = lane.facts.shape.size if confirmed else 1  # to reach one of its boundaries
            lane.batches_missed += 0 < _longest_gpu_store(batch) >= least
            lapsed = lane.facts.lapsed or lane.batches_missed >= (
                <uint32_t>PATIENCE_ONCE_CONFIRMED if confirmed else <uint32_t>PATIENCE
            )
        lanes.version += confirmed != lane.facts.confirmed or lapsed != lane.facts.lapsed
        lane.facts.confirmed, lane.facts.lapsed = confirmed, lapsed


cdef inline size_t _longest_gpu_store(Batch *batch) noexcept nogil:
    cdef size_t i, longest = 0
    for i in range(batch.events.count):
        if event_at(batch, i).type == STORED and event_at(batch, i).medium == GPU:
            longest = max(longest, event_at(batch, i).tokens.count)
    return longest


cdef inline bint _shares_a_range(Batch *batch, const Lane *lane) noexcept nogil:
    """Whether the group's first store starts where another group's does."""
    cdef uint32_t group = lane.facts.group_idx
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
    Batch *batch, const Lane *lane, const Event *first
) noexcept nogil:
    """Whether a group's first store in a batch may follow what can have been only partial blocks.

    After a late start its parent is unknown, like a stray's. But the other groups store it too.
    """
    return (
        lane.is_decided
        and not lane.facts.size_is_sure
        and first.block_size > lane.facts.shape.size
        and _shares_a_range(batch, lane)
    )


cdef inline void learn_chunk_end(Lanes *lanes, Lane *lane, uint32_t end) noexcept nogil:
    """A tier's chunk size is not sent, but chunks end on multiples of it. Partial tails do not."""
    cdef uint32_t chunk = lane.facts.chunk
    if lane.facts.medium == GPU or not end:
        return
    if chunk and end % chunk == 0:
        lane.chunk_votes = min(lane.chunk_votes + 1, <uint32_t>MAX_VOTES)
        return
    cdef size_t gpu = find_lane(lanes, lane.facts.group_idx, GPU, 0)
    if gpu < lanes.count and end % max(lanes.at[gpu].facts.shape.size, <uint32_t>1):
        return
    if lane.chunk_votes >= MAX_VOTES // 2:
        lane.chunk_votes -= ODD_END_COST
    else:
        lane.facts.chunk = <uint32_t>gcd(chunk, end)
        lanes.version += 1
