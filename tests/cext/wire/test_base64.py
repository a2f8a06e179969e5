import base64
import itertools
import random

import pytest

from kvfold.cext.wire.base64 import decode_base64


def test_it_undoes_the_standard_encoding():
    for size in [*range(1, 100), 10_000]:
        text = b"[%b]" % base64.b64encode(data := random.Random(size).randbytes(size))
        assert decode_base64(text, 1, len(text) - 1) == data


def test_any_other_character_is_refused_wherever_it_stands():
    good = b"QUJD" * 20
    for place, byte in itertools.product(range(len(good)), range(256)):
        text = good[:place] + bytes([byte]) + good[place + 1 :]
        is_valid = bytes([byte]).isalnum() or byte in (b"+/=" if place == len(good) - 1 else b"+/")
        assert decode_base64(text, 0, len(text)) == (base64.b64decode(text) if is_valid else None)


@pytest.mark.parametrize(("start", "stop"), [(0, 0), (0, 3), (-4, 4), (4, 0), (4, 8), (8, 16)])
def test_a_range_must_be_whole_groups_within_the_text(start, stop):
    assert decode_base64(b"QUJDQ===QUJD", start, stop) is None
