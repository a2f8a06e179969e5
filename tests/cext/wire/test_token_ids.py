import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvfold.cext.wire.token_ids import read_ids

EDGES = [10**digits + change for digits in range(10) for change in (-1, 0)] + [2**32 - 1]
IDS = st.sampled_from(EDGES) | st.integers(0, 200_000) | st.integers(0, 2**32 - 1)
SPACE = st.text(" \t\n\r", max_size=2)
ODD = ["00", "01", "-1", "1.0", "1e3", "4294967296", "9" * 30, "", "[", "]", "/", ":", "\0", "é"]


def oracle(text):
    end = text.find(b"]") + 1
    try:
        ids = json.loads(text[:end])
    except ValueError:
        return None
    is_plain = b"-" not in text[:end] and all(type(i) is int and i < 2**32 for i in ids)
    return (ids, end) if ids and is_plain else None


def native(text):
    found = read_ids(text, 1)
    return found and (found[0].tolist(), found[1])


@given(st.lists(st.tuples(SPACE, IDS, SPACE), min_size=1, max_size=40))
def test_ids_are_read_whatever_their_width_and_spacing(items):
    text = "[" + ",".join(f"{before}{id_}{after}" for before, id_, after in items) + "]"
    assert native(text.encode() + b", 7]") == ([id_ for _, id_, _ in items], len(text))


@given(st.lists(IDS.map(str) | st.sampled_from([*ODD, *",,,, "]), max_size=12), st.booleans())
def test_it_takes_what_json_takes_for_ids_and_nothing_else(pieces, with_commas):
    text = ("[" + ("," if with_commas else "").join(pieces) + "]").encode()
    assert native(text) == oracle(text)


@pytest.mark.parametrize("place", range(24))
def test_any_byte_in_any_place(place):
    for byte in range(256):
        text = bytearray(b"[1234567,1,22,123456789,333,4444]")
        text[1 + place] = byte
        assert native(bytes(text)) == oracle(bytes(text))


@pytest.mark.parametrize("comma", [",", ", "])
def test_a_long_array_is_read_like_a_short_one_whatever_is_put_into_it(comma):
    ids = [1, 22, 333, *EDGES[:17], *[0] * 40, *range(99_990, 100_010)]
    plain = ("[" + comma.join(map(str, ids)) + "]").encode()
    assert native(plain) == (ids, len(plain))
    for place in range(1, len(plain)):
        for piece in *ODD, ",", " ", "0", "1", "\n":
            for replaced in 0, 1:
                text = plain[:place] + piece.encode() + plain[place + replaced :]
                assert native(text) == oracle(text)


@pytest.mark.parametrize(("text", "start"), [(b"[1,2", 1), (b"[1]", 9), (b"[1]", -2), (b"", 0)])
def test_it_reads_nothing_outside_the_text(text, start):
    assert read_ids(text, start) is None
