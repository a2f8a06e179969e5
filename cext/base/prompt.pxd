# The names of all of a prompt's prefixes, in one pass.

from cpython cimport array
from cpython.list cimport PyList_GET_ITEM
from libc.stdint cimport uint8_t, uint32_t, uint64_t
from libc.string cimport memset

from kvfold.cext.base.prefix_hash cimport (
    ADAPTER_MARK, IMAGE_MARK, TEXT_MARK, MarkKind, Namer, extend, mark_term, plus,
)


cdef struct Names:
    size_t unit, lookahead, count
    uint64_t *at  # at[j] is of the first (j + 1) * unit + lookahead tokens


cdef inline name_prompt(
    const Namer *namer, Names *names, const uint32_t *tokens, adapter, salt, images
):
    """Fill in `names`. There must be tokens for them all."""
    if not names.count:
        return
    memset(names.at, 0, names.count * sizeof(uint64_t))
    if adapter:
        _add_mark(namer, names, ADAPTER_MARK, adapter, 0)
    if salt:
        _add_mark(namer, names, TEXT_MARK, salt, 0)
    for identifier, offset in images:
        _add_mark(namer, names, IMAGE_MARK, identifier, offset)
    _add_tokens(namer, names[0], tokens)


cdef inline array.array names_of(const Namer *namer, prompt, size_t unit, size_t lookahead):
    """The same for an `indexer.Prompt`, as an array."""
    if not unit:
        raise ValueError("blocks have at least one token")
    tokens, adapter, salt, images = prompt
    cdef array.array ids = packed(tokens, array.array("I"))
    cdef size_t count = (max(<size_t>len(ids), lookahead) - lookahead) // unit
    cdef array.array found = array.clone(array.array("Q"), count, zero=False)
    cdef Names names = Names(unit, lookahead, count, <uint64_t *>found.data.as_voidptr)
    name_prompt(namer, &names, ids.data.as_uints, adapter, salt, images)
    return found


cdef inline _add_mark(const Namer *namer, Names *names, MarkKind kind, str text, size_t position):
    """Each name starts as the sum of the marks that it is the first to cover."""
    cdef bytes encoded = text.encode("utf-8", "surrogatepass")
    cdef size_t j = (max(position, names.lookahead) - names.lookahead) // names.unit
    cdef size_t after = (j + 1) * names.unit + names.lookahead - 1 - position
    if j < names.count:
        names.at[j] = plus(
            names.at[j], mark_term(namer, kind, <const uint8_t *>encoded, len(encoded), after)
        )


cdef inline void _add_tokens(
    const Namer *namer, Names names, const uint32_t *tokens
) noexcept nogil:
    cdef uint64_t name = extend(namer, namer.root, tokens, names.lookahead)
    cdef size_t j
    for j in range(names.count):
        name = extend(namer, name, tokens + names.lookahead + j * names.unit, names.unit)
        if names.at[j]:
            name = plus(name, names.at[j])
        names.at[j] = name


cdef inline array.array packed(tokens, array.array template):
    """The ids as an array like `template`, which is of type "I". One that is so is not copied."""
    if isinstance(tokens, array.array) and tokens.typecode == "I":
        return tokens
    cdef list ids = tokens if type(tokens) is list else list(tokens)
    cdef array.array result = array.clone(template, len(ids), zero=False)
    cdef Py_ssize_t i
    try:
        for i in range(len(result)):
            # Borrowing spares a write to each int. Other types run code, which may change `ids`.
            if i < len(ids) and type(<object>PyList_GET_ITEM(ids, i)) is int:
                result.data.as_uints[i] = <object>PyList_GET_ITEM(ids, i)
            else:
                result.data.as_uints[i] = ids[i]
    except OverflowError:
        raise ValueError("token ids must be from 0 to 2**32 - 1") from None
    return result
