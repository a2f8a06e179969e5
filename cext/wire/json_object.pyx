"""Parses a request's JSON. Most of it is long strings with escapes, or token ids.

Other parsers unescape a string byte by byte and then decode it, which takes far longer.
This one declines whatever is invalid or rare, so errors are the standard library's to word.
"""

cimport cython
from cpython.conversion cimport PyOS_string_to_double
from cpython.unicode cimport PyUnicode_DATA, PyUnicode_KIND, PyUnicode_New
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcmp

from kvfold.cext.base.machine cimport load_big_endian, reverse_bytes, trailing_zeros

from .token_ids import read_ids

cdef extern from *:
    """
    typedef signed char Bytes __attribute__((vector_size(16), aligned(1)));
    static inline void mark_stops(const uint8_t *at, int stops_at_wide, uint8_t *marks) {
        Bytes bytes = *(const Bytes *)at;
        Bytes odd = stops_at_wide ? bytes < 0x20 : (bytes & -0x20) == 0;
        *(Bytes *)marks = odd | (bytes == '"') | (bytes == '\\\\');
    }
    """
    void mark_stops(const uint8_t *at, bint stops_at_wide, uint8_t *marks) noexcept

cdef enum:
    MAX_DEPTH = 64
    MAX_DIGITS = 64
    NAMES = 512
    INVALID = 0x110000  # as a character

ctypedef fused Unit:
    uint8_t
    uint16_t
    uint32_t

cdef list _names = [""] * NAMES  # that were seen lately, and are plain ASCII


class _Declined(Exception):
    pass


def parse_object(bytes text not None, Py_ssize_t max_bytes, str ids_in=None):
    """Return what `json.loads` would for an object in UTF-8, or None if that must be asked.

    Token ids in the field `ids_in` come as an array, and do not count towards `max_bytes`.
    """
    cdef _Parser parser = _Parser.__new__(_Parser)
    parser.text, parser.ids_in, parser.start = text, ids_in, text
    parser.at, parser.end = parser.start, parser.start + max(0, min(len(text), max_bytes))
    try:
        fields = parser.object(0) if parser.takes(c"{") else None
    except _Declined:
        return None
    parser.peek()
    return fields if parser.at == parser.start + len(text) else None


@cython.final
@cython.no_gc
cdef class _Parser:
    cdef bytes text
    cdef str ids_in
    cdef const uint8_t *start
    cdef const uint8_t *at
    cdef const uint8_t *end

    cdef uint8_t peek(self) noexcept:
        """Skip any space, and return the next byte, or 0 at the end."""
        while self.at < self.end and self.at[0] in b" \t\n\r":
            self.at += 1
        return self.at[0] if self.at < self.end else 0

    cdef bint takes(self, uint8_t byte) noexcept:
        if self.peek() != byte:
            return False
        self.at += 1
        return True

    cdef int expect(self, uint8_t byte) except -1:
        if not self.takes(byte):
            raise _Declined
        return 0

    cdef bint takes_word(self, const char *word, Py_ssize_t length) noexcept:
        if self.end - self.at < length or memcmp(self.at, word, length):
            return False
        self.at += length
        return True

    cdef value(self, int depth):
        if self.takes(c'"'):
            return self.string()
        if depth < MAX_DEPTH and self.takes(c"{"):
            return self.object(depth)
        if depth < MAX_DEPTH and self.takes(c"["):
            return self.array(depth)
        if self.takes_word("true", 4):
            return True
        if self.takes_word("false", 5):
            return False
        return None if self.takes_word("null", 4) else self.number()

    cdef dict object(self, int depth):
        cdef dict members = {}
        while not self.takes(c"}"):
            if members:
                self.expect(c",")
            self.expect(c'"')
            name = self.name()
            self.expect(c":")
            ids = self.ids() if depth == 0 and name == self.ids_in else None
            members[name] = self.value(depth + 1) if ids is None else ids
        return members

    cdef list array(self, int depth):
        cdef list items = []
        while not self.takes(c"]"):
            if items:
                self.expect(c",")
            items.append(self.value(depth + 1))
        return items

    cdef ids(self):
        if self.peek() != c"[" or not (found := read_ids(self.text, self.at + 1 - self.start)):
            return None
        cdef Py_ssize_t stop = found[1]
        self.end = self.start + min(len(self.text), stop + (self.end - self.at))
        self.at = self.start + stop
        return found[0]

    cdef number(self):
        cdef const uint8_t *first = self.at
        cdef bint is_negative = self.takes_word("-", 1)
        if not self.takes_word("0", 1):
            self.skip_digits()
        cdef const uint8_t *after_whole = self.at
        if self.takes_word(".", 1):
            self.skip_digits()
        if self.takes_word("e", 1) or self.takes_word("E", 1):
            if not self.takes_word("+", 1):
                self.takes_word("-", 1)
            self.skip_digits()
        if self.at - first > MAX_DIGITS:
            raise _Declined
        if self.at > after_whole:
            digits = first[:self.at - first]
            return PyOS_string_to_double(digits, NULL, NULL)
        if self.at - first > 18:
            return int(first[:self.at - first])
        cdef int64_t whole = 0
        cdef Py_ssize_t i
        for i in range(is_negative, self.at - first):
            whole = 10 * whole + (first[i] - c"0")
        return -whole if is_negative else whole

    cdef int skip_digits(self) except -1:
        cdef const uint8_t *first = self.at
        while self.at < self.end and c"0" <= self.at[0] <= c"9":
            self.at += 1
        if self.at == first:
            raise _Declined
        return 0

    cdef str name(self):
        """Names repeat, so most need not be made and hashed again."""
        cdef const uint8_t *first = self.at
        cdef const uint8_t *stop = _next_stop(first, self.end, True)
        cdef Py_ssize_t length = stop - first
        if not 0 < length <= 32 or stop == self.end or stop[0] != c'"':
            return self.string()
        cdef Py_ssize_t slot = (length + 7 * first[0] + 61 * first[length // 2] + stop[-1]) % NAMES
        cdef str name = _names[slot]
        if len(name) == length and not memcmp(PyUnicode_DATA(name), first, length):
            self.at = stop + 1
        else:
            name = _names[slot] = self.string()
        return name

    cdef str string(self):
        """Measure the string, whose quote has been taken, and then write it in place."""
        cdef const uint8_t *first = self.at
        cdef const uint8_t *at = first
        cdef const uint8_t *stop
        cdef Py_ssize_t length = 0
        cdef uint32_t widest = 0
        while True:
            stop = _next_stop(at, self.end, True)
            length, at = length + (stop - at), stop
            if at < self.end and at[0] >= 0x80:
                stop = _next_stop(at, self.end, False)
                length, at = length + _measure_utf8(at, stop - at, &widest), stop
            if at == self.end or at[0] < 0x20 or widest == INVALID:
                raise _Declined
            if at[0] == c'"':
                break
            length, widest = length + 1, max(widest, _read_escape(&at, self.end))
        cdef str text = PyUnicode_New(length, widest)
        if PyUnicode_KIND(text) == 1:
            _write(<uint8_t *>PyUnicode_DATA(text), first, at)
        elif PyUnicode_KIND(text) == 2:
            _write(<uint16_t *>PyUnicode_DATA(text), first, at)
        else:
            _write(<uint32_t *>PyUnicode_DATA(text), first, at)
        self.at = at + 1
        return text


cdef Py_ssize_t _measure_utf8(const uint8_t *at, Py_ssize_t size, uint32_t *widest) noexcept:
    """Return how many characters start in these bytes. If they are valid, `widest` will do."""
    cdef Py_ssize_t i, count = 0
    cdef uint8_t top = 0
    for i in range(size):
        top = max(top, at[i])
        count += at[i] & 0xC0 != 0x80
    cdef uint32_t least = 0x10000 if top >= 0xF0 else 0x100 if top >= 0xC4 else 0x80
    widest[0] = max(widest[0], least)
    return count


cdef int _write(Unit *out, const uint8_t *at, const uint8_t *end) except -1:
    """Write a string that has been measured, which checked all but its UTF-8."""
    cdef Py_ssize_t i, plain
    cdef uint32_t code
    while at < end:
        if at[0] >= 0x80:
            if (code := _read_utf8(&at, end)) == INVALID:
                raise _Declined
        elif at[0] == c"\\":
            code = _read_escape(&at, end)
        elif _is_stop(at[1], True):  # such as a space between wide characters
            code, at = at[0], at + 1
        else:
            plain = _next_stop(at, end, True) - at
            for i in range(plain):
                out[i] = at[i]
            at, out = at + plain, out + plain
            continue
        out[0] = <Unit>code
        out += 1
    return 0


cdef inline const uint8_t *_next_stop(const uint8_t *at, const uint8_t *end, bint wide) noexcept:
    """Find a quote, a backslash, a control character or, if `wide`, a byte outside ASCII."""
    cdef uint8_t[16] marks
    cdef uint64_t low, high
    if at < end and at[0] == c"\\":  # as it always is in some languages
        return at
    while end - at >= 16:
        mark_stops(at, wide, marks)
        low, high = reverse_bytes(load_big_endian(marks)), reverse_bytes(load_big_endian(marks + 8))
        if low | high:
            return at + (trailing_zeros(low) >> 3 if low else 8 + (trailing_zeros(high) >> 3))
        at += 16
    while at < end and not _is_stop(at[0], wide):
        at += 1
    return at


cdef inline bint _is_stop(uint8_t byte, bint wide) noexcept:
    return (wide and byte >= 0x80) or byte < 0x20 or byte == c'"' or byte == c"\\"


cdef inline uint32_t _read_escape(const uint8_t **cursor, const uint8_t *end) noexcept:
    """Return the character after the backslash at the cursor, or INVALID, as for half a pair."""
    cdef const uint8_t *at = cursor[0]
    cdef uint32_t code, low
    if end - at >= 2 and at[1] != c"u":
        cursor[0] += 2
        return _unescaped(at[1])
    code = _hex_escape(at, end)
    if 0xD800 <= code < 0xDC00 and 0xDC00 <= (low := _hex_escape(at + 6, end)) < 0xE000:
        cursor[0] += 12
        return 0x10000 + ((code - 0xD800) << 10) + (low - 0xDC00)
    if code == INVALID or 0xD800 <= code < 0xE000:
        return INVALID
    cursor[0] += 6
    return code


cdef inline uint32_t _unescaped(uint8_t letter) noexcept:
    if letter == c"n":
        return c"\n"
    if letter in b'"\\/':
        return letter
    if letter == c"t":
        return c"\t"
    if letter == c"r":
        return c"\r"
    return 8 if letter == c"b" else 12 if letter == c"f" else INVALID


cdef uint8_t[256] HEX_VALUES = [
    int(chr(byte), 16) if chr(byte) in "0123456789abcdefABCDEF" else 16 for byte in range(256)
]


cdef inline uint32_t _hex_escape(const uint8_t *at, const uint8_t *end) noexcept:
    if end - at < 6 or at[0] != c"\\" or at[1] != c"u":
        return INVALID
    cdef uint32_t a = HEX_VALUES[at[2]], b = HEX_VALUES[at[3]]
    cdef uint32_t c = HEX_VALUES[at[4]], d = HEX_VALUES[at[5]]
    return INVALID if (a | b | c | d) & 16 else a << 12 | b << 8 | c << 4 | d


cdef inline uint32_t _read_utf8(const uint8_t **cursor, const uint8_t *end) noexcept:
    cdef const uint8_t *at = cursor[0]
    cdef uint32_t code, least, wrong
    if 0xE0 <= at[0] < 0xF0 and end - at >= 3:
        code = (at[0] & 0x0F) << 12 | (at[1] & 0x3F) << 6 | at[2] & 0x3F
        least, wrong = 0x800, (at[1] ^ 0x80) | (at[2] ^ 0x80)
        cursor[0] += 3
    elif 0xC0 <= at[0] < 0xE0 and end - at >= 2:
        code, least, wrong = (at[0] & 0x1F) << 6 | at[1] & 0x3F, 0x80, at[1] ^ 0x80
        cursor[0] += 2
    elif 0xF0 <= at[0] < 0xF8 and end - at >= 4:
        code = (at[0] & 0x07) << 18 | (at[1] & 0x3F) << 12 | (at[2] & 0x3F) << 6 | at[3] & 0x3F
        least, wrong = 0x10000, (at[1] ^ 0x80) | (at[2] ^ 0x80) | (at[3] ^ 0x80)
        cursor[0] += 4
    else:
        return INVALID
    return INVALID if wrong & 0xC0 or not least <= code < INVALID or code >> 11 == 0x1B else code
