# The bounds-checked msgpack reader. Every read of a payload goes through here.
#
# Failure is sticky: it moves the cursor to the end, so that every later read fails too, and a
# caller needs to look at `failed` only once. A container never claims more items than there are
# bytes left, so loops and allocations are bounded by the payload's size.

cdef extern from *:
    """
    static const uint32_t kvfold_value_masks[] = {0, 0xff, 0xff, 0xffff, 0, 0xffffffff};
    """
    const uint32_t *VALUE_MASKS "kvfold_value_masks"  # by an integer's width

cdef enum:
    STRETCH = 1024  # bytes of integers that are measured together
    MARGIN = 16  # bytes that may be read past a stretch: an integer, and then a word


cdef struct Reader:
    const uint8_t *at
    const uint8_t *end
    bint failed


cdef inline Item fail(Reader *reader) noexcept nogil:
    reader.at = reader.end
    reader.failed = True
    return Item(INVALID, 0, NULL)


cdef inline uint64_t big_endian(const uint8_t *data, size_t size) noexcept nogil:
    """Return the value of the last eight bytes, or of all if there are fewer."""
    cdef uint64_t value = 0
    cdef size_t i
    if size >= 8:
        return load_big_endian(data + size - 8)
    for i in range(size):
        value = value << 8 | data[i]
    return value


cdef inline Item _bytes(Reader *reader, ItemKind kind, uint64_t size) noexcept nogil:
    if reader.failed or size > <uint64_t>(reader.end - reader.at):
        return fail(reader)
    reader.at += size
    return Item(kind, size, reader.at - size)


cdef inline uint64_t _number(Reader *reader, size_t size) noexcept nogil:
    cdef Item item = _bytes(reader, BINARY, size)
    return big_endian(item.data, item.value)


cdef inline Item _integer(Reader *reader, size_t size, bint is_signed) noexcept nogil:
    cdef uint64_t value = _number(reader, size)
    if reader.failed:
        return fail(reader)
    if is_signed and value >> (8 * size - 1):
        return Item(NEGATIVE, value | ALL_ONES << (8 * size - 1), NULL)
    return Item(UNSIGNED, value, NULL)


cdef inline Item _extension(Reader *reader, uint64_t size) noexcept nogil:
    """Read an extension. Negative type codes are reserved, except for the timestamp's."""
    cdef Item item = _bytes(reader, EXTENSION, 1 + size)
    if reader.failed or item.data[0] < 0x80 or (item.data[0] == 0xff and size in (4, 8, 12)):
        return item
    return fail(reader)


cdef inline Item _container(Reader *reader, ItemKind kind, uint64_t count) noexcept nogil:
    if reader.failed or count > <uint64_t>(reader.end - reader.at):
        return fail(reader)
    return Item(kind, count, NULL)


cdef inline Item read_item(Reader *reader) noexcept nogil:
    """Read a scalar, or a container's header."""
    if reader.at == reader.end:
        return fail(reader)
    cdef uint8_t tag = reader.at[0]
    reader.at += 1
    if tag <= 0x7f:
        return Item(UNSIGNED, tag, NULL)
    if tag <= 0x9f:
        return _container(reader, MAP if tag <= 0x8f else ARRAY, tag & 0x0f)
    if tag <= 0xbf:
        return _bytes(reader, STRING, tag & 0x1f)
    if tag == 0xc0:
        return Item(NIL, 0, NULL)
    if tag == 0xc1:
        return fail(reader)
    if tag <= 0xc3:
        return Item(BOOL, tag & 1, NULL)
    if tag <= 0xc6:
        return _bytes(reader, BINARY, _number(reader, 1 << (tag - 0xc4)))
    if tag <= 0xc9:
        return _extension(reader, _number(reader, 1 << (tag - 0xc7)))
    if tag <= 0xcb:
        return _bytes(reader, FLOAT, 4 << (tag - 0xca))
    if tag <= 0xd3:
        return _integer(reader, 1 << (tag & 3), tag >= 0xd0)
    if tag <= 0xd8:
        return _extension(reader, 1 << (tag - 0xd4))
    if tag <= 0xdb:
        return _bytes(reader, STRING, _number(reader, 1 << (tag - 0xd9)))
    if tag <= 0xdf:
        return _container(reader, ARRAY if tag <= 0xdd else MAP, _number(reader, 2 << (tag & 1)))
    return Item(NEGATIVE, <uint64_t>(<int64_t>tag - 256), NULL)


cdef inline uint64_t _items_inside(Item item) noexcept nogil:
    return item.value if item.kind == ARRAY else 2 * item.value if item.kind == MAP else 0


cdef inline void skip(Reader *reader, uint64_t count) noexcept nogil:
    """Skip `count` whole values, without recursion."""
    while count and not reader.failed:
        count += _items_inside(read_item(reader)) - 1


cdef inline Item read_value(Reader *reader) noexcept nogil:
    """Read a scalar, or skip a whole container and return its header."""
    cdef Item item = read_item(reader)
    skip(reader, _items_inside(item))
    return item


cdef inline bint skip_nil(Reader *reader) noexcept nogil:
    if reader.at == reader.end or reader.at[0] != 0xc0:
        return False
    reader.at += 1
    return True


cdef inline size_t skip_nils(Reader *reader, size_t limit) noexcept nogil:
    cdef size_t count = 0
    while count < min(limit, <size_t>(reader.end - reader.at)) and reader.at[count] == 0xc0:
        count += 1
    reader.at += count
    return count


cdef inline ItemKind next_kind(Reader reader) noexcept nogil:
    return read_item(&reader).kind


cdef inline uint64_t read_count(Reader *reader, ItemKind container) noexcept nogil:
    cdef Item item = read_item(reader)
    return item.value if item.kind == container else fail(reader).value


cdef inline uint64_t read_unsigned(Reader *reader, int bits) noexcept nogil:
    cdef Item item = read_item(reader)
    return item.value if item.kind == UNSIGNED and item.value >> bits == 0 else fail(reader).value


cdef inline uint8_t _mask(bint condition) noexcept nogil:
    return -<uint8_t>condition


cdef inline uint8_t _width(uint8_t tag) noexcept nogil:
    """Return the bytes in an unsigned integer of up to 32 bits with this tag, or else 0."""
    return (
        _mask(tag < 0x80) & 1 | _mask(tag == 0xcc) & 2 | _mask(tag == 0xcd) & 3
        | _mask(tag == 0xce) & 5
    )


cdef inline uint32_t _small_integer(const uint8_t *tag, size_t width) noexcept nogil:
    return <uint32_t>(load_big_endian(tag) >> (64 - 8 * width)) & VALUE_MASKS[width]


cdef inline size_t read_small_integers(Reader *reader, uint32_t *out, size_t limit) noexcept nogil:
    """Read some of the unsigned integers of up to 32 bits that come next. Return how many.

    Token ids are most of a payload, their widths are too random for branches to predict, and each
    begins where the last ends. So loops that compile to vector code first take every byte for a
    tag, and work out how far two integers would reach from it. Only that walk is serial.
    """
    cdef uint8_t widths[STRETCH + MARGIN]
    cdef uint8_t pairs[STRETCH]
    cdef const uint8_t *at = reader.at
    cdef size_t count = 0, size, i
    cdef uint8_t first, second
    while limit - count > 1 and reader.end - at > MARGIN:
        size = min(<size_t>STRETCH, 5 * (limit - count), <size_t>(reader.end - at - MARGIN))
        for i in range(size + MARGIN):
            widths[i] = _width(at[i])
        for i in range(size):
            first = widths[i]
            second = (
                _mask(first == 1) & widths[i + 1] | _mask(first == 2) & widths[i + 2]
                | _mask(first == 3) & widths[i + 3] | _mask(first == 5) & widths[i + 5]
            )
            pairs[i] = _mask(second != 0) & <uint8_t>(first + second)
        i = 0
        while i < size and limit - count > 1 and pairs[i]:
            out[count] = _small_integer(at + i, widths[i])
            out[count + 1] = _small_integer(at + i + widths[i], pairs[i] - widths[i])
            i += pairs[i]
            count += 2
        at += i
        if i < size:
            break
    reader.at = at
    return count


cdef inline size_t read_words(Reader *reader, uint64_t *out, size_t limit) noexcept nogil:
    """Read integers for as long as they are unsigned and 64 bits wide. Return how many."""
    cdef const uint8_t *at = reader.at
    cdef size_t count = 0
    limit = min(limit, <size_t>(reader.end - at) // 9)
    while count < limit and at[9 * count] == 0xcf:
        out[count] = load_big_endian(at + 9 * count + 1)
        count += 1
    reader.at += 9 * count
    return count


cdef inline bint read_repeat(
    Reader *reader, const uint8_t *last, size_t size, const uint8_t *integer, uint64_t *value
) noexcept nogil:
    """Read `size` bytes if they equal `last` in all but the 64-bit integer at `integer`."""
    cdef size_t before = integer + 1 - last, after = before + 8
    if integer[0] != 0xcf or size > <size_t>(reader.end - reader.at):
        return False
    if memcmp(reader.at, last, before) or memcmp(reader.at + after, last + after, size - after):
        return False
    value[0] = load_big_endian(reader.at + before)
    reader.at += size
    return True


cdef inline bint is_text(Item item) noexcept nogil:
    return item.kind == STRING or item.kind == BINARY


cdef inline bint _is_utf8(const uint8_t *data, size_t size) noexcept nogil:
    cdef size_t i = 0, more, k
    cdef uint32_t point
    while i < size:
        point = data[i]
        i += 1
        if point < 0x80:
            continue
        more = 1 + (point >= 0xe0) + (point >= 0xf0)
        if point < 0xc2 or point > 0xf4 or more > size - i:
            return False
        point &= 0x3f >> more
        for k in range(more):
            if data[i + k] & 0xc0 != 0x80:
                return False
            point = point << 6 | data[i + k] & 0x3f
        i += more
        if more > 1 and (point >> (5 * more + 1) == 0 or point > 0x10ffff or point >> 11 == 0x1b):
            return False  # a longer form than needed, past Unicode's end, or a surrogate
    return True


cdef inline Item read_text(Reader *reader) noexcept nogil:
    """Read UTF-8, sent as a string or as bytes."""
    cdef Item item = read_item(reader)
    return item if is_text(item) and _is_utf8(item.data, item.value) else fail(reader)
