# A prefix's name: a hash of its adapter, salt, images and tokens.
#
# It is the polynomial root * x**n + t[0] * x**(n-1) + ... + t[n-1] modulo the prime 2**61 - 1,
# with x and the root drawn at random. A mark (adapter, salt or image) adds its digest to the token
# that it starts at. So:
# - a name does not depend on how the tokens were cut into blocks, and one pass over a prompt
#   serves every block size in a fleet;
# - two prompts of n tokens collide with probability at most n / 2**61, whoever chose them;
# - the products of a block are independent, so the processor overlaps them;
# - a name can be taken back to an earlier boundary.
#
# Snapshots hold names and the seed, so a change to any value here is a change of their format.

cdef extern from *:
    const uint64_t PRIME "((UINT64_C(1) << 61) - 1)"

cdef enum:
    RUN = 16  # tokens summed between two reductions


cdef struct Namer:
    uint64_t root  # the name of the empty prefix
    uint64_t powers[RUN + 1]
    uint64_t inverse  # of x
    uint64_t text_base


cdef inline uint64_t _reduce(uint128_t value) noexcept nogil:
    """The remainder of a value below 2**124."""
    cdef uint64_t folded = (<uint64_t>value & PRIME) + <uint64_t>(value >> 61)
    folded = (folded & PRIME) + (folded >> 61)
    return folded - PRIME if folded >= PRIME else folded


cdef inline uint64_t plus(uint64_t a, uint64_t b) noexcept nogil:
    return _reduce(a + b)


cdef inline uint64_t minus(uint64_t a, uint64_t b) noexcept nogil:
    return _reduce(a + PRIME - b)


cdef inline uint64_t _times(uint64_t a, uint64_t b) noexcept nogil:
    return _reduce(<uint128_t>a * b)


cdef inline uint64_t _power(uint64_t base, uint64_t exponent) noexcept nogil:
    cdef uint64_t result = 1
    while exponent:
        if exponent & 1:
            result = _times(result, base)
        base = _times(base, base)
        exponent >>= 1
    return result


cdef inline uint64_t _draw(uint64_t seed, uint64_t number) noexcept nogil:
    return 2 + scramble(scramble(seed) + number) % (PRIME - 2)


cdef inline void seed_namer(Namer *namer, uint64_t seed) noexcept nogil:
    cdef int i
    cdef uint64_t x = _draw(seed, 1)
    namer.root = _draw(seed, 2)
    namer.text_base = _draw(seed, 3)
    namer.inverse = _power(x, PRIME - 2)
    for i in range(RUN + 1):
        namer.powers[i] = _power(x, i)


cdef inline uint64_t _extend_run(
    const Namer *namer, uint64_t name, const uint32_t *tokens, size_t count
) noexcept nogil:
    cdef uint128_t total = 0
    cdef size_t i
    for i in range(count):
        total += <uint128_t>tokens[i] * namer.powers[count - 1 - i]
    return _reduce(total + <uint128_t>name * namer.powers[count])


cdef inline uint64_t extend(
    const Namer *namer, uint64_t name, const uint32_t *tokens, size_t count
) noexcept nogil:
    """The name of a prefix followed by these tokens."""
    while count >= RUN:
        name = _extend_run(namer, name, tokens, RUN)
        tokens += RUN
        count -= RUN
    return _extend_run(namer, name, tokens, count) if count else name


cdef inline uint64_t retract(
    const Namer *namer, uint64_t name, const uint32_t *tokens, size_t count
) noexcept nogil:
    """The name of a prefix without its last tokens, which are these."""
    return _times(minus(name, extend(namer, 0, tokens, count)), _power(namer.inverse, count))


cdef inline uint64_t mark_term(
    const Namer *namer, MarkKind kind, const uint8_t *text, size_t size, size_t tokens_after
) noexcept nogil:
    """What a mark adds to the name of a prefix that goes on for `tokens_after` more tokens."""
    cdef uint64_t digest = kind
    cdef size_t i
    for i in range(size):
        digest = _reduce(<uint128_t>digest * namer.text_base + text[i])
    # Scrambled, or two marks on one token could be chosen to have the sum of two others.
    digest = _reduce(scramble(digest ^ namer.root))
    return _times(digest, _power(namer.powers[1], tokens_after))


cdef inline uint64_t marked_root(const Namer *namer, uint64_t terms) noexcept nogil:
    """What to extend in place of the root, if the first token has marks with these terms."""
    return plus(namer.root, _times(terms, namer.inverse))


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
