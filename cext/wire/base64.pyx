"""Decodes base64, which is most of an event log, several times as fast as msgspec or binascii."""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport uint8_t, uint32_t
from libc.string cimport memcpy, memset

cdef extern from "<arpa/inet.h>":
    uint32_t htonl(uint32_t value)

# For each place in a group of four characters, each character's bits where they lie in the group's
# three bytes. Any other character sets the fourth byte too.
cdef uint32_t BITS[4][256]
cdef const uint8_t *LETTERS = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"
cdef uint32_t value, place
memset(BITS, 0xff, sizeof(BITS))
for value in range(64):
    for place in range(4):
        BITS[place][LETTERS[value]] = htonl(value << (26 - 6 * place))


cdef inline uint32_t _group(const uint8_t *at) noexcept nogil:
    return BITS[0][at[0]] | BITS[1][at[1]] | BITS[2][at[2]] | BITS[3][at[3]]


def decode_base64(bytes text not None, Py_ssize_t start, Py_ssize_t stop):
    """Return what `text[start:stop]` encodes, or None if it is empty or is not padded base64."""
    if not 0 <= start < stop <= len(text) or (stop - start) % 4:
        return None
    cdef const uint8_t *at = <const uint8_t *>PyBytes_AS_STRING(text) + start
    cdef size_t groups = (stop - start) // 4 - 1, padding = 0, i  # all but the last
    cdef uint32_t bits, seen = 0
    cdef uint8_t last[4]
    memcpy(last, at + 4 * groups, 4)
    while padding < 2 and last[3 - padding] == b"=":
        last[3 - padding] = b"A"
        padding += 1
    decoded = PyBytes_FromStringAndSize(NULL, 3 * groups + 3 - padding)
    cdef char *out = PyBytes_AS_STRING(decoded)
    for i in range(groups):
        bits = _group(at + 4 * i)
        seen |= bits
        memcpy(out + 3 * i, &bits, 4)  # the next group overwrites the fourth
    bits = _group(last)
    seen |= bits
    memcpy(out + 3 * groups, &bits, 3 - padding)
    return None if (<uint8_t *>&seen)[3] else decoded
