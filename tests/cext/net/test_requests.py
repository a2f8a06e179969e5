import pytest

from kvfold.cext.net.requests import BadRequest, RequestReader

POST = b"POST /a%20b?c=d HTTP/1.1\r\nHost: h \t\r\n"
SIZED = POST + b"content-length: 2\r\n\r\nab"
CHUNKED = POST + b"transfer-encoding: chunked\r\n\r\n1\r\na\r\n1\r\nb\r\n0\r\nx: y\r\n\r\n"
UPGRADING = POST + b"connection: upgrade\r\nupgrade: h2c\r\ncontent-length: 2\r\n\r\nab"


def read(pieces):
    """Each request's scope, whether it keeps alive and expects, its body, and if more follows."""
    requests = []

    def on_more(body, has_more):
        requests[-1][3:] = requests[-1][3] + body, has_more

    reader = RequestReader({"type": "http"}, lambda *all: requests.append(list(all)), on_more)
    for piece in pieces:
        reader.feed(piece)
    reader.close()
    return requests


@pytest.mark.parametrize("sent", [SIZED, CHUNKED, UPGRADING])
def test_requests_are_read_however_they_are_cut(sent):
    data = sent * 2 + b"GET / HTTP/1.0\r\nconnection: keep-alive\r\n\r\n"
    first, second, last = requests = read([data])
    for at in range(len(data)):
        assert read([data[:at], data[at:]]) == requests
    assert first == second
    assert first[1:] == [True, False, b"ab", False]
    scope, headers = first[0], dict(first[0].pop("headers"))
    assert (headers[b"host"], b"x" in headers, b"upgrade" in headers) == (b"h", False, False)
    assert scope == {
        "type": "http",
        "http_version": "1.1",
        "method": "POST",
        "path": "/a b",
        "raw_path": b"/a%20b",
        "query_string": b"c=d",
    }
    assert (last[0]["path"], last[0]["http_version"], last[1]) == ("/", "1.0", False)


def test_a_head_is_handed_over_before_its_body():
    ((_, *rest),) = read([POST + b"Expect: 100-Continue\r\ncontent-length: 2\r\n\r\n"])
    assert rest == [True, True, b"", True]


@pytest.mark.parametrize(
    "sent", [b"\0", b"CONNECT h:1 HTTP/1.1\r\n\r\n", b"GET /\xff HTTP/1.1\r\n\r\n", POST + b"a\r\n"]
)
def test_what_is_not_a_request_is_refused(sent):
    with pytest.raises(BadRequest):
        read([sent])
