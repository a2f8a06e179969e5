"""Filters lists of headers, whose names are in lower case, and writes them out."""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.string cimport memcpy


def without(headers, frozenset names not None, bytes prefix=None):
    """Return the headers but for `names`, those that `connection` names, and any with `prefix`."""
    cdef bytes name, value
    for name, value in headers:
        if name == b"connection" and lowercase(value) != b"keep-alive":
            named = set(value.lower().replace(b" ", b"").split(b","))
            names = names.union(named - {b"content-length"})  # which frames the body
    cdef list kept = []
    for header in headers:
        name = header[0]
        if name not in names and not (prefix is not None and name.startswith(prefix)):
            kept.append(header)
    return kept


def message(bytes start_line not None, list headers not None, bytes body not None):
    """Return an HTTP/1.1 message. Its parts must already be valid."""
    cdef bytes name, value
    cdef Py_ssize_t size = len(start_line) + len(body) + 4
    cdef tuple header  # of the exact type, so no code can run and change the list
    for header in headers:
        name, value = header
        size += len(name) + len(value) + 4
    cdef bytes whole = PyBytes_FromStringAndSize(NULL, size)
    cdef char *out = _put(PyBytes_AS_STRING(whole), start_line)
    for header in headers:
        name, value = header
        out = _put(_put(_put(_put(out, b"\r\n"), name), b": "), value)
    _put(_put(out, b"\r\n\r\n"), body)
    return whole


cdef inline char *_put(char *out, bytes part) except NULL:
    memcpy(out, PyBytes_AS_STRING(part), len(part))
    return out + len(part)
