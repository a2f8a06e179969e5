"""Reads a pod's replies, which httptools parses, and writes a stream's chunks on to a client."""

import httptools

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.string cimport memcpy

from kvfold.cext.net.headers cimport lowercase

cdef enum:
    MAX_FRAMING = 256 << 10  # bytes in a row that are not of the body
    MAX_UNREAD = 64 << 10  # beyond this, reading from the pod is paused


cdef class ChunkWriter:
    """Shows each chunk to `on_chunk`, passes it through any `edit`, and writes it with framing."""

    cdef public bint is_blocked  # its owner sets this once a write would have to wait, or fail
    cdef object _write, _on_chunk, _edit

    def __init__(self, write, on_chunk, edit):
        self._write, self._on_chunk, self._edit = write, on_chunk, edit

    cdef _pass_on(self, bytes chunk):
        self._on_chunk(chunk)
        if self._edit is not None:
            chunk = self._edit(chunk, False)
        if chunk:
            self._write(framed(chunk))


cpdef bytes framed(bytes chunk):
    """Return it as a chunk of the chunked transfer coding. An empty one ends the body."""
    cdef size_t size = len(chunk), digits = 1, i
    cdef const char *names = b"0123456789abcdef"
    while digits < 16 and size >> 4 * digits:
        digits += 1
    cdef bytes whole = PyBytes_FromStringAndSize(NULL, digits + size + 4)
    cdef char *out = PyBytes_AS_STRING(whole)
    for i in range(digits):
        out[digits - 1 - i] = names[size >> 4 * i & 15]
    memcpy(out + digits, b"\r\n", 2)
    memcpy(out + digits + 2, PyBytes_AS_STRING(chunk), size)
    memcpy(out + digits + 2 + size, b"\r\n", 2)
    return whole


cdef class ReplyReader:
    """The reading half of a protocol, for one reply at a time. The parser calls the `on_` methods.

    A subclass sets `transport`, and defines `fail(cause)`.
    """

    cdef public object transport
    cdef public object error  # which the reader gets after the data
    cdef public bint is_whole  # the reply has all come, though some may be unread
    cdef readonly int status
    cdef readonly list headers  # their names in lower case
    cdef readonly bint is_stream  # of server-sent events
    cdef readonly bint is_sized  # by `content-length`
    cdef readonly bint has_received
    cdef object _create_future, _parser, _waiter
    cdef ChunkWriter _writer
    cdef list _chunks
    cdef Py_ssize_t _unread, _framing
    cdef bint _keeps_alive

    def __init__(self, loop):
        self.is_whole, self.headers, self._chunks = True, [], []
        self._create_future = loop.create_future
        self._parser = httptools.HttpResponseParser(self)

    def expect_reply(self):
        self.status, self.headers, self._framing = 0, [], 0
        self.is_whole = self.is_stream = self.is_sized = False
        self.has_received = self._keeps_alive = False

    def wait_for_data(self, ChunkWriter writer=None):
        """Return a future that is done when more of the reply, or an error, has come.

        Until it is blocked, `writer` takes each chunk but the last, and the reader is not woken.
        """
        if self.error is not None:
            raise self.error
        self._waiter, self._writer = self._create_future(), writer
        return self._waiter

    def take(self):
        """Return the bytes of the body that have come since the last call."""
        if self._unread > MAX_UNREAD and not self.transport.is_closing():
            self.transport.resume_reading()
        self._unread = 0
        return self._joined()

    def has_data(self):
        return self.is_whole or len(self._chunks) > 0

    def has_begun(self):
        """Whether the head has come, and if it promises a successful body, the first of that."""
        if self.status == 200 and (self.is_stream or self.is_sized):
            return self.is_whole or len(self._chunks) > 0
        return self.status != 0

    def can_be_reused(self):
        """Return whether both ways are idle. A pod may reply before it has read the request."""
        if not self._keeps_alive or self._chunks or self.transport.is_closing():
            return False
        return not self.transport.get_write_buffer_size()

    def wake(self):
        """Wake the reader, if one waits, and forget it."""
        waiter, self._waiter, self._writer = self._waiter, None, None
        if waiter is not None and not waiter.done():
            waiter.set_result(None)

    def stop_parsing(self):
        self._parser = None  # it refers back to this

    def data_received(self, bytes data not None):
        if self.is_whole or self.error is not None:
            return self.fail("it sent what nobody asked for")
        self.has_received = True
        cdef Py_ssize_t before = len(self._chunks)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            return self.fail("it is not valid HTTP")
        self._framing = 0 if len(self._chunks) > before else self._framing + len(data)
        if self._framing > MAX_FRAMING:
            return self.fail("its headers are too long")
        cdef ChunkWriter writer = self._writer
        if self._chunks:
            if writer is not None and not (writer.is_blocked or self.is_whole):
                return writer._pass_on(self._joined())
            self._unread += len(data)
            if self._unread > MAX_UNREAD:
                self.transport.pause_reading()
        if self.has_begun():
            self.wake()

    def on_message_begin(self):
        if self.is_whole:
            raise ValueError

    def on_header(self, bytes name not None, bytes value not None):
        if self.status:  # it is a trailer
            return
        name = lowercase(name)
        if name == b"content-type":
            self.is_stream = value.startswith(b"text/event-stream")
        elif name == b"content-length":
            self.is_sized = True
        self.headers.append((name, value))

    def on_headers_complete(self):
        cdef int status = self._parser.get_status_code()
        if not 100 <= status < 600:
            raise ValueError
        if status < 200:  # the real reply follows
            self.headers, self.is_stream, self.is_sized = [], False, False
        else:
            self.status = status

    def on_body(self, bytes chunk not None):
        self._chunks.append(chunk)

    def on_message_complete(self):
        if self.status:
            self.is_whole, self._keeps_alive = True, self._parser.should_keep_alive()

    cdef bytes _joined(self):
        if len(self._chunks) == 1:
            return self._chunks.pop()
        chunks, self._chunks = self._chunks, []
        return b"".join(chunks)
