"""What prompts share with each other, which the index does not say."""

import array
import zlib
from collections import OrderedDict

cimport cython
from libc.stdint cimport uint64_t

from kvfold.cext.base.machine cimport scramble
from kvfold.cext.base.prompt cimport packed

cdef enum:
    MIN_STEP = 64  # tokens between the lengths at which prompts are compared
    STEP_DIVISOR = 32  # or 3% of the length, so that a long prompt needs few keys
    STEPS = 512  # these reach past 2**32 tokens

NO_TOKENS = array.array("I")

cdef uint64_t ODD = 0x9E3779B97F4A7C15ULL
cdef size_t LENGTHS[STEPS]
for step in range(1, STEPS):
    LENGTHS[step] = LENGTHS[step - 1] + max(<size_t>MIN_STEP, LENGTHS[step - 1] // STEP_DIVISOR)


cdef size_t _steps_within(double length) noexcept:
    """How many of `LENGTHS` are at most that."""
    cdef size_t low = 0, high = STEPS, middle
    while low < high:
        middle = (low + high) // 2
        if LENGTHS[middle] <= length:
            low = middle + 1
        else:
            high = middle
    return low


cdef uint64_t _extend(uint64_t key, const unsigned int[::1] tokens) noexcept:
    """Two tokens to a term, and no term waits for another."""
    cdef size_t i, count = tokens.shape[0]
    cdef uint64_t total = scramble(tokens[count - 1] + count) if count % 2 else 0
    with cython.boundscheck(False):
        for i in range(count // 2):
            total += scramble((<uint64_t>tokens[2 * i] << 32 | tokens[2 * i + 1]) + i * ODD)
    return scramble(key + total) if count else key


@cython.final
cdef class Prefixes:
    """Keys for a prompt's prefixes. A collision can only misprice a request."""

    def __cinit__(self, prompt):
        tokens = packed(prompt.tokens, NO_TOKENS)
        if prompt.mm:  # all images have the same placeholder tokens
            tokens = tokens[:]
            for image, offset in prompt.mm:
                if offset < len(tokens):
                    tokens[offset] = _key_of(image)
        self._tokens, self.length = tokens, len(tokens)
        self._root = _key_of(prompt.lora_name, prompt.cache_salt)

    cdef list _keys(self):
        """The keys, made when first needed. A gateway that only gives scores needs none."""
        cdef uint64_t key = self._root
        cdef size_t i
        if self._made is None:
            self._made = [key]
            for i in range(1, _steps_within(self._tokens.shape[0] - 1)):
                key = _extend(key, self._tokens[LENGTHS[i - 1]:LENGTHS[i]])
                self._made.append(key)
        return self._made

    def key(self, size_t length):
        """For exactly that length; only the keys of `LENGTHS` are kept, and counted."""
        cdef size_t i = min(_steps_within(length), <size_t>len(self._keys())) - 1
        return _extend(self._keys()[i], self._tokens[LENGTHS[i]:length])

    cpdef double shared(self, dict counts, long least=1, double beyond=0) except -1:
        """The length of the longest prefix that is counted so often, if it is `beyond` that."""
        if not counts:
            return beyond
        cdef size_t low = _steps_within(beyond), high = len(self._keys()), middle
        if low >= high or counts.get(self._keys()[low], 0) < least:
            return beyond
        while low + 1 < high:
            middle = (low + high) // 2
            if counts.get(self._keys()[middle], 0) < least:
                high = middle
            else:
                low = middle
        return LENGTHS[low]

    def add_to(self, dict counts not None, double beyond=0):
        for key in self._keys()[_steps_within(beyond):]:
            _count(counts, key, 1)

    def remove_from(self, dict counts not None, double beyond=0):
        for key in self._keys()[_steps_within(beyond):]:
            _count(counts, key, -1)


@cython.final
cdef class Prompts:
    """The tokens that some prompts take in a KV cache, where a shared prefix counts once."""

    def __cinit__(self):
        self.counts = {}

    cpdef long unshared(self, Prefixes prefixes, long length) except -1:
        """Return the tokens of a prompt that none of these has."""
        return length - <long>prefixes.shared(self.counts)

    def add(self, Prefixes prefixes not None, long length):
        self.tokens += self.unshared(prefixes, length)
        prefixes.add_to(self.counts)

    def remove(self, Prefixes prefixes not None, long length):
        prefixes.remove_from(self.counts)
        self.tokens -= self.unshared(prefixes, length)


@cython.final
cdef class Branches:
    """Counts the recent prompts that branch off after each cached prefix, such as a system prompt.

    A chat's later turns each branch off at a new place, and a repeated prompt counts once.
    """

    cdef object _places  # by whole prompt
    cdef dict _counts
    cdef long _max_prompts

    def __cinit__(self, max_prompts):
        self._places, self._counts, self._max_prompts = OrderedDict(), {}, max_prompts

    def count(self, prefixes, hit):
        return self._counts.get(prefixes.key(hit), 0) if hit and self._counts else 0

    def add(self, prefixes, hit, length):
        whole = prefixes.key(length)
        if whole not in self._places:
            self._places[whole] = prefixes.key(hit)
            _count(self._counts, self._places[whole], 1)
        if len(self._places) > self._max_prompts:
            _count(self._counts, self._places.popitem(False)[1], -1)


def _key_of(*names):
    return zlib.crc32(ascii(names).encode()) if any(names) else 0


cdef _count(dict counts, key, long change):
    cdef long count = counts.get(key, 0) + change
    if count:
        counts[key] = count
    else:
        del counts[key]
