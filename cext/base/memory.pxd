# Zeroed memory for tables.
#
# Large ones are mapped by themselves: what a table outgrows then goes back to the system, and it
# can have huge pages, without which nearly every probe also misses the TLB.

cdef extern from * nogil:
    """
    #include <sys/mman.h>
    #include <unistd.h>

    enum { KVFOLD_MIN_MAPPED = 128 << 10, KVFOLD_HUGE_PAGE = 2 << 20 };

    static inline void *kvfold_take_zeros(size_t size) {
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

    static inline void kvfold_fault_in(void *start, size_t size) {
    #ifdef MADV_POPULATE_WRITE
        if (size >= KVFOLD_MIN_MAPPED && size < KVFOLD_HUGE_PAGE) {
            madvise(start, size, MADV_POPULATE_WRITE);
        }
    #endif
    }

    static inline void kvfold_give_back(void *start, size_t size) {
        if (size < KVFOLD_MIN_MAPPED) free(start); else munmap(start, size);
    }
    """
    void *take_zeros "kvfold_take_zeros" (size_t size)  # NULL if there is no room
    void fault_in "kvfold_fault_in" (void *start, size_t size)  # cheaper than page by page
    void give_back "kvfold_give_back" (void *start, size_t size)
