import pytest

from kvfold.cext.net.headers import message, without
from kvfold.cext.net.replies import framed

A, B = (b"a", b"1"), (b"x-b", b"")


def test_a_header_is_dropped_by_its_name_its_prefix_or_by_connection():
    assert without([A, B, A], frozenset()) == [A, B, A]
    assert without([A, B, A], frozenset({b"a"})) == [B]
    assert without([A, B], frozenset(), b"x-") == [A]
    assert without([B, (b"connection", b"close, X-B"), A], frozenset({b"connection"})) == [A]


def test_connection_cannot_drop_the_length_that_frames_the_body():
    length = b"content-length", b"1"
    assert without([(b"connection", length[0]), length], frozenset({b"connection"})) == [length]


def test_a_message_is_written_out():
    assert message(b"GET /", [], b"") == b"GET /\r\n\r\n"
    assert message(b"GET /", [A, B], b"c") == b"GET /\r\na: 1\r\nx-b: \r\n\r\nc"


@pytest.mark.parametrize("header", [None, (b"a",), (b"a", None), (b"a", "b"), [b"a", b"b"]])
def test_what_is_not_a_header_is_refused(header):
    with pytest.raises((TypeError, ValueError)):
        message(b"GET /", [header], b"")


@pytest.mark.parametrize("size", [0, 1, 15, 16, 255, 256, 0xABCDE])
def test_a_chunk_is_framed(size):
    assert framed(b"x" * size) == b"%x\r\n%b\r\n" % (size, b"x" * size)
