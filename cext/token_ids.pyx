"""Token ids into an array. As Python ints they cost more than their lookup."""

import array

from cpython cimport array
from libc.stdint cimport UINT32_MAX, uint8_t, uint64_t

from kvfold.cext.machine cimport leading_zeros, load_big_endian
from kvfold.cext.prompt cimport packed

cdef array.array NO_TOKENS = array.array("I")
cdef uint64_t EACH_BYTE = 0x0101010101010101ULL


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
    return (ids[:count], stop + 1) if count else None


cdef Py_ssize_t _read(const uint8_t *at, const uint8_t *bracket, unsigned int *out) noexcept:
    """Every scan of single bytes stops at the bracket, which is no digit, comma or space."""
    cdef Py_ssize_t count = 0
    cdef uint64_t value
    cdef const uint8_t *first
    while True:
        while _is_space(at[0]):
            at += 1
        first, value = at, 0
        if bracket - at >= 8:
            at += _leading_digits(load_big_endian(at), &value)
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


cdef inline int _leading_digits(uint64_t word, uint64_t *value) noexcept:
    """How many, up to seven. There is no branch, as ids' lengths are too random to predict."""
    word ^= c"0" * EACH_BYTE
    cdef uint64_t others = (((word & 0x7f * EACH_BYTE) + 0x76 * EACH_BYTE) | word) & EACH_BYTE << 7
    cdef int bits = leading_zeros(others | 0x80)
    word = word >> 8 >> (56 - bits)
    word = (word >> 8 & 0x00ff00ff00ff00ffULL) * 10 + (word & 0x00ff00ff00ff00ffULL)
    word = (word >> 16 & 0x0000ffff0000ffffULL) * 100 + (word & 0x0000ffff0000ffffULL)
    value[0] = (word >> 32) * 10_000 + (word & 0xffffffffULL)
    return bits >> 3
