import random

import pytest

from kvfold.cext.fold import found_in
from kvfold.cext.page_copy import Pager


@pytest.mark.parametrize("seed", range(40))
def test_a_copy_moves_the_bytes_that_plain_python_would(seed):
    dice, count = random.Random(seed), 6
    regions = []
    for _ in range(dice.randint(1, 4)):
        offset, length, gap = dice.randrange(5), dice.randint(1, 9), dice.randrange(3)
        memory = bytearray(dice.randbytes(offset + count * (length + gap) - gap))
        regions.append((memory, offset, length + gap, length))
    blocks = [dice.choice([block, block, None]) for block in dice.sample(range(count), 4)]
    places = [
        block is not None and (number, offset + block * stride + i)
        for block in blocks
        for number, (_, offset, stride, length) in enumerate(regions)
        for i in range(length)
    ]
    cuts = sorted([0, len(places), *dice.choices(range(len(places)), k=3)])
    spans = [(300 * (3 - i), cuts[i + 1] - cuts[i]) for i in range(4)]
    in_pool = [start + i for start, length in spans for i in range(length)]

    for to_pool in (True, False):
        pool = bytearray(dice.randbytes(1200))
        wanted_pool, wanted = pool.copy(), [region[0].copy() for region in regions]
        for place, at in zip(places, in_pool, strict=True):
            if place and to_pool:
                wanted_pool[at] = wanted[place[0]][place[1]]
            elif place:
                wanted[place[0]][place[1]] = pool[at]
        Pager(regions, count).copy(blocks, pool, spans, to_pool)
        assert (pool, [region[0] for region in regions]) == (wanted_pool, wanted)


@pytest.mark.parametrize("length", [1023, 1024, 1087, 4096, 20_001])
def test_long_runs_arrive_whole_at_any_alignment_and_nothing_beside_them_changes(length):
    pages = bytearray(random.Random(length).randbytes(2 * length))
    for shift in range(64):
        pool, back = bytearray(2 * length + 128), bytearray(2 * length + 128)
        Pager([(pages, 0, length, length)], 2).copy([1, 0], pool, [(shift, 2 * length)], True)
        assert pool == bytes(shift) + pages[length:] + pages[:length] + bytes(128 - shift)
        Pager([(back, 64, length, length)], 2).copy([1, 0], pool, [(shift, 2 * length)], False)
        assert back == bytes(64) + pages + bytes(64)


@pytest.mark.parametrize(
    ("blocks", "spans", "complaint"),
    [
        ([0, 4], [(0, 8)], "block 4 is outside"),
        ([0, -1], [(0, 8)], "block -1 is outside"),
        ([0, 1], [(0, 7)], "do not hold 2 pages"),
        ([0, 1], [(0, 4), (13, 4)], "outside a pool"),
        ([0, 1], [(-1, 8)], "outside a pool"),
        ([0, 1], [(0, 12), (8, -4)], "outside a pool"),
    ],
)
def test_nothing_is_copied_if_anything_is_out_of_bounds(blocks, spans, complaint):
    pool = bytearray(16)
    with pytest.raises(ValueError, match=complaint):
        Pager([(bytearray(b"x" * 16), 0, 4, 4)], 4).copy(blocks, pool, spans, True)
    assert pool == bytes(16)


@pytest.mark.parametrize("region", [(1, 4, 4), (0, 2**62, 4), (-1, 4, 4), (12, -4, 4), (0, 4, 0)])
def test_a_region_must_lie_in_its_memory(region):
    with pytest.raises(ValueError, match="a region ends at byte"):
        Pager([(bytearray(16), *region)], 4)


def test_found_in_lays_chunks_out_for_the_fold():
    dice, groups, ranks = random.Random(1), 3, 5
    rows = [bytearray(dice.choices([0, 1], k=groups * ranks)) for _ in range(11)]
    found = found_in(rows, groups, ranks)
    wanted = [row[g * ranks + r] for g in range(groups) for row in rows for r in range(ranks)]
    assert [found.test(i) for i in range(len(found))] == wanted
    with pytest.raises(ValueError, match="row 0 has 15 flags, not 12"):
        found_in(rows, groups, 4)
