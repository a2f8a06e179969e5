# A hash table of fixed-width rows.
#
# A prompt's blocks come, are read and go together. So rows that are added together lie together,
# and only a small index is probed at random: one cache line a key, with predictable branches.
#
# A row is `stride` words, of which the first is its key. A free row is all zeros, and row 0 is so
# for ever. Keys come from `as_key`, so they are well spread. Pointers to rows go stale on resizing.

cdef enum:
    ROWS_A_BUCKET = 8  # of 12 places; any fuller, and many a probe goes on to the next
    SLACK = 64  # freed rows are reused once they are one in so many, or they would lie far apart
    NEARBY = 256  # bytes from a row to one that will be needed soon


cdef struct Bucket:  # one cache line
    uint8_t tags[12]  # a byte of each key, or 0 for a free place
    uint8_t passed[4]  # keys that found it full and are in a later one, by `_sort`; 255 sticks
    uint32_t rows[12]


cdef struct Table:
    size_t stride
    size_t used
    size_t count  # rows from this one on were never used
    size_t bucket_count
    size_t cursor  # the word of `freed` from which rows are being reused
    size_t last  # the row that `find_backwards` gave
    Bucket *buckets
    uint64_t *freed  # a bit a row
    uint64_t *rows


cdef inline uint64_t as_key(uint64_t value) noexcept nogil:
    value = scramble(value)
    return value | (value == 0)


cdef inline uint64_t *row_at(const Table *table, size_t number) noexcept nogil:
    return table.rows + number * table.stride


cdef inline uint8_t _tag(uint64_t key) noexcept nogil:
    return <uint8_t>key | (<uint8_t>key == 0)


cdef inline size_t _sort(uint64_t key) noexcept nogil:
    return key >> 8 & 3


cdef inline Bucket *_home(const Table *table, uint64_t key) noexcept nogil:
    return table.buckets + <size_t>(<uint128_t>key * table.bucket_count >> 64)


cdef inline Bucket *_next_bucket(const Table *table, Bucket *bucket) noexcept nogil:
    return table.buckets if bucket + 1 == table.buckets + table.bucket_count else bucket + 1


cdef inline uint64_t _equal_bytes(const uint8_t *eight, uint8_t byte) noexcept nogil:
    """The top bit of each that equals it."""
    cdef uint64_t low = 0x7f7f7f7f7f7f7f7fULL
    cdef uint64_t differences = load_big_endian(eight) ^ byte * 0x0101010101010101ULL
    return ~(((differences & low) + low) | differences | low)


cdef inline uint64_t _places(const Bucket *bucket, uint8_t tag) noexcept nogil:
    """A bit for each place with that tag. Those of the last four lie between the others'."""
    return _equal_bytes(bucket.tags, tag) | _equal_bytes(bucket.tags + 4, tag) << 32 >> 4


cdef inline size_t _first_place(uint64_t places) noexcept nogil:
    cdef size_t zeros = leading_zeros(places)
    return (zeros >> 3) + 2 * (zeros & 4)


cdef inline uint32_t *_locate(const Table *table, uint64_t key) noexcept nogil:
    """Where the index has the number of the key's row, or NULL."""
    cdef Bucket *bucket = _home(table, key)
    cdef uint64_t places
    cdef size_t _
    for _ in range(table.bucket_count):
        places = _places(bucket, _tag(key))
        while places:
            if row_at(table, bucket.rows[_first_place(places)])[0] == key:
                return &bucket.rows[_first_place(places)]
            places ^= 0x8000000000000000ULL >> leading_zeros(places)
        if not bucket.passed[_sort(key)]:
            break
        bucket = _next_bucket(table, bucket)
    return NULL


cdef inline void prefetch_key(const Table *table, uint64_t key) noexcept nogil:
    prefetch(_home(table, key))


cdef inline uint64_t *find(const Table *table, uint64_t key) noexcept nogil:
    """The key's row, or else row 0."""
    cdef uint32_t *number = _locate(table, key)
    return row_at(table, number[0]) if number else table.rows


cdef inline uint64_t *find_backwards(Table *table, uint64_t key) noexcept nogil:
    """`find`, for keys that mostly come in the reverse of the order that they were added in."""
    cdef uint32_t *number
    if table.last and row_at(table, table.last - 1)[0] == key:
        table.last -= 1
    else:
        number = _locate(table, key)
        table.last = number[0] if number else 0
    prefetch(<char *>row_at(table, table.last) - NEARBY)
    return row_at(table, table.last)


cdef inline size_t _take_row(Table *table) noexcept nogil:
    """Freed rows are taken in order. There is always one more that was never used."""
    cdef size_t freed = table.count - 1 - table.used
    if freed * SLACK <= table.used and table.count + 1 < table.bucket_count * ROWS_A_BUCKET:
        table.count += 1
        return table.count - 1
    while not table.freed[table.cursor]:
        table.cursor = table.cursor + 1 if 64 * (table.cursor + 1) < table.count else 0
    cdef uint64_t bits = table.freed[table.cursor]
    table.freed[table.cursor] = bits & (bits - 1)
    return 64 * table.cursor + trailing_zeros(bits)


cdef inline uint64_t *_add(Table *table, uint64_t key) noexcept nogil:
    cdef Bucket *bucket = _home(table, key)
    cdef size_t number = _take_row(table)
    while not _places(bucket, 0):
        bucket.passed[_sort(key)] += bucket.passed[_sort(key)] < 255
        bucket = _next_bucket(table, bucket)
    cdef size_t place = _first_place(_places(bucket, 0))
    bucket.tags[place], bucket.rows[place] = _tag(key), <uint32_t>number
    table.used += 1
    row_at(table, number)[0] = key
    prefetch(<char *>row_at(table, number) + NEARBY)
    return row_at(table, number)


cdef inline uint64_t *insert(Table *table, uint64_t key) noexcept nogil:
    """The key's row, zeroed if it is new. `reserve` must have made room."""
    cdef uint32_t *number = _locate(table, key)
    return row_at(table, number[0]) if number else _add(table, key)


cdef inline uint64_t *insert_after(Table *table, uint64_t key, uint64_t *row) noexcept nogil:
    """`insert`, for a key that is likely to have been added just after that row's."""
    return row + table.stride if row[table.stride] == key else insert(table, key)


cdef inline void erase(Table *table, uint64_t *row) noexcept nogil:
    """It must be in use."""
    cdef Bucket *bucket = _home(table, row[0])
    cdef uint32_t *number = _locate(table, row[0])
    cdef size_t word
    while <size_t>(<char *>number - <char *>bucket) >= sizeof(Bucket):
        bucket.passed[_sort(row[0])] -= bucket.passed[_sort(row[0])] < 255
        bucket = _next_bucket(table, bucket)
    bucket.tags[number - &bucket.rows[0]] = 0
    table.freed[number[0] // 64] |= ONE << (number[0] % 64)
    table.used -= 1
    row[0] = row[1] = row[table.stride - 1] = 0  # which spares most tables a call of memset
    for word in range(2, table.stride - 1):
        row[word] = 0


cdef inline size_t _freed_words(const Table *table) noexcept nogil:
    return (table.bucket_count * ROWS_A_BUCKET // 512 + 1) * 8  # whole cache lines


cdef inline size_t _size(const Table *table) noexcept nogil:
    cdef size_t words = _freed_words(table) + table.bucket_count * ROWS_A_BUCKET * table.stride
    return table.bucket_count * sizeof(Bucket) + words * sizeof(uint64_t)


cdef inline void free_table(Table *table) noexcept nogil:
    give_back(table.buckets, _size(table))


cdef inline int copy_table(
    Table *copy, const Table *table, size_t entries, size_t stride
) except -1 nogil:
    """With room for half as many `entries` again. The stride, at least 2, may grow."""
    cdef size_t buckets = 2 + entries * 3 // 2 // ROWS_A_BUCKET
    cdef Table fresh = Table(stride, 0, 1, buckets, 0, 0, NULL, NULL, NULL)
    cdef uint64_t *row
    cdef size_t i, word
    if fresh.bucket_count <= UINT32_MAX // ROWS_A_BUCKET:
        fresh.buckets = <Bucket *>take_zeros(_size(&fresh))
    if fresh.buckets == NULL:
        return out_of_memory()
    fresh.freed = <uint64_t *>(fresh.buckets + fresh.bucket_count)
    fresh.rows = fresh.freed + _freed_words(&fresh)
    fault_in(fresh.buckets, <char *>row_at(&fresh, table.used) - <char *>fresh.buckets)
    for i in range(table.count):
        if i + 16 < table.count:
            prefetch_key(&fresh, row_at(table, i + 16)[0])
        if row_at(table, i)[0]:
            row = _add(&fresh, row_at(table, i)[0])
            for word in range(1, table.stride):
                row[word] = row_at(table, i)[word]
    copy[0] = fresh
    return 0


cdef inline int make_table(Table *table, size_t entries, size_t stride) except -1 nogil:
    cdef Table empty = Table(stride, 0, 0, 0, 0, 0, NULL, NULL, NULL)
    return copy_table(table, &empty, entries, stride)


cdef inline int rebuild(Table *table, size_t entries, size_t stride) except -1 nogil:
    cdef Table old = table[0]
    with nogil:  # some callers have it
        copy_table(table, &old, entries, stride)
        free_table(&old)
    return 0


cdef inline bint lacks_room(const Table *table, size_t more) noexcept nogil:
    return table.used + more + table.used // SLACK + 2 > table.bucket_count * ROWS_A_BUCKET


cdef inline bint is_mostly_empty(const Table *table) noexcept nogil:
    return table.bucket_count > 8 + 4 * table.used // ROWS_A_BUCKET


cdef inline void touch_next_rows(Table *table, size_t more) noexcept nogil:
    """The first write to a huge page can take milliseconds. This lets it be made at a good time."""
    row_at(table, min(table.count + more, table.bucket_count * ROWS_A_BUCKET - 1))[0] = 0


cdef inline int reserve(Table *table, size_t more) except -1 nogil:
    return rebuild(table, table.used + more, table.stride) if lacks_room(table, more) else 0


cdef inline int shrink_if_sparse(Table *table) except -1 nogil:
    return rebuild(table, table.used, table.stride) if is_mostly_empty(table) else 0
