"""Finds the block boundaries of a prompt at which a run of tokens begins."""

import array

cimport cython
from cpython cimport array
from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcmp

from kvfold.cext.base.machine cimport ONE, scramble
from kvfold.cext.base.prompt cimport packed

cdef enum:
    MIN_MATCH = 16  # tokens that must match, unless the prompt ends within a block of them
    HEAD = 4  # tokens at a block's start that the filter hashes
    MAX_TRIES = 64  # boundaries with the same head; a prompt with more is too repetitive to tell

cdef array.array NO_TOKENS = array.array("I"), NO_WORDS = array.array("Q")


cdef inline uint64_t _digest(const uint32_t *head) noexcept:
    cdef uint64_t first = scramble(<uint64_t>head[0] << 32 | head[1])
    return scramble(first + (<uint64_t>head[2] << 32 | head[3]))


@cython.final
cdef class PromptSearch:
    """One prompt, with a Bloom filter that rejects most searches by reading one word."""

    cdef array.array tokens
    cdef array.array filter  # a bit for the head of each block
    cdef size_t size, blocks

    def __cinit__(self, tokens, size_t block_size):
        if not block_size:
            raise ValueError("blocks have at least one token")
        self.tokens, self.size = packed(tokens, NO_TOKENS)[:], block_size
        self.blocks = (len(self.tokens) - HEAD) // block_size + 1 if len(self.tokens) >= HEAD else 0
        self.filter = array.clone(NO_WORDS, self.blocks // 2 + 1, zero=True)
        cdef uint64_t digest
        cdef size_t j
        for j in range(self.blocks):
            digest = _digest(self.tokens.data.as_uints + j * block_size)
            self._word(digest)[0] |= ONE << (digest >> 58)

    cdef inline uint64_t *_word(self, uint64_t digest) noexcept:
        return <uint64_t *>self.filter.data.as_voidptr + digest % (self.blocks // 2 + 1)

    def before(self, offset):
        return self.tokens[:offset].tobytes()

    def starts(self, bytes run not None):
        """Return the offsets at which the prompt has these 32-bit tokens, as far as it goes."""
        cdef const uint32_t *wanted = <uint32_t *><char *>run
        cdef const uint32_t *here
        cdef size_t count = len(run) // sizeof(uint32_t), tries = 0, j, left, length
        if count < HEAD or not self._word(_digest(wanted))[0] >> (_digest(wanted) >> 58) & 1:
            return ()
        found = []
        for j in range(self.blocks):
            here, left = self.tokens.data.as_uints + j * self.size, len(self.tokens) - j * self.size
            if memcmp(here, wanted, HEAD * sizeof(uint32_t)):
                continue
            tries += 1
            length = min(count, left)
            if tries > MAX_TRIES:
                return ()
            if length >= MIN_MATCH or left - length <= self.size:
                if not memcmp(here, wanted, length * sizeof(uint32_t)):
                    found.append(j * self.size)
        return found
