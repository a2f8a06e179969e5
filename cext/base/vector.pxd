# A growable array that needs no GIL. All zeros is an empty one; its owner frees `items`.

from libc.stdlib cimport realloc


cdef struct Vector:
    void *items
    size_t count
    size_t capacity


cdef inline int out_of_memory() except -1 with gil:
    raise MemoryError()


cdef inline int set_capacity(Vector *vector, size_t capacity, size_t item_size) except -1 nogil:
    cdef void *items = realloc(vector.items, capacity * item_size)
    if items == NULL:
        return out_of_memory()
    vector.items = items
    vector.capacity = capacity
    return 0


cdef inline void *append(Vector *vector, size_t count, size_t item_size) except NULL nogil:
    """Add `count` uninitialized items and return the first. Earlier pointers become invalid."""
    cdef size_t first = vector.count
    if first + count >= vector.capacity:
        set_capacity(vector, first + count + max(first, <size_t>64), item_size)
    vector.count += count
    return <char *>vector.items + first * item_size
