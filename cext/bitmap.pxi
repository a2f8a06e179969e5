# A fixed number of bits.


cdef inline Py_ssize_t word_count(Py_ssize_t size) noexcept nogil:
    return size // 64 + (size % 64 != 0)


cdef Py_ssize_t _checked(Bitmap bitmap, index) except -1:
    if not 0 <= index < bitmap.size:
        raise IndexError(f"bit {index} is outside a bitmap of {bitmap.size}")
    return index


cdef Bitmap _copy_to_combine(Bitmap bitmap, Bitmap other):
    if other.size != bitmap.size:
        raise ValueError(f"the bitmaps differ in size: {bitmap.size} and {other.size}")
    cdef Bitmap copy = Bitmap(bitmap.size)
    copy.add(bitmap)
    return copy


@cython.final
cdef class Bitmap:
    """`Bitmap(n)` has n bits, all clear. `&` and `|` combine two of the same size."""

    cdef uint64_t *words  # bits past `size` are always 0
    cdef Py_ssize_t size

    def __cinit__(self, Py_ssize_t n):
        if n < 0:
            raise ValueError(f"a bitmap cannot have {n} bits")
        self.words = <uint64_t *>calloc(word_count(n) + 1, sizeof(uint64_t))
        if self.words == NULL:
            raise MemoryError()
        self.size = n

    def __dealloc__(self):
        free(self.words)

    def __len__(self):
        return self.size

    def __eq__(self, other):
        if not isinstance(other, Bitmap):
            return NotImplemented
        return self.size == (<Bitmap>other).size and not memcmp(
            self.words, (<Bitmap>other).words, word_count(self.size) * sizeof(uint64_t)
        )

    def __repr__(self):
        bits = "".join(["1" if self.test(i) else "0" for i in range(min(self.size, 256))])
        return f"<Bitmap of {self.size}: {bits}{'...' if self.size > 256 else ''}>"

    def __and__(self, Bitmap other not None):
        cdef Bitmap result = _copy_to_combine(self, other)
        cdef Py_ssize_t i
        for i in range(word_count(self.size)):
            result.words[i] &= other.words[i]
        return result

    def __or__(self, Bitmap other not None):
        cdef Bitmap result = _copy_to_combine(self, other)
        result.add(other)
        return result

    def set(self, i):
        cdef Py_ssize_t bit = _checked(self, i)
        self.words[bit // 64] |= ONE << (bit % 64)

    def test(self, i):
        cdef Py_ssize_t bit = _checked(self, i)
        return self.words[bit // 64] >> (bit % 64) & 1 == 1

    def count_leading_ones(self):
        """Return the length of the run of set bits that starts at bit 0."""
        return self.next_bit(False, 0, self.size)

    cdef Py_ssize_t next_bit(self, bint value, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
        """Return the first bit from `start` that has this value, or `stop` if none is earlier."""
        cdef uint64_t word
        while start < stop:
            word = (self.words[start >> 6] ^ (0 if value else ALL_ONES)) >> (start & 63)
            if word:
                return min(start + trailing_zeros(word), stop)
            start = (start | 63) + 1
        return stop

    cdef void fill(self, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
        cdef Py_ssize_t count
        while start < stop:
            count = min(stop - start, 64 - (start & 63))
            self.words[start >> 6] |= ALL_ONES >> (64 - count) << (start & 63)
            start += count

    cdef void add(self, Bitmap other) noexcept nogil:
        """Set each bit that is set in `other`, which must be no larger."""
        cdef Py_ssize_t i
        for i in range(word_count(other.size)):
            self.words[i] |= other.words[i]
