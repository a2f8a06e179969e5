# Quick keys for prefixes that are only compared with one another, at lengths that are agreed on.
#
# Unlike the prefix hash, a key depends on how the tokens were cut. Each run of tokens is summed as
# in UMAC's NH, so two runs collide with probability at most 2**-32, whoever chose them.

import secrets

from cpython.tuple cimport PyTuple_GetItem

cdef enum:
    PAD_WORDS = 128  # each hides two tokens

cdef uint32_t PAD[2 * PAD_WORDS]
PAD[:] = array.array("I", secrets.token_bytes(sizeof(PAD)))

cdef uint64_t ROOT = secrets.randbits(64)
cdef array.array NO_TOKENS = array.array("I")


cdef inline uint64_t extend_key(uint64_t key, const uint32_t *tokens, size_t count) noexcept nogil:
    """Return the key of the prefix followed by these tokens. It can be a table's."""
    cdef size_t run, i
    cdef uint64_t total
    cdef uint32_t first, second
    while count:
        run = min(count, <size_t>(2 * PAD_WORDS))
        total = 0
        for i in range(run // 2):
            first, second = tokens[i] + PAD[i], tokens[run // 2 + i] + PAD[PAD_WORDS + i]
            total += <uint64_t>first * second
        if run % 2:
            total += scramble(ROOT + tokens[run - 1])
        key = as_key(key + total + run)
        tokens, count = tokens + run, count - run
    return key


cdef inline _field(prompt, Py_ssize_t place):
    """Cython would index a named tuple through its `__getitem__`, at ten times the cost."""
    return <object>PyTuple_GetItem(prompt, place)


cdef inline uint64_t root_key(prompt) except 0:
    """Return the key of an `indexer.Prompt`'s empty prefix."""
    adapter, salt = _field(prompt, 1), _field(prompt, 2)
    if not (adapter or salt):
        return as_key(ROOT)
    return as_key(ROOT + <uint64_t>hash((adapter or "", salt or "")))


cdef inline array.array keyed_tokens(prompt):
    """Return its ids. All images have the same placeholders, so each one's first is replaced."""
    cdef array.array tokens = packed(_field(prompt, 0), NO_TOKENS)
    if images := _field(prompt, 3):
        tokens = array.copy(tokens)
        for image, offset in images:
            if offset < len(tokens):
                tokens[offset] = hash(image) & 0xffffffff
    return tokens
