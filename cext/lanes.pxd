# A publisher's layout, as learned from its stores. A lane is one group on one medium.

from libc.stdint cimport uint8_t, uint32_t, uint64_t
from libc.string cimport memcmp, memcpy, memset

from kvfold.cext.batch cimport GPU, MEDIA, Event
from kvfold.cext.holders cimport MAX_GROUPS
from kvfold.cext.machine cimport gcd


cdef struct Lane:
    uint32_t group, medium
    uint32_t size  # GPU: the block size. Elsewhere: the chunk size
    uint32_t window
    uint8_t kind[32]
    size_t kind_size
    bint lists_whole_chunks  # a store is one chunk and names all its blocks, not just the last
    uint64_t salt  # of its keys in `Holders`
    uint64_t copies


cdef struct Lanes:
    Lane at[MAX_GROUPS * MEDIA]
    size_t count
    bint has_keys  # the publisher has sent a salt or an image
    uint64_t version  # changes when a lane is added, or anything but its `copies` changes


cdef inline size_t lane_of(const Lanes *lanes, const Event *event) noexcept nogil:
    """The number of the event's lane, or `count` if there is none yet."""
    cdef size_t i
    for i in range(lanes.count):
        if lanes.at[i].group == event.group and lanes.at[i].medium == event.medium:
            return i
    return lanes.count


cdef inline void add_lane(Lanes *lanes, const Event *event, uint64_t salt) noexcept nogil:
    cdef Lane *lane = &lanes.at[lanes.count]
    memset(lane, 0, sizeof(Lane))
    lane.group, lane.medium, lane.salt = event.group, event.medium, salt
    lanes.count += 1
    lanes.version += 1


cdef inline void learn_from_store(Lanes *lanes, const Event *event) noexcept nogil:
    cdef Lane *lane = &lanes.at[lane_of(lanes, event)]
    cdef Lane before
    memcpy(&before, lane, sizeof(Lane))
    if event.medium == GPU and event.tokens.count:
        lane.size = max(lane.size, event.block_size)  # a partial block has a smaller one
    if event.kind.value:
        lane.kind_size = min(event.kind.value, sizeof(lane.kind))
        memcpy(lane.kind, event.kind.data, lane.kind_size)
        lane.window = event.window
        lane.lists_whole_chunks |= event.tokens.count != 0
    lanes.has_keys |= event.marks.count != 0
    lanes.version += memcmp(&before, lane, sizeof(Lane)) != 0


cdef inline void learn_chunk_end(Lanes *lanes, Lane *lane, uint32_t end) noexcept nogil:
    """A tier's chunk size is not sent, but every chunk ends on a multiple of it."""
    if lane.medium != GPU and end and (lane.size == 0 or end % lane.size):
        lane.size = <uint32_t>gcd(lane.size, end)
        lanes.version += 1


cdef inline bint has_other_block_size(const Lanes *lanes, size_t size) noexcept nogil:
    cdef size_t i
    for i in range(lanes.count):
        if lanes.at[i].medium == GPU and lanes.at[i].size != size:
            return True
    return False
