"""Measures how long one publisher's blocks stay cached, from store to removal.

To keep the memory constant, it samples only blocks whose scrambled hash ends in enough zero bits,
and weights each sample by the number of blocks that it stands for.
"""

cimport cython
from libc.stdint cimport uint64_t
from libc.string cimport memset

from kvfold.cext.base.machine cimport scramble
from kvfold.cext.wire.batch cimport *

cdef enum:
    MAX_SAMPLES = 512


@cython.final
cdef class Lifetimes:
    cdef dict stored_at  # by (scrambled hash, group, medium)
    cdef uint64_t zeros  # a mask
    cdef double seconds[MEDIA]
    cdef double blocks[MEDIA]

    def __cinit__(self):
        self.stored_at = {}

    def note(self, bytes payload not None, double now):
        """Count a batch's stores and removals. A malformed batch is skipped."""
        cdef Batch batch
        cdef size_t i
        memset(&batch, 0, sizeof(Batch))
        try:
            if parse_batch(&batch, payload, len(payload)):
                for i in range(batch.events.count):
                    self._note(&batch, event_at(&batch, i), now)
        finally:
            free_batch(&batch)

    def forget(self):
        """Drop the current samples, whose removals will not be seen."""
        self.stored_at = {}

    @property
    def sums(self):
        """The totals behind `means`. Setting them back undoes the removals counted since."""
        return self.seconds, self.blocks

    @sums.setter
    def sums(self, sums):
        self.seconds = sums[0]
        self.blocks = sums[1]

    def means(self):
        """Return the mean seconds for each `decoder.Medium`, or None where none was removed."""
        return [self.seconds[i] / self.blocks[i] if self.blocks[i] else None for i in range(MEDIA)]

    cdef _note(self, Batch *batch, const Event *event, double now):
        cdef uint64_t mixed
        cdef size_t i
        if event.type == CLEARED:
            self.stored_at = {key: at for key, at in self.stored_at.items() if key[2] != GPU}
        for i in range(event.hashes.count if event.type in (STORED, REMOVED) else 0):
            mixed = scramble(hashes_of(batch, event)[i])
            if mixed & self.zeros:
                continue
            key = mixed, event.group, event.medium
            if event.type == STORED:
                self.stored_at.setdefault(key, now)
                if len(self.stored_at) > MAX_SAMPLES:
                    self._sample_fewer()
            elif key in self.stored_at:
                self.seconds[event.medium] += (self.zeros + 1.0) * max(
                    0.0, now - self.stored_at.pop(key)
                )
                self.blocks[event.medium] += self.zeros + 1.0

    cdef _sample_fewer(self):
        self.zeros = 2 * self.zeros + 1
        self.stored_at = {key: at for key, at in self.stored_at.items() if not key[0] & self.zeros}
