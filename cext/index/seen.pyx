"""Remembers the prefixes of recent prompts, to within 3% of their lengths.

They are kept in two generations. When the newer is full, the older is forgotten. A generation that
has a prefix has all shorter ones too, so a prompt costs a few probes, and a row for each new one.
"""

import array

cimport cython
from cpython cimport array
from libc.stdint cimport UINT32_MAX, uint8_t, uint32_t, uint64_t

from kvfold.cext.base.machine cimport *
from kvfold.cext.base.memory cimport *
from kvfold.cext.base.prompt cimport *
from kvfold.cext.base.vector cimport *

include "../base/table.pxi"
include "../base/token_hash.pxi"

cdef enum:
    DENSE = 64  # blocks that each get a key; after them, half as many for each doubling
    MAX_KEYS = 1024  # these reach past 2**32 blocks


cdef inline size_t _blocks_in(size_t keys) noexcept:
    if keys <= DENSE:
        return keys
    return (DENSE // 2 + keys % (DENSE // 2)) << (keys // (DENSE // 2) - 1)


cdef size_t _known(const Table *table, const uint64_t *keys, size_t low, size_t high) noexcept:
    """Return how many of the first `high` keys the table has, or `low` if that is more."""
    cdef size_t middle = low
    while low < high:
        if find(table, keys[middle])[0]:
            low = middle + 1
        else:
            high = middle
        middle = (low + high) // 2
    return low


@cython.final
cdef class SeenPrefixes:
    """A generation is full with `max_prefixes`, or after half as many prompts."""

    cdef Table newer, older
    cdef size_t max_prefixes, block_size, prompts

    def __cinit__(self, size_t max_prefixes, uint32_t block_size):
        if not block_size:
            raise ValueError("blocks have at least one token")
        self.max_prefixes, self.block_size = max_prefixes, block_size
        make_table(&self.newer, 0, 2)
        make_table(&self.older, 0, 2)

    def __dealloc__(self):
        free_table(&self.newer)
        free_table(&self.older)

    def add(self, str model not None, prompt):
        """Remember an `indexer.Prompt`. Return the length of its longest prefix that was known."""
        cdef uint64_t keys[MAX_KEYS]
        cdef uint64_t key = root_key(prompt) + <uint64_t>hash(model)
        cdef array.array tokens = keyed_tokens(prompt)
        cdef size_t length = len(tokens), count = 0, start = 0, stop = self.block_size, i
        while stop <= length and count < MAX_KEYS:
            key = keys[count] = extend_key(key, tokens.data.as_uints + start, stop - start)
            count += 1
            start, stop = stop, _blocks_in(count + 1) * self.block_size
        if self.newer.used >= self.max_prefixes or self.prompts > self.max_prefixes // 2:
            self._forget_older()
        self.prompts += 1
        cdef size_t kept = _known(&self.newer, keys, 0, count)
        reserve(&self.newer, count - kept)
        for i in range(kept, count):
            prefetch_key(&self.newer, keys[i])
        cdef size_t known = _known(&self.older, keys, kept, count)
        for i in range(kept, count):
            insert(&self.newer, keys[i])
        return _blocks_in(known) * self.block_size

    cdef _forget_older(self):
        cdef Table fresh
        make_table(&fresh, self.newer.used * 3 // 4, 2)  # so that it need not grow again
        free_table(&self.older)
        self.older, self.prompts = self.newer, 0
        self.newer = fresh
