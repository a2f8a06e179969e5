# The prefix hash: kvfold's own hash of a prefix's adapter, salt, images and tokens.
#
# It is the polynomial root * x**n + t[0] * x**(n-1) + ... + t[n-1] modulo the prime 2**61 - 1,
# with x and the root drawn at random. An extra key (adapter, salt or image) adds its digest to the
# token that it starts at. So:
# - the hash does not depend on how the tokens were cut into blocks, and one pass over a prompt
#   serves every block size in a fleet;
# - two prompts of n tokens collide with probability at most n / 2**61, whoever chose them;
# - the products of a block are independent, so the processor overlaps them;
# - the hash of a shorter prefix can be computed back from that of a longer one.
#
# Snapshots have prefix hashes and the seed, so a change to any value here changes their format.

cdef extern from *:
    const uint64_t PRIME "((UINT64_C(1) << 61) - 1)"

cdef enum:
    RUN = 16  # tokens summed between two reductions


cdef struct Hasher:
    uint64_t root  # the hash of the empty prefix
    uint64_t powers[RUN + 1]
    uint64_t inverse  # of x
    uint64_t text_base


cdef inline uint64_t _reduce(uint128_t value) noexcept nogil:
    """Return the remainder modulo the prime, for a value below 2**124."""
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


cdef inline void seed_hasher(Hasher *hasher, uint64_t seed) noexcept nogil:
    cdef int i
    cdef uint64_t x = _draw(seed, 1)
    hasher.root = _draw(seed, 2)
    hasher.text_base = _draw(seed, 3)
    hasher.inverse = _power(x, PRIME - 2)
    for i in range(RUN + 1):
        hasher.powers[i] = _power(x, i)


cdef inline uint64_t _extend_run(
    const Hasher *hasher, uint64_t prefix_hash, const uint32_t *tokens, size_t count
) noexcept nogil:
    cdef uint128_t total = 0
    cdef size_t i
    for i in range(count):
        total += <uint128_t>tokens[i] * hasher.powers[count - 1 - i]
    return _reduce(total + <uint128_t>prefix_hash * hasher.powers[count])


cdef inline uint64_t extend(
    const Hasher *hasher, uint64_t prefix_hash, const uint32_t *tokens, size_t count
) noexcept nogil:
    """Return the hash of the prefix followed by these tokens."""
    while count >= RUN:
        prefix_hash = _extend_run(hasher, prefix_hash, tokens, RUN)
        tokens += RUN
        count -= RUN
    return _extend_run(hasher, prefix_hash, tokens, count) if count else prefix_hash


cdef inline uint64_t retract(
    const Hasher *hasher, uint64_t prefix_hash, const uint32_t *tokens, size_t count
) noexcept nogil:
    """Return the hash of the prefix without its last tokens, which are these."""
    cdef uint64_t shifted = minus(prefix_hash, extend(hasher, 0, tokens, count))
    return _times(shifted, _power(hasher.inverse, count))


cdef inline uint64_t key_term(
    const Hasher *hasher, ExtraKeyKind kind, const uint8_t *text, size_t size, size_t tokens_after
) noexcept nogil:
    """Return what an extra key adds to the hash of a prefix with `tokens_after` more tokens."""
    cdef uint64_t digest = kind
    cdef size_t i
    for i in range(size):
        digest = _reduce(<uint128_t>digest * hasher.text_base + text[i])
    # Scrambled, or two keys on one token could be chosen to have the sum of two others.
    digest = _reduce(scramble(digest ^ hasher.root))
    return _times(digest, _power(hasher.powers[1], tokens_after))


cdef inline uint64_t keyed_root(const Hasher *hasher, uint64_t terms) noexcept nogil:
    """Return the hash to extend in place of the root, if the first token has these key terms."""
    return plus(hasher.root, _times(terms, hasher.inverse))


cdef struct PromptHashes:
    size_t unit, lookahead, count
    uint64_t *at  # at[j] is the hash of the first (j + 1) * unit + lookahead tokens


cdef inline hash_prompt(
    const Hasher *hasher, PromptHashes *hashes, const uint32_t *tokens, adapter, salt, images
):
    """Fill in the hashes of the prompt's prefixes in one pass. `tokens` must cover them all."""
    if not hashes.count:
        return
    memset(hashes.at, 0, hashes.count * sizeof(uint64_t))
    if adapter:
        _add_key(hasher, hashes, ADAPTER_KEY, adapter, 0)
    if salt:
        _add_key(hasher, hashes, TEXT_KEY, salt, 0)
    for identifier, offset in images:
        _add_key(hasher, hashes, IMAGE_KEY, identifier, offset)
    _add_tokens(hasher, hashes[0], tokens)


cdef inline array.array prefix_hashes_of(
    const Hasher *hasher, prompt, size_t unit, size_t lookahead
):
    """Return the prefix hash at every multiple of `unit` tokens of an `indexer.Prompt`."""
    if not unit:
        raise ValueError("blocks have at least one token")
    tokens, adapter, salt, images = prompt
    cdef array.array ids = packed(tokens, array.array("I"))
    cdef size_t count = (max(<size_t>len(ids), lookahead) - lookahead) // unit
    cdef array.array found = array.clone(array.array("Q"), count, zero=False)
    cdef uint64_t *out = <uint64_t *>found.data.as_voidptr
    cdef PromptHashes hashes = PromptHashes(unit, lookahead, count, out)
    hash_prompt(hasher, &hashes, ids.data.as_uints, adapter, salt, images)
    return found


cdef inline _add_key(
    const Hasher *hasher, PromptHashes *hashes, ExtraKeyKind kind, str text, size_t position
):
    """Add an extra key's term to the first hash that covers it; `_add_tokens` carries it on."""
    cdef bytes encoded = text.encode("utf-8", "surrogatepass")
    cdef size_t j = (max(position, hashes.lookahead) - hashes.lookahead) // hashes.unit
    cdef size_t after = (j + 1) * hashes.unit + hashes.lookahead - 1 - position
    if j < hashes.count:
        hashes.at[j] = plus(
            hashes.at[j], key_term(hasher, kind, <const uint8_t *>encoded, len(encoded), after)
        )


cdef inline void _add_tokens(
    const Hasher *hasher, PromptHashes hashes, const uint32_t *tokens
) noexcept nogil:
    cdef uint64_t running = extend(hasher, hasher.root, tokens, hashes.lookahead)
    cdef size_t j
    tokens += hashes.lookahead
    if hashes.unit == RUN:  # the usual size, for which the compiler can then unroll it all
        for j in range(hashes.count):
            running = _extend_run(hasher, running, tokens + j * RUN, RUN)
            running = hashes.at[j] = plus(running, hashes.at[j]) if hashes.at[j] else running
        return
    for j in range(hashes.count):
        running = extend(hasher, running, tokens + j * hashes.unit, hashes.unit)
        running = hashes.at[j] = plus(running, hashes.at[j]) if hashes.at[j] else running
