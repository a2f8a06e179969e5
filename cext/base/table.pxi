# A hash table of fixed-width rows.
#
# A prompt's blocks are added, read and removed together. So rows are stored in the order that they
# were added, and only a small index of buckets is probed at random: one cache line for each key.
#
# A row is `stride` words, of which the first is its key. A free row is all zeros, and row 0 is
# always free. Keys come from `as_key`, which spreads them. Resizing invalidates pointers to rows.

cdef enum:
    ROWS_PER_BUCKET = 8  # of 12 cells; any fuller, and many probes would go on to the next bucket
    SLACK = 64  # freed rows are reused once they are 1 in 64; sooner, they would lie far apart
    NEARBY = 256  # bytes from a row to one that will be needed soon


cdef struct Bucket:  # one cache line
    uint8_t tags[12]  # a byte of each key, or 0 for a free cell
    uint8_t overflow[4]  # how many keys of each `_key_class` are in later buckets; 255 sticks
    uint32_t rows[12]


cdef struct Table:
    size_t stride
    size_t used
    size_t count  # rows from this one on were never used
    size_t bucket_count
    size_t cursor  # the word of `freed` from which rows are being reused
    size_t last  # the row that `find_backwards` last returned
    Bucket *buckets
    uint64_t *freed  # a bit for each row
    uint64_t *rows


cdef inline uint64_t as_key(uint64_t value) noexcept nogil:
    value = scramble(value)
    return value | (value == 0)


cdef inline uint64_t *row_at(const Table *table, size_t number) noexcept nogil:
    return table.rows + number * table.stride


cdef inline uint8_t _tag(uint64_t key) noexcept nogil:
    return <uint8_t>key | (<uint8_t>key == 0)


cdef inline size_t _key_class(uint64_t key) noexcept nogil:
    return key >> 8 & 3


cdef inline Bucket *_first_bucket(const Table *table, uint64_t key) noexcept nogil:
    return table.buckets + <size_t>(<uint128_t>key * table.bucket_count >> 64)


cdef inline Bucket *_next_bucket(const Table *table, Bucket *bucket) noexcept nogil:
    return table.buckets if bucket + 1 == table.buckets + table.bucket_count else bucket + 1


cdef inline uint64_t _equal_bytes(const uint8_t *eight, uint8_t byte) noexcept nogil:
    """Return a word with the top bit set in each of the eight bytes that equals `byte`."""
    cdef uint64_t low = 0x7f7f7f7f7f7f7f7fULL
    cdef uint64_t differences = load_big_endian(eight) ^ byte * 0x0101010101010101ULL
    return ~(((differences & low) + low) | differences | low)


cdef inline uint64_t _cells(const Bucket *bucket, uint8_t tag) noexcept nogil:
    """Return a bit for each cell with that tag. Bits of cells 8 to 11 lie between the rest."""
    return _equal_bytes(bucket.tags, tag) | _equal_bytes(bucket.tags + 4, tag) << 32 >> 4


cdef inline size_t _first_cell(uint64_t cells) noexcept nogil:
    cdef size_t zeros = leading_zeros(cells)
    return (zeros >> 3) + 2 * (zeros & 4)


cdef inline uint32_t *_locate(const Table *table, uint64_t key) noexcept nogil:
    """Return the cell that has the number of the key's row, or NULL."""
    cdef Bucket *bucket = _first_bucket(table, key)
    cdef uint64_t cells
    cdef size_t _
    for _ in range(table.bucket_count):
        cells = _cells(bucket, _tag(key))
        while cells:
            if row_at(table, bucket.rows[_first_cell(cells)])[0] == key:
                return &bucket.rows[_first_cell(cells)]
            cells ^= 0x8000000000000000ULL >> leading_zeros(cells)
        if not bucket.overflow[_key_class(key)]:
            break
        bucket = _next_bucket(table, bucket)
    return NULL


cdef inline void prefetch_key(const Table *table, uint64_t key) noexcept nogil:
    prefetch(_first_bucket(table, key))


cdef inline uint64_t *find(const Table *table, uint64_t key) noexcept nogil:
    """Return the key's row, or row 0 if it has none."""
    cdef uint32_t *number = _locate(table, key)
    return row_at(table, number[0]) if number else table.rows


cdef inline uint64_t *find_backwards(Table *table, uint64_t key) noexcept nogil:
    """Like `find`, but faster for keys that are looked up in reverse order of insertion."""
    cdef uint32_t *number
    if table.last and row_at(table, table.last - 1)[0] == key:
        table.last -= 1
    else:
        number = _locate(table, key)
        table.last = number[0] if number else 0
    prefetch(<char *>row_at(table, table.last) - NEARBY)
    return row_at(table, table.last)


cdef inline size_t _take_row(Table *table) noexcept nogil:
    """Return a free row's number. Freed rows go in order, and the last row is never used."""
    cdef size_t freed = table.count - 1 - table.used
    if freed * SLACK <= table.used and table.count + 1 < table.bucket_count * ROWS_PER_BUCKET:
        table.count += 1
        return table.count - 1
    while not table.freed[table.cursor]:
        table.cursor = table.cursor + 1 if 64 * (table.cursor + 1) < table.count else 0
    cdef uint64_t bits = table.freed[table.cursor]
    table.freed[table.cursor] = bits & (bits - 1)
    return 64 * table.cursor + trailing_zeros(bits)


cdef inline uint64_t *_add(Table *table, uint64_t key) noexcept nogil:
    cdef Bucket *bucket = _first_bucket(table, key)
    cdef size_t number = _take_row(table)
    while not _cells(bucket, 0):
        bucket.overflow[_key_class(key)] += bucket.overflow[_key_class(key)] < 255
        bucket = _next_bucket(table, bucket)
    cdef size_t cell = _first_cell(_cells(bucket, 0))
    bucket.tags[cell], bucket.rows[cell] = _tag(key), <uint32_t>number
    table.used += 1
    row_at(table, number)[0] = key
    prefetch(<char *>row_at(table, number) + NEARBY)
    return row_at(table, number)


cdef inline uint64_t *insert(Table *table, uint64_t key) noexcept nogil:
    """Return the key's row, zeroed if it is new. `reserve` must have made room."""
    cdef uint32_t *number = _locate(table, key)
    return row_at(table, number[0]) if number else _add(table, key)


cdef inline uint64_t *insert_after(Table *table, uint64_t key, uint64_t *row) noexcept nogil:
    """Like `insert`, but faster for a key that was added just after that row's."""
    return row + table.stride if row[table.stride] == key else insert(table, key)


cdef inline void erase(Table *table, uint64_t *row) noexcept nogil:
    """Free a row, which must be in use."""
    cdef Bucket *bucket = _first_bucket(table, row[0])
    cdef uint32_t *number = _locate(table, row[0])
    cdef size_t word
    while <size_t>(<char *>number - <char *>bucket) >= sizeof(Bucket):
        bucket.overflow[_key_class(row[0])] -= bucket.overflow[_key_class(row[0])] < 255
        bucket = _next_bucket(table, bucket)
    bucket.tags[number - &bucket.rows[0]] = 0
    table.freed[number[0] // 64] |= ONE << (number[0] % 64)
    table.used -= 1
    row[0] = row[1] = row[table.stride - 1] = 0  # which spares most tables a call of memset
    for word in range(2, table.stride - 1):
        row[word] = 0


cdef inline size_t _freed_words(const Table *table) noexcept nogil:
    return (table.bucket_count * ROWS_PER_BUCKET // 512 + 1) * 8  # whole cache lines


cdef inline size_t _size(const Table *table) noexcept nogil:
    cdef size_t words = _freed_words(table) + table.bucket_count * ROWS_PER_BUCKET * table.stride
    return table.bucket_count * sizeof(Bucket) + words * sizeof(uint64_t)


cdef inline void free_table(Table *table) noexcept nogil:
    free_zeroed(table.buckets, _size(table))


cdef inline int copy_table(
    Table *copy, const Table *table, size_t rows, size_t stride
) except -1 nogil:
    """Fill `copy` from `table`, with room for 1.5 * `rows`. The stride, at least 2, may grow."""
    cdef size_t buckets = 2 + rows * 3 // 2 // ROWS_PER_BUCKET
    cdef Table fresh = Table(stride, 0, 1, buckets, 0, 0, NULL, NULL, NULL)
    cdef uint64_t *row
    cdef size_t i, word
    if fresh.bucket_count <= UINT32_MAX // ROWS_PER_BUCKET:
        fresh.buckets = <Bucket *>alloc_zeroed(_size(&fresh))
    if fresh.buckets == NULL:
        return out_of_memory()
    fresh.freed = <uint64_t *>(fresh.buckets + fresh.bucket_count)
    fresh.rows = fresh.freed + _freed_words(&fresh)
    prefault(fresh.buckets, <char *>row_at(&fresh, table.used) - <char *>fresh.buckets)
    for i in range(table.count):
        if i + 16 < table.count:
            prefetch_key(&fresh, row_at(table, i + 16)[0])
        if row_at(table, i)[0]:
            row = _add(&fresh, row_at(table, i)[0])
            for word in range(1, table.stride):
                row[word] = row_at(table, i)[word]
    copy[0] = fresh
    return 0


cdef inline int make_table(Table *table, size_t rows, size_t stride) except -1 nogil:
    cdef Table empty = Table(stride, 0, 0, 0, 0, 0, NULL, NULL, NULL)
    return copy_table(table, &empty, rows, stride)


cdef inline int rebuild(Table *table, size_t rows, size_t stride) except -1 nogil:
    cdef Table old = table[0]
    with nogil:  # some callers have the GIL
        copy_table(table, &old, rows, stride)
        free_table(&old)
    return 0


cdef inline bint lacks_room(const Table *table, size_t more) noexcept nogil:
    return table.used + more + table.used // SLACK + 2 > table.bucket_count * ROWS_PER_BUCKET


cdef inline bint is_mostly_empty(const Table *table) noexcept nogil:
    return table.bucket_count > 8 + 4 * table.used // ROWS_PER_BUCKET


cdef inline void touch_next_rows(Table *table, size_t more) noexcept nogil:
    """Write to the next rows in advance, as a huge page's first write can take milliseconds."""
    row_at(table, min(table.count + more, table.bucket_count * ROWS_PER_BUCKET - 1))[0] = 0


cdef inline int reserve(Table *table, size_t more) except -1 nogil:
    return rebuild(table, table.used + more, table.stride) if lacks_room(table, more) else 0


cdef inline int shrink_if_sparse(Table *table) except -1 nogil:
    return rebuild(table, table.used, table.stride) if is_mostly_empty(table) else 0
