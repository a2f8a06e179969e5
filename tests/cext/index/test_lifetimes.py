import pytest

from kvfold.cext.index.lifetimes import Lifetimes
from tests.wire import CLEARED, batch, offloaded, removed, stored


def test_a_few_blocks_are_all_followed_on_each_medium():
    lifetimes = Lifetimes()
    lifetimes.note(batch(stored([1, 2, 3]), offloaded([1])), 10)
    lifetimes.note(batch(removed([1, 9])), 12)
    lifetimes.note(b"\xc1", 13)
    lifetimes.note(batch(removed([2]), CLEARED), 16)
    lifetimes.note(batch(removed([3]), removed([1], medium="CPU")), 30)
    assert lifetimes.means() == [4, 20, None, None]


def test_a_sample_of_many_gives_their_mean():
    lifetimes = Lifetimes()
    lifetimes.note(batch(stored(range(100_000))), 0)
    for second in range(100):
        lifetimes.note(batch(removed(range(1000 * second, 1000 * second + 1000))), second)
    assert lifetimes.means()[0] == pytest.approx(49.5, rel=0.1)
