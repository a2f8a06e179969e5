"""Token ids into an array. As Python ints they cost more than their lookup."""

import array

from cpython cimport array
from libc.stdint cimport UINT32_MAX, uint8_t, uint64_t

from kvfold.cext.machine cimport load_big_endian, trailing_zeros
from kvfold.cext.prompt cimport packed

cdef extern from * nogil:
    uint64_t reverse_bytes "__builtin_bswap64" (uint64_t word)

cdef array.array NO_TOKENS = array.array("I")


def pack_ids(ids):
    """As `array("I", ids)`, several times faster."""
    return packed(ids, NO_TOKENS)


def read_ids(bytes text not None, Py_ssize_t start):
    """The JSON array whose "[" is just before `start`, and the offset after its "]".

    None unless it is valid JSON, and holds one or more plain integers from 0 to 2**32 - 1.
    """
    cdef Py_ssize_t stop = text.find(b"]", start), count
    if start < 0 or stop < 0:
        return None
    # Each id but the last takes two bytes or more.
    cdef array.array ids = array.clone(NO_TOKENS, (stop - start + 1) // 2, zero=False)
    cdef const uint8_t *data = text
    count = _read(data + start, data + stop, ids.data.as_uints)
    if not count:
        return None
    array.resize(ids, count)
    return ids, stop + 1


cdef Py_ssize_t _read(const uint8_t *at, const uint8_t *bracket, unsigned int *out) noexcept:
    """Every scan of single bytes stops at the bracket, which is no digit, comma or space."""
    cdef Py_ssize_t count = 0
    cdef uint64_t value
    cdef const uint8_t *first
    while True:
        at = _read_short(at, bracket, out, &count)
        while _is_space(at[0]):
            at += 1
        first, value = at, 0
        while c"0" <= at[0] <= c"9" and value <= UINT32_MAX:
            value = 10 * value + at[0] - c"0"
            at += 1
        if at == first or value > UINT32_MAX or (first[0] == c"0" and at - first > 1):
            return 0
        out[count] = value
        count += 1
        if at[0] != c",":
            while _is_space(at[0]):
                at += 1
            if at[0] != c",":
                return count if at == bracket else 0
        at += 1


cdef inline bint _is_space(uint8_t byte) noexcept:
    return byte <= c" " and byte in b" \t\n\r"


cdef inline const uint8_t *_read_short(
    const uint8_t *at, const uint8_t *bracket, unsigned int *out, Py_ssize_t *count
) noexcept:
    """Ids of up to seven digits and a comma, a word each, as no branch could guess lengths."""
    cdef uint64_t word, others
    cdef int bits
    while bracket - at > 8:
        word = reverse_bytes(load_big_endian(at)) ^ 0x3030303030303030ULL
        others = ((word + 0x7676767676767676ULL) | word) & 0x8080808080808080ULL
        bits = trailing_zeros(others | 0x8000000000000000ULL) & 56  # of the digits
        if not bits or at[bits >> 3] != c"," or (at[0] == c"0" and bits > 8):
            break
        word = (word << (64 - bits)) * (10 << 8 | 1) >> 8 & 0x00ff00ff00ff00ffULL
        word = word * (100 << 16 | 1) >> 16 & 0x0000ffff0000ffffULL
        out[count[0]] = word * (10_000ULL << 32 | 1) >> 32
        count[0] += 1
        at += (bits >> 3) + 1
        if at[0] == c" ":
            at += 1
    return at
