"""The fold across ranks: which prefix lengths can every KV-cache group serve?

With C chunks and R ranks, bit `(g*C + j)*R + r` of `found` is chunk j of group g on rank r, and
a chunk counts only if every rank has it. `windows` has one size a group, in chunks: the group
needs that many last chunks, or all of them if it is 0 or less. Mamba is a window of 1.
"""

from enum import Enum
from operator import index

cimport cython
from libc.stdint cimport uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcmp

from kvfold.cext.base.machine cimport ALL_ONES, ONE, leading_zeros, trailing_zeros

include "bitmap.pxi"

__all__ = [
    "Bitmap",
    "TrimPolicy",
    "fold",
    "fold_unfold",
    "fold_unfold_ranked",
    "highest_set_bit",
    "merge_bitmaps",
    "select_retained",
    "unfold",
    "unfold_range",
]


class TrimPolicy(Enum):
    """Which of the chunks found are worth keeping."""

    PREFIX = "prefix"  # only the run from the start
    SPARSE = "sparse"  # all


def fold(Bitmap found not None, num_chunks, num_ranks, windows):
    """Return C bits, of which bit j says that every group can serve j + 1 chunks."""
    windows = tuple(windows)
    expected = _layout_size(num_chunks, num_ranks, windows)
    if found.size != expected:
        raise ValueError(
            f"`found` has {found.size} bits, but {len(windows)} groups of {num_chunks} chunks "
            f"on {num_ranks} ranks need {expected}"
        )
    cdef Py_ssize_t chunks = num_chunks, group, i
    cdef Bitmap served = Bitmap(chunks)
    if chunks:
        for group in range(len(windows)):
            _mark_unserved(served, found, group, num_ranks, _reach(windows[group], chunks))
        for i in range(word_count(chunks)):
            served.words[i] = ~served.words[i]
        served.words[chunks // 64] &= (1ULL << (chunks % 64)) - 1
    return served


cdef void _mark_unserved(
    Bitmap unserved, Bitmap found, Py_ssize_t group, Py_ssize_t ranks, Py_ssize_t reach
) noexcept nogil:
    """Mark the lengths that a group cannot serve. A missing chunk rules out `reach` lengths."""
    cdef Py_ssize_t chunks = unserved.size, first = group * chunks * ranks
    cdef Py_ssize_t stop = first + chunks * ranks, gap = found.next_bit(False, first, stop)
    cdef Py_ssize_t gap_end, until
    while gap < stop:
        gap_end = found.next_bit(True, gap, stop)
        until = min((gap_end - 1 - first) // ranks + reach, chunks)
        unserved.fill((gap - first) // ranks, until)
        gap = stop if until == chunks else found.next_bit(False, gap_end, stop)


cdef Py_ssize_t _reach(window, Py_ssize_t chunks) except -1:
    window = index(window)
    return window if 0 < window < chunks else chunks


cdef object _layout_size(num_chunks, num_ranks, tuple windows):
    """Return the number of bits in `found`, as a Python integer, which cannot overflow."""
    if not windows:
        raise ValueError("`windows` needs a size for at least one group")
    if num_chunks < 0:
        raise ValueError(f"the number of chunks must be at least 0, not {num_chunks}")
    if num_ranks < 1:
        raise ValueError(f"the number of ranks must be at least 1, not {num_ranks}")
    return len(windows) * index(num_chunks) * index(num_ranks)


def found_in(list rows not None, Py_ssize_t num_groups, Py_ssize_t num_ranks):
    """Return `found`, given a bytearray per chunk whose byte `g*R + r` marks a present part."""
    if num_groups < 1 or num_ranks < 1:
        raise ValueError(f"there cannot be {num_groups} groups on {num_ranks} ranks")
    cdef Py_ssize_t chunks = len(rows), parts = <object>num_groups * num_ranks, j, group, rank, bit
    cdef Bitmap found = Bitmap(<object>chunks * parts)
    cdef const char *flags
    for j in range(chunks):
        if len(<bytearray?>rows[j]) != parts:
            raise ValueError(f"row {j} has {len(rows[j])} flags, not {parts}")
        flags = <bytearray>rows[j]
        for group in range(num_groups):
            for rank in range(num_ranks):
                if flags[group * num_ranks + rank]:
                    bit = (group * chunks + j) * num_ranks + rank
                    found.words[bit // 64] |= 1ULL << (bit % 64)
    return found


def highest_set_bit(Bitmap bitmap not None):
    """Return the index of the highest set bit, or -1. For a fold, the hit is that plus one."""
    cdef Py_ssize_t i
    for i in range(word_count(bitmap.size) - 1, -1, -1):
        if bitmap.words[i]:
            return 64 * i + 63 - leading_zeros(bitmap.words[i])
    return -1


def unfold_range(hit, window):
    """Return the chunks `lo <= j < hi` that a group needs for a hit of that many chunks."""
    if hit <= 0:
        return 0, 0
    return (max(0, hit - window) if window > 0 else 0), hit


def unfold(hit, num_chunks, num_ranks, windows):
    """Return the chunks that a hit (capped at C) needs of all groups and ranks, like `found`."""
    windows = tuple(windows)
    cdef Bitmap needed = Bitmap(_layout_size(num_chunks, num_ranks, windows))
    cdef Py_ssize_t chunks = num_chunks, length = max(0, min(index(hit), chunks))
    cdef Py_ssize_t group, ranks, stop
    if length:
        ranks = num_ranks
        for group in range(len(windows)):
            stop = group * chunks + length
            needed.fill((stop - _reach(windows[group], length)) * ranks, stop * ranks)
    return needed


def fold_unfold_ranked(Bitmap found not None, num_chunks, num_ranks, windows):
    """Return the hit in chunks, and the chunks that it needs."""
    windows = tuple(windows)
    hit = highest_set_bit(fold(found, num_chunks, num_ranks, windows)) + 1
    return hit, unfold(hit, num_chunks, num_ranks, windows)


def fold_unfold(Bitmap found not None, num_chunks, windows):
    """Return `fold_unfold_ranked` for one rank."""
    return fold_unfold_ranked(found, num_chunks, 1, windows)


def merge_bitmaps(bitmaps, n):
    """Return the union as n bits. A shorter bitmap fills the first of them."""
    cdef Bitmap merged = Bitmap(n)
    for bitmap in bitmaps:
        if not isinstance(bitmap, Bitmap):
            raise TypeError(f"expected a Bitmap, got {type(bitmap).__name__}")
        if len(bitmap) > merged.size:
            raise ValueError(f"a bitmap of {len(bitmap)} does not fit in {n} bits")
        merged.add(bitmap)
    return merged


def select_retained(Bitmap found not None, n, policy=TrimPolicy.PREFIX):
    """Return n new bits: the leading run of `found` under `PREFIX`, else all its set bits."""
    if found.size != n:
        raise ValueError(f"`found` has {found.size} bits, not {n}")
    cdef Bitmap retained = Bitmap(n)
    if TrimPolicy(policy) is TrimPolicy.PREFIX:
        retained.fill(0, found.next_bit(False, 0, found.size))
    else:
        retained.add(found)
    return retained
