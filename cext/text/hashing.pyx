"""Hashes strings as they lie in memory, since encoding them costs several times the hash.

Each half of a hash is NH (as in UMAC) over blocks, and then a polynomial over those modulo
2**61 - 1. With random keys, two strings of up to a megabyte collide with probability below 2**-98,
whoever chose them. Equal strings have the same width, the least that their characters fit in.
"""

import os

from cpython.unicode cimport PyUnicode_DATA, PyUnicode_KIND
from libc.string cimport memcpy

from kvfold.cext.base.machine cimport scramble, uint128_t

cdef enum:
    BLOCK_WORDS = 128


cdef struct Keys:
    uint64_t[BLOCK_WORDS + 1][2] words  # the last two are the polynomials' variables


cdef uint64_t PRIME = (1ULL << 61) - 1
cdef Keys SECRET, PUBLIC
cdef bytes _random = os.urandom(sizeof(Keys))
memcpy(&SECRET, <const char *>_random, sizeof(Keys))
for _number in range(2 * (BLOCK_WORDS + 1)):
    PUBLIC.words[_number // 2][_number % 2] = scramble(_number + 1)


cdef Hash secret_hash(str text) noexcept:
    cdef Hash result
    result.halves = [1, 1]
    _add_text(&result, &SECRET, text, 0, len(text))
    return result


def digest(texts, Py_ssize_t end_chars):
    """Return 16 bytes that are the same in every process. None counts as an empty string.

    Of a text that is longer than twice `end_chars`, they cover only the length and both ends.
    """
    cdef Hash result
    cdef str text
    result.halves = [1, 1]
    if end_chars < 0:
        raise ValueError("`end_chars` is negative")
    for each in texts:
        text = "" if each is None else each
        if len(text) - end_chars > end_chars:
            _add_text(&result, &PUBLIC, text, 0, end_chars)
            _add_text(&result, &PUBLIC, text, len(text) - end_chars, end_chars)
        else:
            _add_text(&result, &PUBLIC, text, 0, len(text))
    result.halves = [scramble(result.halves[0]), scramble(result.halves[1])]
    return (<const char *>&result)[:sizeof(Hash)]


cdef void _add_text(Hash *into, Keys *keys, str text, size_t start, size_t chars) noexcept:
    cdef size_t width = PyUnicode_KIND(text), left = chars * width, pairs
    cdef const char *data = <const char *>PyUnicode_DATA(text) + start * width
    cdef uint64_t[4] last = [0, 0, len(text), width]
    while pairs := min(left // 16, <size_t>BLOCK_WORDS // 2):
        _add_block(into, keys, data, pairs)
        data, left = data + 16 * pairs, left - 16 * pairs
    memcpy(last, data, left)
    _add_block(into, keys, <const char *>last, 2)


cdef inline void _add_block(Hash *into, Keys *keys, const char *data, size_t pairs) noexcept:
    cdef uint128_t first = 0, second = 0
    cdef uint64_t a = 0, b = 0
    cdef size_t i
    for i in range(pairs):
        memcpy(&a, data + 16 * i, 8)
        memcpy(&b, data + 16 * i + 8, 8)
        first += _product(a + keys.words[2 * i][0], b + keys.words[2 * i + 1][0])
        second += _product(a + keys.words[2 * i][1], b + keys.words[2 * i + 1][1])
    into.halves[0] = _extended(into.halves[0], first, keys.words[BLOCK_WORDS][0] & PRIME)
    into.halves[1] = _extended(into.halves[1], second, keys.words[BLOCK_WORDS][1] & PRIME)


cdef inline uint128_t _product(uint64_t a, uint64_t b) noexcept:
    return <uint128_t>a * b


cdef inline uint64_t _extended(uint64_t value, uint128_t block, uint64_t x) noexcept:
    """Append the block as three coefficients. The result is only reduced to below 2**62."""
    cdef uint128_t wide
    for _ in range(3):
        wide = _product(value, x) + (<uint64_t>block & 0xFFFFFFFFFFFULL)
        value = (<uint64_t>wide & PRIME) + <uint64_t>(wide >> 61)
        value, block = (value & PRIME) + (value >> 61), block >> 44
    return value
