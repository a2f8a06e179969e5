"""What prompts share with each other, which the index does not say."""

import array

cimport cython
from cpython cimport array
from cpython.mem cimport PyMem_Calloc, PyMem_Free, PyMem_Malloc
from libc.stdint cimport UINT32_MAX, uint8_t, uint32_t, uint64_t

from kvfold.cext.base.machine cimport *
from kvfold.cext.base.memory cimport *
from kvfold.cext.base.prompt cimport *
from kvfold.cext.base.vector cimport *

include "../base/table.pxi"
include "../base/token_hash.pxi"

cdef enum:
    MIN_STEP = 64  # tokens between the lengths at which prompts are compared
    STEP_DIVISOR = 32  # or 3% of the length, so that a long prompt needs few keys
    STEPS = 512  # these reach past 2**32 tokens
    KEPT_BUCKETS = 128  # a table of up to so many stays, or each lone request would resize it twice

cdef size_t LENGTHS[STEPS]
for step in range(1, STEPS):
    LENGTHS[step] = LENGTHS[step - 1] + max(<size_t>MIN_STEP, LENGTHS[step - 1] // STEP_DIVISOR)


cdef size_t _steps_within(double length) noexcept:
    """How many of `LENGTHS` are at most that."""
    if 0 <= length < MIN_STEP * STEP_DIVISOR:
        return <size_t>length // MIN_STEP + 1
    cdef size_t low = 0, high = STEPS, middle
    while low < high:
        middle = (low + high) // 2
        if LENGTHS[middle] <= length:
            low = middle + 1
        else:
            high = middle
    return low


@cython.final
@cython.no_gc
cdef class PrefixCounts:
    """How many prompts have each prefix."""

    def __cinit__(self):
        self._table = PyMem_Calloc(1, sizeof(Table))
        if not self._table:
            raise MemoryError
        make_table(<Table *>self._table, 0, 2)

    def __dealloc__(self):
        if self._table:
            free_table(<Table *>self._table)
        PyMem_Free(self._table)

    def __len__(self):
        return (<Table *>self._table).used

    cdef long count(self, uint64_t key) noexcept:
        return find(<Table *>self._table, key)[1]

    cdef int add(self, const uint64_t *keys, size_t count) except -1:
        cdef Table *table = <Table *>self._table
        reserve(table, count)
        cdef uint64_t *row = table.rows
        cdef size_t i
        for i in range(count):
            row = insert_after(table, keys[i], row)
            row[1] += 1
        return 0

    cdef int remove(self, const uint64_t *keys, size_t count) except -1:
        cdef Table *table = <Table *>self._table
        cdef uint64_t *row
        while count:
            count -= 1
            row = find_backwards(table, keys[count])
            if row[1] > 1:
                row[1] -= 1
            elif row[0]:
                erase(table, row)
        return shrink_if_sparse(table) if table.bucket_count > KEPT_BUCKETS else 0


@cython.final
@cython.no_gc
cdef class Prefixes:
    """Keys for a prompt's prefixes. A collision can only misprice a request."""

    def __cinit__(self, prompt):
        self._tokens, self._root = keyed_tokens(prompt), root_key(prompt)
        self.length = len(self._tokens)

    def __dealloc__(self):
        PyMem_Free(self._keys)

    cdef int _make_keys(self) except -1:
        """They are made when first needed. A gateway that only gives scores needs none."""
        if len(self._tokens) != self.length:
            raise ValueError("the prompt's length has changed")
        if self._keys:
            return 0
        cdef size_t count = max(<size_t>1, _steps_within(self.length - 1)), i
        cdef uint64_t *keys = <uint64_t *>PyMem_Malloc(count * sizeof(uint64_t))
        cdef const uint32_t *tokens = self._tokens.data.as_uints
        if not keys:
            raise MemoryError
        keys[0] = self._root
        for i in range(1, count):
            keys[i] = extend_key(keys[i - 1], tokens + LENGTHS[i - 1], LENGTHS[i] - LENGTHS[i - 1])
        self._keys, self._key_count = keys, count
        return 0

    cdef uint64_t key(self, size_t length) except 0:
        """For exactly that length; only the keys of `LENGTHS` are kept, and counted."""
        if not self.length:  # an empty array's data is a null pointer
            return self._root
        self._make_keys()
        length = min(length, <size_t>self.length)
        cdef size_t i = min(_steps_within(length), self._key_count) - 1
        cdef const uint32_t *tokens = self._tokens.data.as_uints
        return extend_key(self._keys[i], tokens + LENGTHS[i], length - LENGTHS[i])

    cpdef double shared(self, PrefixCounts counts, long least=1, double beyond=0) except -1:
        """The length of the longest prefix that is counted so often, if it is `beyond` that."""
        if counts is None or not (<Table *>counts._table).used:
            return beyond
        self._make_keys()
        cdef size_t low = _steps_within(beyond), high = self._key_count, middle
        if low >= high or counts.count(self._keys[low]) < least:
            return beyond
        while low + 1 < high:
            middle = (low + high) // 2
            if counts.count(self._keys[middle]) < least:
                high = middle
            else:
                low = middle
        return LENGTHS[low]

    cpdef add_to(self, PrefixCounts counts, double beyond=0):
        self._make_keys()
        cdef size_t first = min(_steps_within(beyond), self._key_count)
        (<PrefixCounts?>counts).add(self._keys + first, self._key_count - first)

    cpdef remove_from(self, PrefixCounts counts, double beyond=0):
        self._make_keys()
        cdef size_t first = min(_steps_within(beyond), self._key_count)
        (<PrefixCounts?>counts).remove(self._keys + first, self._key_count - first)


@cython.final
@cython.no_gc
cdef class Prompts:
    """The tokens that some prompts take in a KV cache, where a shared prefix counts once."""

    def __cinit__(self):
        self.counts = PrefixCounts()

    cpdef long unshared(self, Prefixes prefixes, long length) except -1:
        """Return the tokens of a prompt that none of these has."""
        return length - <long>(<Prefixes?>prefixes).shared(self.counts)

    cpdef add(self, Prefixes prefixes, long length):
        self.tokens += self.unshared(prefixes, length)
        prefixes.add_to(self.counts)

    cpdef remove(self, Prefixes prefixes, long length):
        (<Prefixes?>prefixes).remove_from(self.counts)
        self.tokens -= self.unshared(prefixes, length)


@cython.final
@cython.no_gc
cdef class Branches:
    """Counts the recent prompts that branch off after each cached prefix, such as a system prompt.

    A chat's later turns each branch off at a new place, and a repeated prompt counts once.
    """

    def __cinit__(self, max_prompts):
        self._prompts, self._places = PrefixCounts(), PrefixCounts()
        self._ring = array.array("Q", [0, 0]) * max(1, max_prompts)

    cdef long count(self, Prefixes prefixes, long hit) except -1:
        return self._places.count(prefixes.key(hit)) if hit and self._added else 0

    cdef add(self, Prefixes prefixes, long hit, long length):
        cdef uint64_t whole = prefixes.key(length)
        if self._prompts.count(whole):
            return
        cdef uint64_t *keys = <uint64_t *>self._ring.data.as_voidptr
        keys += 2 * self._added % <size_t>len(self._ring)
        if keys[0]:
            self._prompts.remove(&keys[0], 1)
            self._places.remove(&keys[1], 1)
        keys[0], keys[1] = whole, prefixes.key(hit)
        self._prompts.add(&keys[0], 1)
        self._places.add(&keys[1], 1)
        self._added += 1
