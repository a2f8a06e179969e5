"""Splits a text before any of a few marks, at the speed of `memchr` where they start alike."""

import array

from cpython cimport array
from cpython.unicode cimport (
    PyUnicode_DATA,
    PyUnicode_GET_LENGTH,
    PyUnicode_KIND,
    PyUnicode_Substring,
)
from libc.string cimport memchr

cdef enum:
    LONG_CHARS = 1 << 16  # more are searched without the GIL


cdef struct Text:
    const char *data
    int width  # bytes a character
    Py_ssize_t length


cdef class Splitter:
    """Marks start with an ASCII character. No segment but the last is shorter than `min_chars`."""

    cdef array.array _marks  # each one's length, then its characters
    cdef const unsigned int *_start
    cdef const unsigned int *_end
    cdef unsigned char[128] _is_first
    cdef int _only_first  # or -1
    cdef Py_ssize_t _min_chars

    def __cinit__(self, marks, Py_ssize_t min_chars):
        if min_chars < 1 or not all([mark and mark[0].isascii() for mark in marks]):
            raise ValueError("marks must start with ASCII, and `min_chars` must be positive")
        self._marks = array.array("I")
        firsts = set()
        for mark in marks:
            self._marks.extend([len(mark), *map(ord, mark)])
            firsts.add(ord(mark[0]))
        for first in firsts:
            self._is_first[first] = True
        self._only_first = firsts.pop() if len(firsts) == 1 else -1
        self._start = self._marks.data.as_uints
        self._end = self._start + len(self._marks) if self._marks else self._start
        self._min_chars = min_chars

    def split(self, str text not None):
        """Return the segments of `text`. Appending to `text` changes only its last segment."""
        cdef Text view = Text(
            <const char *>PyUnicode_DATA(text), PyUnicode_KIND(text), PyUnicode_GET_LENGTH(text)
        )
        cdef Py_ssize_t start = 0, end
        segments = []
        while self._start != self._end and view.length - start > self._min_chars:
            end = self._find(&view, start + self._min_chars, LONG_CHARS)
            if end < 0:
                with nogil:
                    end = self._find(&view, start + self._min_chars + LONG_CHARS, view.length)
            if end == view.length:
                break
            segments.append(PyUnicode_Substring(text, start, end))
            start = end
        segments.append(PyUnicode_Substring(text, start, view.length))
        return segments

    cdef Py_ssize_t _find(self, Text *text, Py_ssize_t at, Py_ssize_t chars) noexcept nogil:
        """Return where the next mark starts, or the text's length; -1 if not within `chars`."""
        cdef Py_ssize_t stop = at + min(chars, text.length - at)
        cdef const char *found
        cdef unsigned int first
        while at < stop:
            if self._only_first >= 0:  # a byte of another character may match, which is harmless
                found = <const char *>memchr(
                    text.data + at * text.width, self._only_first, (stop - at) * text.width
                )
                if not found:
                    break
                at = (found - text.data) >> (text.width >> 1)
            first = _char(text, at)
            if first < 128 and self._is_first[first] and self._has_mark(text, at):
                return at
            at += 1
        return stop if stop == text.length else -1

    cdef bint _has_mark(self, Text *text, Py_ssize_t at) noexcept nogil:
        cdef const unsigned int *mark = self._start
        cdef Py_ssize_t same, length
        while mark < self._end:
            same, length = 0, mark[0]
            if length <= text.length - at:
                while same < length and mark[1 + same] == _char(text, at + same):
                    same += 1
                if same == length:
                    return True
            mark += 1 + length
        return False


cdef inline unsigned int _char(Text *text, Py_ssize_t at) noexcept nogil:
    if text.width == 1:
        return (<const unsigned char *>text.data)[at]
    if text.width == 2:
        return (<const unsigned short *>text.data)[at]
    return (<const unsigned int *>text.data)[at]
