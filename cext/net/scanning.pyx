"""Looks through a reply's chunks as they pass, for its usage, without parsing the rest."""

from cpython.bytes cimport PyBytes_AS_STRING
from libc.stdint cimport int64_t
from libc.string cimport memchr, memcmp
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec


cdef extern from "<string.h>":
    void *memmem(const void *text, size_t size, const void *part, size_t part_size)


cdef enum:
    KEPT_BYTES = 512  # on either side of the last marker; a usage object is shorter
    MAX_MARKER = 15  # bytes; one may start that far before a chunk
    MAX_DEPTH = 3  # of a usage object
    MAX_DIGITS = 10  # of a count
    LAST_CHUNKS = 4  # only a usage and [DONE] follow the error that ends a stream

cdef enum:
    PROMPT, CACHED, COMPLETION, INPUT, OUTPUT, CACHE_READ, CACHE_CREATION, KINDS

cdef double REPORT_S = 0.05
cdef bytes ENDING = b'_tokens"'
# Inside a JSON string, their quotes would be escaped.
cdef tuple MARKERS = (b'"prompt_tokens"', b'"input_tokens"', b'"cached_tokens"')
cdef tuple NAMES = (  # in the order of the kinds
    b'"prompt_tokens"',
    b'"cached_tokens"',
    b'"completion_tokens"',
    b'"input_tokens"',
    b'"output_tokens"',
    b'"cache_read_input_tokens"',
    b'"cache_creation_input_tokens"',
)


def has_any(bytes text not None, tuple parts not None):
    cdef bytes part
    for part in parts:
        if _find(text, part, 0) >= 0:
            return True
    return False


cdef class UsageScanner:
    """Keeps the bytes around the last sign of a usage, however the reply is cut into chunks."""

    cdef readonly Py_ssize_t events
    cdef readonly bint has_succeeded
    cdef readonly bint is_whole
    cdef bint _is_between_events  # of a stream; no usage spans two
    cdef bytes _tail
    cdef bytes _around  # the last marker
    cdef Py_ssize_t _wanted  # bytes that `_around` still lacks

    def __cinit__(self):
        self._tail = self._around = b""

    def feed(self, int status, bytes chunk not None):
        self._feed(status, chunk)

    cdef _feed(self, int status, bytes chunk):
        cdef Py_ssize_t size = len(chunk), marker
        self.events += _count_events(chunk)
        if self._is_between_events and chunk.endswith(b"\n\n") and _find_ending(chunk, 0) < 0:
            return  # as for most chunks
        self.has_succeeded = 200 <= status < 300
        if self._wanted:
            self._around += chunk[:self._wanted]
            self._wanted = max(0, self._wanted - size)
        cdef bytes seen = self._tail + chunk
        marker = _last_marker(seen, len(self._tail))
        if marker >= 0:
            self._around = seen[max(0, marker - KEPT_BYTES):marker + KEPT_BYTES]
            self._wanted = max(0, marker + KEPT_BYTES - len(seen))
        self._tail = seen[max(0, len(seen) - KEPT_BYTES - MAX_MARKER):]
        self._is_between_events = (
            not self._wanted and seen.endswith(b"}\n\n") and _find(seen, b"data:", 0) >= 0
        )

    def end(self):
        """The reply has come to its proper end."""
        self.is_whole = True

    def counts(self):
        """Return the last usage's prompt, cached and output tokens, or None if there is none."""
        cdef int64_t[KINDS] counts
        cdef Py_ssize_t start = _last_usage(self._around)
        cdef Py_ssize_t end = _end_of_object(self._around, start) if start >= 0 else -1
        if end < 0:
            return None
        _read_counts(self._around, start, end, counts)
        cached = _said(counts[CACHED] if counts[CACHED] >= 0 else counts[CACHE_READ])
        if counts[INPUT] < 0:
            return _said(counts[PROMPT]), cached, _said(counts[COMPLETION])
        # In /v1/messages, `input_tokens` leaves out what was read from the cache or written to it.
        prompt = counts[INPUT] + max(0, counts[CACHE_READ]) + max(0, counts[CACHE_CREATION])
        return prompt, cached, _said(counts[OUTPUT])


cdef class ChunkScanner:
    """Feeds a reply's chunks to `usage`, and keeps the last few.

    A subclass defines `read(chunk)`. That gets every chunk until `is_steady` is set, and then only
    one that is no comment about every 50 ms, and the comments that come while one is due.
    """

    cdef public int status  # 0 until the response begins for the client
    cdef public bint is_steady
    cdef readonly UsageScanner usage
    cdef list _last_chunks
    cdef double _due_at

    def __init__(self, UsageScanner usage not None):
        self.usage, self._last_chunks = usage, []

    def on_chunk(self, bytes chunk not None):
        cdef timespec clock
        cdef double now
        if len(self._last_chunks) == LAST_CHUNKS:  # which also fails if `__init__` has not run
            del self._last_chunks[0]
        self._last_chunks.append(chunk)
        self.usage._feed(self.status, chunk)
        if self.is_steady:
            clock_gettime(CLOCK_MONOTONIC, &clock)
            now = clock.tv_sec + 1e-9 * clock.tv_nsec
            if now < self._due_at:
                return
            if chunk and not chunk.startswith(b":"):
                self._due_at = now + REPORT_S
        self.read(chunk)

    def last_bytes(self):
        return b"".join(self._last_chunks)


cdef inline object _said(int64_t count):
    return None if count < 0 else <object>count


cdef inline Py_ssize_t _find(bytes text, bytes part, Py_ssize_t start) except -2:
    cdef Py_ssize_t size = len(text), part_size = len(part)
    cdef const char *data = PyBytes_AS_STRING(text)
    cdef void *found = memmem(data + start, size - start, PyBytes_AS_STRING(part), part_size)
    return <char *>found - data if found else -1


cdef Py_ssize_t _find_ending(bytes text, Py_ssize_t start) except -2:
    """Return the offset just after the next `ENDING`, or -1."""
    cdef const char *data = text
    cdef const char *end = data + len(text)
    cdef const char *at = data + start
    while True:
        at = <const char *>memchr(at, c"_", end - at)
        if not at or end - at < 8:
            return -1
        if memcmp(at, b'_tokens"', 8) == 0:
            return at + 8 - data
        at += 1


cdef Py_ssize_t _count_events(bytes text) except -1:
    cdef const char *at = text
    cdef const char *end = at + len(text)
    cdef Py_ssize_t count = 0
    while True:
        at = <const char *>memchr(at, c"\n", end - at)
        if not at or end - at < 2:
            return count
        count += at[1] == c"\n"
        at += 2


cdef inline bint _ends_at(const char *text, Py_ssize_t end, bytes part) except -1:
    cdef Py_ssize_t size = len(part)
    return size <= end and memcmp(text + end - size, PyBytes_AS_STRING(part), size) == 0


cdef Py_ssize_t _last_marker(bytes text, Py_ssize_t old) except -2:
    """Return where the last marker starts that is not wholly in the first `old` bytes, or -1."""
    cdef Py_ssize_t last = -1, end = _find_ending(text, max(0, old - len(ENDING) + 1))
    cdef bytes marker
    while end >= 0:
        for marker in MARKERS:
            if _ends_at(text, end, marker):
                last = end - len(marker)
        end = _find_ending(text, end)
    return last


# The scans below stop at the zero byte that follows the contents of every `bytes`.
cdef inline Py_ssize_t _past_space(const char *text, Py_ssize_t at) noexcept:
    while text[at] == c" " or c"\t" <= text[at] <= c"\r":
        at += 1
    return at


cdef inline Py_ssize_t _value_after(const char *text, Py_ssize_t at) noexcept:
    """Return where the value starts whose key ends at `at`, or -1 if that was no key."""
    at = _past_space(text, at)
    return _past_space(text, at + 1) if text[at] == c":" else -1


cdef Py_ssize_t _last_usage(bytes text) except -2:
    """Return the offset just after the brace that opens the last usage, or -1."""
    cdef const char *data = text
    cdef Py_ssize_t last = -1, value, key = _find(text, b'"usage"', 0)
    while key >= 0:
        value = _value_after(data, key + len(b'"usage"'))
        if value >= 0 and data[value] == c"{":
            last = value + 1
        key = _find(text, b'"usage"', key + 1)
    return last


cdef Py_ssize_t _end_of_object(bytes text, Py_ssize_t start) except -2:
    cdef const char *data = text
    cdef Py_ssize_t at, depth = 1
    for at in range(start, len(text)):
        depth += (data[at] == c"{") - (data[at] == c"}")
        if not 0 < depth <= MAX_DEPTH:
            return -1 if depth else at
    return -1


cdef _read_counts(bytes text, Py_ssize_t start, Py_ssize_t stop, int64_t *counts):
    """Set each kind's count to the last whole number under its name, or to -1."""
    cdef const char *data = text
    cdef Py_ssize_t kind, first, at, end = _find_ending(text, start)
    cdef int64_t count
    for kind in range(KINDS):
        counts[kind] = -1
    while 0 <= end <= stop:
        first = at = _value_after(data, end)
        count = 0
        while at >= 0 and c"0" <= data[at] <= c"9" and at - first < MAX_DIGITS:
            count = 10 * count + data[at] - c"0"
            at += 1
        if at > first and data[_past_space(data, at)] in b",}":
            for kind in range(KINDS):
                if _ends_at(data, end, NAMES[kind]):
                    counts[kind] = count
        end = _find_ending(text, end)
