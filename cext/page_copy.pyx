"""Copies KV between an engine's pages and the tier's memory pool, checking every bound first."""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from libc.stdlib cimport free, malloc


cdef extern from *:
    """
    #include <stdint.h>
    #include <string.h>
    #ifdef __SSE2__
    #include <emmintrin.h>

    /* Writes past the processor's caches, which spares reading the target first. Pages are too
       short for the processor to read ahead in, so it is told of the one that comes next. */
    static void stream(char *to, const char *from, size_t length, const char *next) {
        size_t head = -(uintptr_t)to % 64, at;
        if (length < 1024) {
            memcpy(to, from, length);
            return;
        }
        memcpy(to, from, head);
        for (at = head; at + 64 <= length; at += 64) {
            if (at < 8192) _mm_prefetch((const char *)((uintptr_t)next + at), _MM_HINT_T1);
            for (size_t i = at; i < at + 64; i += 16)
                _mm_stream_si128((__m128i *)(to + i), _mm_loadu_si128((__m128i *)(from + i)));
        }
        memcpy(to + at, from + at, length - at);
    }
    #define end_streams() _mm_sfence()
    #else
    #define stream(to, from, length, next) memcpy(to, from, length)
    #define end_streams()
    #endif
    """
    void stream(char *to, const char *source, size_t length, const char *next) nogil
    void end_streams() nogil  # then other processors see the bytes


cdef struct Run:
    char *start
    Py_ssize_t length


cdef struct Move:
    char *to
    const char *source
    Py_ssize_t length


cdef struct Region:
    char *start  # of block 0
    Py_ssize_t stride, length


@cython.final
cdef class Pager:
    """Copies one group's pages. A block has a run in each (memory, offset, stride, length).

    In the pool, blocks follow one another, and each block's runs are in the order of the regions.
    """

    cdef list views  # they keep the memory in place
    cdef Region *regions
    cdef Py_ssize_t count, blocks
    cdef readonly Py_ssize_t page_bytes

    def __cinit__(self, regions, Py_ssize_t blocks):
        cdef unsigned char[::1] view
        regions, self.views, self.blocks = list(regions), [], blocks
        self.regions = <Region *>malloc((len(regions) + 1) * sizeof(Region))
        if self.regions == NULL:
            raise MemoryError()
        for memory, offset, stride, length in regions:
            view = memory
            end = offset + (<object>blocks - 1) * stride + length
            if min(offset, stride) < 0 or min(length, blocks) < 1 or end > len(view):
                raise ValueError(f"a region ends at byte {end}, of memory that has {len(view)}")
            self.views.append(view)
            self.regions[self.count] = Region(<char *>&view[offset], stride, length)
            self.count += 1
            self.page_bytes += length

    def __dealloc__(self):
        free(self.regions)

    def copy(self, blocks, pool, spans, bint to_pool):
        """Copy the blocks to or from the pool's `spans`. A block of None skips its bytes."""
        cdef list ids = list(blocks), pieces = list(spans)
        cdef Py_ssize_t count = len(ids), i
        cdef Py_buffer buffer
        PyObject_GetBuffer(pool, &buffer, PyBUF_WRITABLE if to_pool else PyBUF_SIMPLE)
        cdef Py_ssize_t *numbers = <Py_ssize_t *>malloc((count + 1) * sizeof(Py_ssize_t))
        cdef Run *runs = <Run *>malloc((len(pieces) + 1) * sizeof(Run))
        try:
            if numbers == NULL or runs == NULL:
                raise MemoryError()
            for i in range(count):
                numbers[i] = -1 if ids[i] is None else self._checked(ids[i])
            if _lay_out(runs, pieces, &buffer) != <object>count * self.page_bytes:
                raise ValueError(f"the spans do not hold {count} pages of {self.page_bytes} bytes")
            with nogil:
                self._copy(numbers, count, runs, to_pool)
        finally:
            free(numbers)
            free(runs)
            PyBuffer_Release(&buffer)

    cdef Py_ssize_t _checked(self, Py_ssize_t block) except -1:
        if not 0 <= block < self.blocks:
            raise ValueError(f"block {block} is outside a cache of {self.blocks}")
        return block

    cdef void _copy(
        self, const Py_ssize_t *blocks, Py_ssize_t count, Run *run, bint to_pool
    ) noexcept nogil:
        cdef Py_ssize_t i, j, done, step
        cdef const Region *region
        cdef char *page
        cdef Move last = Move(NULL, NULL, 0), move  # each is made once the next one is known
        for i in range(count):
            for j in range(self.count):
                region, done = &self.regions[j], 0
                while done < region.length:
                    while not run.length:
                        run += 1
                    step = min(region.length - done, run.length)
                    if blocks[i] >= 0:
                        page = region.start + blocks[i] * region.stride + done
                        move = Move(run.start, page, step)
                        if not to_pool:
                            move = Move(page, run.start, step)
                        if last.length:
                            stream(last.to, last.source, last.length, move.source)
                        last = move
                    run.start, run.length, done = run.start + step, run.length - step, done + step
        if last.length:
            stream(last.to, last.source, last.length, last.source)
        end_streams()


cdef object _lay_out(Run *runs, list spans, const Py_buffer *pool):
    """Fill `runs` from the spans, and return their total length."""
    cdef Py_ssize_t offset, length, i
    total = 0
    for i in range(len(spans)):
        offset, length = spans[i]
        if offset < 0 or not 0 <= length <= pool.len - offset:
            raise ValueError(f"the span {spans[i]} is outside a pool of {pool.len} bytes")
        runs[i] = Run(<char *>pool.buf + offset, length)
        total += length
    return total
