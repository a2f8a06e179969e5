"""Remembers when each block was last used, whether or not any pod still has it.

A block's reuse distance is the tokens of other blocks that were used since it last was. A cache
that evicts the least recently used block has it exactly if it is larger than that.

Blocks are kept in two generations. When the newer is full, the older is forgotten.
"""

import array

cimport cython
from cpython cimport array
from libc.stdint cimport UINT32_MAX, int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memset

from kvfold.cext.base.machine cimport *
from kvfold.cext.base.memory cimport *
from kvfold.cext.base.prompt cimport *
from kvfold.cext.base.vector cimport *

include "../base/table.pxi"
include "../base/prefix_hash.pxi"

cdef enum:
    BLOCKS_PER_USE = 2  # a generation is also full after one use for every so many of its blocks
    AHEAD = 8  # keys that are prefetched

cdef array.array NO_WORDS = array.array("Q")


cdef struct Block:
    uint64_t key
    uint64_t id
    uint32_t last_use  # its number in the generation, from 1
    uint32_t uses


cdef struct Use:
    double time
    uint32_t source
    uint32_t block_size
    int64_t tokens  # a Fenwick tree over the uses, of the tokens that each was the last to use


cdef struct Generation:
    Table blocks
    Use *uses
    size_t use_count
    int64_t tokens


@cython.final
cdef class PromptHasher:
    """Gives prompts the prefix hashes that an index with the same seed does."""

    cdef Hasher hasher

    def __cinit__(self, uint64_t seed):
        seed_hasher(&self.hasher, seed)

    def hashes(self, prompt, size_t block_size, size_t lookahead=0):
        """Return the prefix hash at the end of each whole block."""
        return prefix_hashes_of(&self.hasher, prompt, block_size, lookahead)


@cython.final
@cython.freelist(8)
cdef class Run:
    """Adjacent blocks, up to `stop`, that were last used together."""

    cdef readonly size_t start, stop
    cdef readonly int64_t distance  # tokens that later uses have put before the run
    cdef readonly double time
    cdef readonly uint32_t source
    cdef readonly uint32_t uses  # of its last block, with this one


@cython.final
cdef class BlockHistory:
    """It remembers at least the `max_blocks` newest blocks, and at most twice as many."""

    cdef Generation newer, older
    cdef size_t max_blocks, max_uses
    cdef uint64_t next_id
    cdef int64_t least_kept  # tokens, just after forgetting
    cdef readonly bint has_forgotten

    def __cinit__(self, size_t max_blocks):
        self.max_blocks, self.max_uses = max_blocks, 1 + max_blocks // BLOCKS_PER_USE
        self._make(&self.newer)
        self._make(&self.older)

    def __dealloc__(self):
        self._free(&self.newer)
        self._free(&self.older)

    @property
    def remembered_tokens(self):
        """The longest reuse distance that it is sure to see, once it `has_forgotten`."""
        return self.least_kept

    def longest(self, array.array hashes not None, str model not None):
        """Return the number of hashes up to the last one that it knows. This counts as no use."""
        cdef size_t count = len(hashes)
        cdef uint64_t salt = _salt_of(model)
        cdef const uint64_t *at = _words(hashes)
        while count and not self._find(as_key(at[count - 1] + salt)).key:
            count -= 1
        return count

    def uses(self, uint64_t prefix_hash, str model not None):
        return self._find(as_key(prefix_hash + _salt_of(model))).uses

    def use(
        self,
        array.array hashes not None,
        str model not None,
        uint32_t block_size,
        double now=0,
        uint32_t source=0,
        array.array ids=None,
    ):
        """Note one use of these blocks. Return a `Run` for each stretch of those that it knew.

        `ids` gets each block's id. They are given out in order, so they say nothing of its tokens.
        """
        cdef size_t count = len(hashes), i, moved
        cdef uint64_t salt = _salt_of(model)
        cdef const uint64_t *at = _words(hashes)
        cdef uint64_t *id_at = NULL if ids is None else _words(ids, count)
        cdef Generation *generation
        cdef Block *block
        cdef const Use *last = NULL
        cdef const Use *before
        cdef Run run = None
        cdef list runs = [], moves = []
        if self.newer.blocks.used >= self.max_blocks or self.newer.use_count >= self.max_uses:
            self._forget_older()
        reserve(&self.newer.blocks, count)
        cdef size_t number = self.newer.use_count + 1
        for i in range(count):
            if i + AHEAD < count:
                prefetch_key(&self.newer.blocks, as_key(at[i + AHEAD] + salt))
                prefetch_key(&self.older.blocks, as_key(at[i + AHEAD] + salt))
            block = <Block *>insert(&self.newer.blocks, as_key(at[i] + salt))
            generation = &self.newer
            if not block.last_use:
                generation = &self.older
                _copy(block, <Block *>find(&self.older.blocks, block.key))
            before, last = last, NULL
            block.uses += block.uses < UINT32_MAX
            if not block.last_use:
                block.id, self.next_id = self.next_id, self.next_id + 1
            elif generation == &self.older or block.last_use != number:  # else it is listed twice
                last = generation.uses + block.last_use
                if last != before:
                    runs.append(run := self._run(generation, block.last_use, i))
                    moves.append((generation == &self.older, block.last_use))
                run.stop, run.uses = i + 1, block.uses
            block.last_use = <uint32_t>number
            if id_at:
                id_at[i] = block.id
        for run, (was_older, i) in zip(runs, moves):
            generation = &self.older if was_older else &self.newer
            moved = (run.stop - run.start) * generation.uses[i].block_size
            self._add(generation, i, -<int64_t>moved)
        self.newer.uses[number].time, self.newer.uses[number].source = now, source
        self.newer.uses[number].block_size, self.newer.use_count = block_size, number
        self._add(&self.newer, number, count * block_size)
        return runs

    cdef Block *_find(self, uint64_t key) noexcept:
        cdef Block *block = <Block *>find(&self.newer.blocks, key)
        return block if block.key else <Block *>find(&self.older.blocks, key)

    cdef Run _run(self, const Generation *generation, size_t number, size_t start):
        cdef Run run = Run.__new__(Run)
        run.start, run.distance = start, generation.tokens
        run.time, run.source = generation.uses[number].time, generation.uses[number].source
        if generation == &self.older:
            run.distance += self.newer.tokens
        while number:
            run.distance -= generation.uses[number].tokens
            number &= number - 1
        return run

    cdef void _add(self, Generation *generation, size_t number, int64_t tokens) noexcept:
        generation.tokens += tokens
        while number <= self.max_uses:
            generation.uses[number].tokens += tokens
            number += number & -number

    cdef _forget_older(self):
        cdef Generation fresh
        self._make(&fresh, self.newer.blocks.used)  # so that it need not grow again
        if self.older.tokens and (not self.has_forgotten or self.newer.tokens < self.least_kept):
            self.has_forgotten, self.least_kept = True, self.newer.tokens
        self._free(&self.older)
        self.older = self.newer
        self.newer = fresh

    cdef _make(self, Generation *generation, size_t blocks=0):
        memset(generation, 0, sizeof(Generation))
        make_table(&generation.blocks, blocks * 3 // 4, sizeof(Block) // sizeof(uint64_t))
        generation.uses = <Use *>alloc_zeroed((self.max_uses + 1) * sizeof(Use))
        if generation.uses == NULL:
            free_table(&generation.blocks)
            out_of_memory()

    cdef void _free(self, Generation *generation) noexcept:
        if generation.uses != NULL:
            free_table(&generation.blocks)
            free_zeroed(generation.uses, (self.max_uses + 1) * sizeof(Use))


cdef uint64_t *_words(array.array words, size_t at_least=0) except? NULL:
    if words.ob_descr.typecode != b"Q" or <size_t>len(words) < at_least:
        raise ValueError('it needs an array of type "Q", with room for every block')
    return <uint64_t *>words.data.as_voidptr


cdef uint64_t _salt_of(str model):
    """Return what is added to the model's hashes, so that two models share no block."""
    return <uint64_t><int64_t>hash(model)


cdef inline void _copy(Block *block, const Block *old) noexcept:
    block.id, block.last_use, block.uses = old.id, old.last_use, old.uses
