import json
import random
from array import array

import pytest

from kvfold.cext.wire.json_object import parse_object

CHARACTERS = (
    'a /"\\\n\t\r\b\f\0\x7f\x80é\xff\u0100\u07ff\u0800世\ud7ff\ue000\uffff\U00010000\U0010ffff'
)
NUMBERS = [0, -1, 7, 10**18 - 1, -(10**18), 2**63, -(2**64), 0.0, -0.0, 0.7, 1e-320, 1.5e300]
DAMAGE = [*(bytes([byte]) for byte in b'"\\,:[]{}u-+.eE019 \n\0\x1f\x80\xc0\xe0\xed\xf4\xff'), b""]


def random_text(rng):
    bits = [*rng.sample(CHARACTERS, 3), "plain words " * rng.randrange(4)]
    return "".join(rng.choices(bits, k=rng.randrange(8)))


def random_value(rng, depth):
    kind = rng.randrange(5 if depth else 3)
    if kind < 3:
        return [random_text(rng), rng.choice(NUMBERS), rng.choice([True, False, None])][kind]
    items = [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return items if kind == 3 else {random_text(rng): item for item in items}


def random_body(rng):
    fields = {random_text(rng): random_value(rng, 3) for _ in range(rng.randrange(4))}
    indent = rng.choice([None, 1, "\t\r"])
    return json.dumps(fields, ensure_ascii=rng.random() < 0.5, indent=indent).encode()


def assert_as_loaded(found, text):
    expected = json.loads(text)
    assert found == expected, text  # strings of different widths are unequal
    assert repr(found) == repr(expected), text


def test_usual_objects_are_parsed_as_by_the_standard_library():
    rng = random.Random(1)
    for _ in range(3000):
        text = random_body(rng)
        assert_as_loaded(parse_object(text, len(text)), text)


def test_a_damaged_object_is_declined_or_parsed_alike():
    rng, taken = random.Random(2), 0
    for _ in range(20_000):
        text = random_body(rng)
        at = rng.randrange(len(text))
        text = text[:at] + rng.choice(DAMAGE) + text[at + rng.choice([0, 1, 1, 2, 999]) :]
        if (found := parse_object(text, 1 << 20)) is not None:
            assert_as_loaded(found, text)
            taken += 1
    assert 1000 < taken < 15_000


@pytest.mark.parametrize(
    "value", [b"-0", b"1E+2", b"1e999", b'"\\/\\u00E9\\uD83D\\uDE00"', b'1, "b": 2, "a": 3']
)
def test_other_spellings_are_parsed_alike(value):
    text = b' {"a": %b} \n' % value
    assert_as_loaded(parse_object(text, 99), text)


@pytest.mark.parametrize(
    "value",
    [
        *b'01 1. .5 - +1 1e NaN nul [1,] [,] {,} {"a":1,} {"a"} {1:2} 1} "\\x" "\\u12"'.split(),
        *(b'"%b"' % each for each in (b"\\ud800", b"\\udc00", b"\\ud800\\u0041", b"\xed\xa0\x80")),
        *(b'"%b"' % each for each in (b"\xc1\xbf", b"\xe0\x9f\xbf", b"\xf4\x90\x80\x80", b"\xe4")),
        b"9" * 100,
        b"[" * 100 + b"]" * 100,
    ],
)
def test_invalid_and_rare_values_are_declined(value):
    assert parse_object(b'{"a":%b}' % value, 999) is None


@pytest.mark.parametrize("text", [b"", b"[]", b"1", b"{}\0", b"\xef\xbb\xbf{}"])
def test_only_an_object_in_plain_utf8_is_taken(text):
    assert parse_object(text, 99) is None


def test_only_the_top_fields_ids_are_an_array_and_outside_the_limit():
    fields = {"a": {"ids": [1]}, "ids": list(range(1000)), "b": "c"}
    text = json.dumps(fields).encode()
    rest = len(text) - len(json.dumps(fields["ids"]))
    assert parse_object(text, rest, "ids") == fields | {"ids": array("I", range(1000))}
    assert all(parse_object(text, limit, "ids") is None for limit in range(-1, rest))
    assert parse_object(text, rest) is None
    assert parse_object(b'{"ids": [1, -2]}', 99, "ids") == {"ids": [1, -2]}
