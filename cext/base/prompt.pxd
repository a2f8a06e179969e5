# What a prefix hash covers: a prompt's token ids, and its extra keys (adapter, salt, images).

from cpython cimport array
from cpython.list cimport PyList_GET_ITEM, PyList_GET_SIZE


cdef enum ExtraKeyKind:
    ADAPTER_KEY = 1
    TEXT_KEY  # the salt; also any other bare key, which no query can then match
    IMAGE_KEY
    OPAQUE_KEY  # changes the engine's hash in a way that no query can express


cdef inline array.array packed(tokens, array.array template):
    """Return the ids as an array of type "I", like `template`. Such an array is not copied."""
    if isinstance(tokens, array.array) and tokens.typecode == "I":
        return tokens
    cdef list ids = tokens if type(tokens) is list else list(tokens)
    cdef array.array result = array.clone(template, len(ids), zero=False)
    cdef Py_ssize_t i
    try:
        for i in range(len(result)):
            # Borrowing spares a write to each int. Other types run code, which may change `ids`.
            if i < PyList_GET_SIZE(ids) and type(<object>PyList_GET_ITEM(ids, i)) is int:
                result.data.as_uints[i] = <object>PyList_GET_ITEM(ids, i)
            else:
                result.data.as_uints[i] = ids[i]
    except OverflowError:
        raise ValueError("token ids must be from 0 to 2**32 - 1") from None
    return result
