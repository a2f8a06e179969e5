"""Hashes strings as they lie in memory, since encoding them costs several times the hash."""

from cpython.buffer cimport PyBUF_READ
from cpython.memoryview cimport PyMemoryView_FromMemory
from cpython.unicode cimport PyUnicode_DATA, PyUnicode_KIND

from xxhash import xxh3_128_digest


def digest(texts, Py_ssize_t end_chars):
    """Return 16 bytes that are the same in every process. None counts as an empty string.

    Of a text that is longer than twice `end_chars`, they cover only the length and both ends.
    """
    cdef str text
    cdef Py_ssize_t length
    cdef list parts = []
    if end_chars < 0:
        raise ValueError("`end_chars` is negative")
    for each in texts:
        text = "" if each is None else each
        length = len(text)
        if length - end_chars > end_chars:
            parts.append(_of_part(text, 0, end_chars))
            parts.append(_of_part(text, length - end_chars, end_chars))
        else:
            parts.append(_of_part(text, 0, length))
    return xxh3_128_digest(b"".join(parts))


cdef bytes _of_part(str text, Py_ssize_t start, Py_ssize_t chars):
    """Equal strings have the same width, which is the least that their characters fit in."""
    cdef Py_ssize_t width = PyUnicode_KIND(text)
    cdef char *data = <char *>PyUnicode_DATA(text) + start * width
    view = PyMemoryView_FromMemory(data, chars * width, PyBUF_READ)
    return xxh3_128_digest(view, len(text) << 3 | width)
