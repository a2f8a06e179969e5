import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvfold.cext.fold import (
    Bitmap,
    TrimPolicy,
    fold,
    fold_unfold,
    fold_unfold_ranked,
    highest_set_bit,
    merge_bitmaps,
    select_retained,
    unfold,
    unfold_range,
)


def bitmap(bits):
    made = Bitmap(len(bits))
    for i, bit in enumerate(bits):
        if int(bit):
            made.set(i)
    return made


def bits_of(made):
    return [made.test(i) for i in range(len(made))]


def needs(length, window):
    return [j for j in range(length) if window <= 0 or j >= length - window]


def plain_fold(found, chunks, ranks, windows):
    return [
        all(
            found[(g * chunks + j) * ranks + r]
            for g, window in enumerate(windows)
            for j in needs(length, window)
            for r in range(ranks)
        )
        for length in range(1, chunks + 1)
    ]


def plain_unfold(hit, chunks, ranks, windows):
    needed = [set(needs(min(hit, chunks), window)) for window in windows]
    return [j in group for group in needed for j in range(chunks) for _ in range(ranks)]


@st.composite
def bit_lists(draw, size):
    """From nearly empty to full, since uniform bits would never make a long hit."""
    dice = draw(st.randoms(use_true_random=True))
    density = draw(st.sampled_from([0.05, 0.5, 0.9, 0.99, 1]))
    return [dice.random() < density for _ in range(size)]


@st.composite
def layouts(draw):
    chunks = draw(st.integers(0, 140) | st.sampled_from([63, 64, 65, 128]))
    ranks = draw(st.integers(1, 3))
    windows = draw(st.lists(st.integers(-1, 9) | st.integers(60, 150), min_size=1, max_size=4))
    return draw(bit_lists(chunks * ranks * len(windows))), chunks, ranks, windows


@given(layouts())
def test_the_fold_equals_the_plain_one(layout):
    found, *shape = layout
    served = plain_fold(*layout)
    hit = max((j + 1 for j, bit in enumerate(served) if bit), default=0)
    assert fold(bitmap(found), *shape) == bitmap(served)
    assert highest_set_bit(bitmap(served)) == hit - 1
    assert fold_unfold_ranked(bitmap(found), *shape) == (hit, bitmap(plain_unfold(hit, *shape)))


@given(layouts(), st.integers(-2, 160))
def test_the_unfold_equals_the_plain_one(layout, hit):
    assert bits_of(unfold(hit, *layout[1:])) == plain_unfold(hit, *layout[1:])


@given(st.integers(0, 200).flatmap(lambda n: st.tuples(bit_lists(n), bit_lists(n))))
def test_bitmaps_equal_lists_of_bits(pair):
    a, b = pair
    union = [x or y for x, y in zip(a, b, strict=True)]
    run = [*a, False].index(False)
    assert bits_of(bitmap(a) & bitmap(b)) == [x and y for x, y in zip(a, b, strict=True)]
    assert bits_of(bitmap(a) | bitmap(b)) == union
    assert bits_of(merge_bitmaps(map(bitmap, pair), len(a))) == union
    assert bitmap(a).count_leading_ones() == run
    assert bits_of(select_retained(bitmap(a), len(a))) == [i < run for i in range(len(a))]
    assert bits_of(select_retained(bitmap(a), len(a), TrimPolicy.SPARSE)) == a


def test_the_hit_is_not_the_least_of_each_groups_own():
    full, mamba = "11110", "01001"  # alone, they would serve 4 and 5
    assert fold_unfold(bitmap(full + mamba), 5, [0, 1]) == (2, bitmap("11000" + "01000"))


def test_a_group_needs_its_window_or_everything():
    cases = [(5, 2), (5, 0), (5, -1), (1, 3), (0, 3), (-1, 0)]
    assert [unfold_range(*case) for case in cases] == [
        (3, 5),
        (0, 5),
        (0, 5),
        (0, 1),
        (0, 0),
        (0, 0),
    ]


def test_merging_nothing_gives_clear_bits():
    assert merge_bitmaps([], 3) == bitmap("000") != bitmap("001")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Bitmap(-1), "-1 bits"),
        (lambda: Bitmap(2) & Bitmap(3), "differ in size"),
        (lambda: fold(Bitmap(0), 0, 1, []), "at least one group"),
        (lambda: fold(Bitmap(0), -1, 1, [0]), "chunks"),
        (lambda: fold(Bitmap(0), 1, 0, [0]), "ranks"),
        (lambda: fold(Bitmap(5), 2, 2, [0]), "has 5 bits"),
        (lambda: fold(Bitmap(0), 2**32, 2**32, [0]), "has 0 bits"),
        (lambda: unfold(1, 2, 0, [0]), "ranks"),
        (lambda: merge_bitmaps([Bitmap(4)], 3), "does not fit"),
        (lambda: select_retained(Bitmap(4), 3), "has 4 bits"),
    ],
)
def test_a_wrong_shape_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("bit", [-1, 64, 2**70])
def test_a_bit_outside_is_refused(bit):
    for method in (Bitmap(64).set, Bitmap(64).test):
        with pytest.raises(IndexError):
            method(bit)
