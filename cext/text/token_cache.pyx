"""Caches the token ids of text segments, so that a chat's next turn tokenizes only new text.

A segment is known by a hash that no client can make collide, and its text is not kept.
"""

import array
import sys

cimport cython
from cpython cimport array
from libc.string cimport memcmp, memcpy

from kvfold.cext.text.hashing cimport Hash, secret_hash

CAPACITY_BYTES = 128 << 20  # some 30 million tokens, as in sixteen large pods

cdef enum:
    ENTRY_BYTES = 240  # the entry, its share of the table, and the head of its array
    LARGEST_SHARE = 8  # a segment takes at most 1/8 of the cache, so it cannot flush the rest

cdef array.array NO_TOKENS = array.array("I")
cdef object size_of = sys.getsizeof


@cython.final
@cython.no_gc  # or each full collection would visit them all
@cython.freelist(8)
cdef class _Entry:
    """Its own key in the table. Hashing and comparing run no Python code."""

    cdef object tokenizer
    cdef str salt
    cdef Hash of_text
    cdef str text  # until it has ids
    cdef array.array ids
    cdef Py_ssize_t size
    cdef void *older  # both borrowed from the table
    cdef void *newer

    def __hash__(self):
        return (self.of_text.halves[0] + <size_t>hash(self.salt)) >> 1

    def __eq__(self, _Entry other not None):
        is_alike = self.tokenizer is other.tokenizer and self.salt == other.salt
        return is_alike and not memcmp(&self.of_text, &other.of_text, sizeof(Hash))


@cython.final
@cython.no_gc
cdef class TokenCache:
    """An LRU cache from segments of text to their token ids. Threads may share it under the GIL.

    A segment is found only under the `cache_salt` that stored it: a quick answer would otherwise
    tell one tenant what another has sent, which is what salts are there to hide.
    """

    cdef dict _entries
    cdef _Entry _ends  # closes the ring: its `newer` is the oldest entry
    cdef Py_ssize_t _capacity, _bytes, _reused, _tokenized

    def __cinit__(self, Py_ssize_t capacity_bytes=CAPACITY_BYTES):
        self._capacity, self._entries, self._ends = max(capacity_bytes, 0), {}, _Entry()
        self._ends.older = self._ends.newer = <void *>self._ends

    def describe(self):
        return {"bytes": self._bytes, "reused_tokens": self._reused, "new_tokens": self._tokenized}

    def encode(self, tokenizer, str text not None, str salt, Py_ssize_t max_new=sys.maxsize):
        """Return the ids of `text`, or None if over `max_new` of its characters are new."""
        cdef Py_ssize_t count = 0
        cdef _Entry key, found
        cdef list keys = []
        for segment in tokenizer.split(text):
            key = _Entry.__new__(_Entry)
            key.tokenizer, key.salt, key.text = tokenizer, salt, segment
            if key.text is None:
                raise TypeError("a segment must be a string")
            key.of_text = secret_hash(key.text)
            if (found := self._entries.get(key)) is None:
                max_new -= len(key.text)
            else:
                _unlink(found)
                self._link(found)
            keys.append(key if found is None else found)
        if max_new < 0:
            return None
        for key in keys:
            if key.ids is None:
                self._fill(key)
            else:
                self._reused += len(key.ids)
        for key in keys:
            count += len(key.ids)
        cdef array.array ids = array.clone(NO_TOKENS, count, zero=False)
        count = 0
        for key in keys:
            if key.ids:
                memcpy(ids.data.as_uints + count, key.ids.data.as_uints, 4 * len(key.ids))
                count += len(key.ids)
        return ids

    cdef void _fill(self, _Entry entry):
        cdef array.array ids = entry.tokenizer.token_ids(entry.text)
        if ids is None or ids.ob_descr.typecode != c"I":
            raise TypeError('token ids must be an array of type "I"')
        entry.ids, entry.text = ids, None
        entry.size = ENTRY_BYTES + size_of(entry.salt) + 4 * len(ids)
        self._tokenized += len(ids)
        if entry.size > self._capacity // LARGEST_SHARE:
            return
        if self._entries.setdefault(entry, entry) is entry:
            self._link(entry)
            self._bytes += entry.size
        while self._bytes > self._capacity:
            self._evict()

    cdef void _evict(self):
        cdef _Entry oldest = <_Entry>self._ends.newer
        _unlink(oldest)
        self._bytes -= oldest.size
        del self._entries[oldest]

    cdef void _link(self, _Entry entry) noexcept:
        entry.older, entry.newer = self._ends.older, <void *>self._ends
        (<_Entry>entry.older).newer = <void *>entry
        self._ends.older = <void *>entry


cdef inline void _unlink(_Entry entry) noexcept:
    (<_Entry>entry.older).newer = entry.newer
    (<_Entry>entry.newer).older = entry.older
