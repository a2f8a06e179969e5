"""Turns a client's bytes into ASGI scopes and bodies. httptools parses them."""

from urllib.parse import unquote

import httptools

from kvfold.cext.net.headers cimport lowercase


class BadRequest(Exception):
    pass


cdef class RequestReader:
    """Reads one connection's requests. The parser calls the `on_` methods.

    `on_request` gets a scope, whether the connection may be kept, whether the client expects
    "100 Continue", the body so far, and whether more of it follows. `on_more` gets the last two.
    """

    cdef readonly Py_ssize_t framing  # bytes in a row that are not of a body
    cdef readonly Py_ssize_t uploaded  # bytes of bodies
    cdef object _parser, _on_request, _on_more
    cdef dict _common  # to all of the connection's scopes
    cdef dict _last  # the same, and what the last request's first line said
    cdef tuple _last_line
    cdef dict _scope  # until `on_request` has had it
    cdef list _headers  # None after the head
    cdef list _chunks
    cdef bytes _url
    cdef bytes _plain_head  # of a request that offers an upgrade, without the offer
    cdef bint _keeps_alive, _expects_continue, _offers_upgrade

    def __init__(self, dict common not None, on_request, on_more):
        self._common, self._on_request, self._on_more = common, on_request, on_more
        self._chunks = []
        self._start_parser()

    def feed(self, bytes data not None):
        """Raises `BadRequest`, after which the connection is of no more use."""
        self.framing += len(data)
        while data:
            try:
                self._parser.feed_data(data)
                break
            except httptools.HttpParserError:
                raise BadRequest("Invalid HTTP request received.") from None
            except httptools.HttpParserUpgrade as upgrade:
                # The parser has passed over the body, so it gets the request again with no offer.
                if self._plain_head is None:
                    raise BadRequest("CONNECT is not supported.") from None
                data, self._plain_head = self._plain_head + data[upgrade.args[0]:], None
                self._start_parser()
        if self._scope is not None or self._chunks:
            self._hand_over(True)

    def close(self):
        """Drop all that refers back to this or to the connection."""
        self._parser = self._on_request = self._on_more = None
        self._common = self._last = self._scope = None

    def on_message_begin(self):
        self._url, self._headers, self._expects_continue = b"", [], False

    def on_url(self, bytes part not None):
        self._url += part

    def on_header(self, bytes name not None, bytes value not None):
        if self._headers is None:  # it is a trailer
            return
        name = lowercase(name)
        if value.endswith(b" ") or value.endswith(b"\t"):
            value = value.rstrip(b" \t")
        if name == b"expect" and value.lower() == b"100-continue":
            self._expects_continue = True
        self._headers.append((name, value))

    def on_headers_complete(self):
        parser, headers, self._headers = self._parser, self._headers, None
        method, version = parser.get_method(), parser.get_http_version()
        self._offers_upgrade = parser.should_upgrade()
        if self._offers_upgrade:
            if method != b"CONNECT":
                first = b" ".join([method, self._url, b"HTTP/" + version.encode()])
                lines = [b": ".join(header) for header in headers if header[0] != b"upgrade"]
                self._plain_head = b"\r\n".join([first, *lines, b"", b""])
            return
        line = method, self._url, version
        if line != self._last_line:
            self._last, self._last_line = self._common | _scope_of(method, self._url, version), line
        self._scope = self._last.copy()
        self._scope["headers"] = headers
        self._keeps_alive = version != "1.0" and parser.should_keep_alive()

    def on_body(self, bytes chunk not None):
        self.framing, self.uploaded = 0, self.uploaded + len(chunk)
        self._chunks.append(chunk)

    def on_message_complete(self):
        self.framing = 0
        if not self._offers_upgrade:
            self._hand_over(False)

    cdef _hand_over(self, bint has_more):
        body = self._chunks.pop() if len(self._chunks) == 1 else b"".join(self._chunks)
        del self._chunks[:]
        scope, self._scope = self._scope, None
        if scope is None:
            self._on_more(body, has_more)
        else:
            self._on_request(scope, self._keeps_alive, self._expects_continue, body, has_more)

    cdef _start_parser(self):
        self._parser = httptools.HttpRequestParser(self)
        if hasattr(self._parser, "set_dangerous_leniencies"):  # from httptools 0.6.3
            # A request that says "close" is answered, whatever follows it.
            self._parser.set_dangerous_leniencies(lenient_data_after_close=True)


cdef dict _scope_of(method, target, version):
    url = httptools.parse_url(target)
    return {
        "http_version": version,
        "method": method.decode("ascii"),
        "path": unquote(url.path.decode("ascii")),
        "raw_path": url.path,
        "query_string": url.query or b"",
    }
