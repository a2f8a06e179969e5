# Zeroed memory for hash tables.
#
# A large table gets a mapping of its own. The memory that it outgrows then returns to the system,
# and it can have huge pages, without which nearly every probe also misses the TLB.

cdef extern from * nogil:
    """
    #include <sys/mman.h>
    #include <unistd.h>

    enum { KVFOLD_MIN_MAPPED = 128 << 10, KVFOLD_HUGE_PAGE = 2 << 20 };

    static inline void *kvfold_alloc_zeroed(size_t size) {
        if (size < KVFOLD_MIN_MAPPED) return calloc(size, 1);
        size_t slack = size < KVFOLD_HUGE_PAGE ? 0 : KVFOLD_HUGE_PAGE;
        size += -size % getpagesize();
        int flags = MAP_PRIVATE | MAP_ANON;
        char *start = mmap(NULL, size + slack, PROT_READ | PROT_WRITE, flags, -1, 0);
        if (start == MAP_FAILED) return NULL;
        if (!slack) return start;
        size_t before = -(uintptr_t)start % slack;
        if (before) munmap(start, before);
        munmap(start + before + size, slack - before);
    #ifdef MADV_HUGEPAGE
        madvise(start + before, size, MADV_HUGEPAGE);
    #endif
        return start + before;
    }

    static inline void kvfold_prefault(void *start, size_t size) {
    #ifdef MADV_POPULATE_WRITE
        if (size >= KVFOLD_MIN_MAPPED && size < KVFOLD_HUGE_PAGE) {
            madvise(start, size, MADV_POPULATE_WRITE);
        }
    #endif
    }

    static inline void kvfold_free_zeroed(void *start, size_t size) {
        if (size < KVFOLD_MIN_MAPPED) free(start); else munmap(start, size);
    }
    """
    void *alloc_zeroed "kvfold_alloc_zeroed" (size_t size)  # NULL if there is no room
    void prefault "kvfold_prefault" (void *start, size_t size)  # cheaper than a fault a page
    void free_zeroed "kvfold_free_zeroed" (void *start, size_t size)
