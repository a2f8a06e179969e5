# Integer helpers, and the compiler built-ins that GCC and Clang have on every 64-bit target.

from libc.stdint cimport uint8_t, uint64_t

cdef extern from * nogil:
    """
    typedef unsigned __int128 kvfold_uint128;

    static inline uint64_t kvfold_load_big_endian(const uint8_t *bytes) {
        uint64_t word;
        memcpy(&word, bytes, 8);
    #if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
        word = __builtin_bswap64(word);
    #endif
        return word;
    }
    """
    ctypedef unsigned long long uint128_t "kvfold_uint128"
    uint64_t load_big_endian "kvfold_load_big_endian" (const uint8_t *eight_bytes)
    uint64_t reverse_bytes "__builtin_bswap64" (uint64_t word)
    void prefetch "__builtin_prefetch" (const void *address)
    int trailing_zeros "__builtin_ctzll" (uint64_t nonzero)
    int leading_zeros "__builtin_clzll" (uint64_t nonzero)
    const uint64_t ALL_ONES "UINT64_MAX"
    const uint64_t ONE "UINT64_C(1)"


cdef inline uint64_t scramble(uint64_t x) noexcept nogil:
    """Return x with every bit spread over the word. It is SplitMix64's finalizer, a bijection."""
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ULL
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBULL
    return x ^ (x >> 31)


cdef inline uint64_t unscramble(uint64_t x) noexcept nogil:
    x = (x ^ (x >> 31) ^ (x >> 62)) * 0x319642B2D24D8EC3ULL
    x = (x ^ (x >> 27) ^ (x >> 54)) * 0x96DE1B173F119089ULL
    return x ^ (x >> 30) ^ (x >> 60)


cdef inline uint64_t gcd(uint64_t a, uint64_t b) noexcept nogil:
    while b:
        a, b = b, a % b
    return a
