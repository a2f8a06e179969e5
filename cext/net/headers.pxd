from cpython.bytes cimport PyBytes_AS_STRING


cdef inline bytes lowercase(bytes name):
    """Return `name.lower()`, with no copy if it is already so."""
    cdef Py_ssize_t i, size = len(name)
    cdef const char *text = PyBytes_AS_STRING(name)
    for i in range(size):
        if c"A" <= text[i] <= c"Z":
            return name.lower()
    return name
