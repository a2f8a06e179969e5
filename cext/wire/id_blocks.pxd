# Reads token ids 64 bytes at a time with AVX2. Without it, this reads none.

from libc.stdint cimport uint8_t

cdef extern from * nogil:
    """
    #ifdef __x86_64__
    #include <immintrin.h>
    #define KVFOLD_AVX2 __attribute__((target("avx2,bmi,popcnt")))

    /* A bit for each of the 64 bytes that lies from `least` to `most`. */
    KVFOLD_AVX2 static inline uint64_t kvfold_bytes_in(const uint8_t *at, char least, char most) {
        uint64_t bits = 0;
        for (int half = 0; half < 64; half += 32) {
            __m256i bytes = _mm256_loadu_si256((const __m256i *)(at + half));
            __m256i kept = _mm256_max_epu8(bytes, _mm256_set1_epi8(least));
            kept = _mm256_min_epu8(kept, _mm256_set1_epi8(most));
            __m256i same = _mm256_cmpeq_epi8(bytes, least == most ? _mm256_set1_epi8(most) : kept);
            bits |= (uint64_t)(uint32_t)_mm256_movemask_epi8(same) << half;
        }
        return bits;
    }

    /* The numbers that four words end with, each after a comma or a space unless it fills it. */
    KVFOLD_AVX2 static inline __m128i kvfold_four_ids(const int64_t *words) {
        __m256i ids = _mm256_set_epi64x(words[3], words[2], words[1], words[0]);
        __m256i before = _mm256_cmpgt_epi8(_mm256_set1_epi8('0'), ids);
        before |= _mm256_srli_epi64(before, 8);
        before |= _mm256_srli_epi64(before, 16);
        before |= _mm256_srli_epi64(before, 32);
        ids = ids & ~before & _mm256_set1_epi8(15);
        ids = _mm256_maddubs_epi16(ids, _mm256_set1_epi16(1 << 8 | 10));
        ids = _mm256_madd_epi16(ids, _mm256_set1_epi32(1 << 16 | 100));
        ids = _mm256_madd_epi16(_mm256_packus_epi32(ids, ids), _mm256_set1_epi32(1 << 16 | 10000));
        return _mm256_castsi256_si128(_mm256_permute4x64_epi64(ids, 8));
    }

    KVFOLD_AVX2 static void kvfold_avx2_ids(const uint8_t **from, const uint8_t *end, unsigned **to)
    {
        const uint8_t *at = *from;
        unsigned *out = *to;
        uint64_t commas;
        while (end - at >= 64 && (commas = kvfold_bytes_in(at, ',', ','))) {
            int left = __builtin_clzll(commas);  /* bytes after the last comma */
            uint64_t digits = kvfold_bytes_in(at, '0', '9');
            uint64_t spaces = kvfold_bytes_in(at, ' ', ' ') & (commas << 1 | 1);
            uint64_t zeros_first = kvfold_bytes_in(at, '0', '0') & ~(digits << 1) & digits >> 1;
            uint64_t too_long = digits & digits >> 1;
            too_long &= too_long >> 2;
            too_long &= too_long >> 4 & digits >> 8;
            if ((~(digits | spaces | (commas & digits << 1)) | zeros_first | too_long) << left)
                break;
            unsigned *next = out + __builtin_popcountll(commas);
            for (; commas; out += 4) {
                int64_t words[4];
                for (int i = 0; i < 4; i++, commas &= commas - 1)
                    memcpy(words + i, at + _tzcnt_u64(commas) - 8, 8);
                _mm_storeu_si128((__m128i *)out, kvfold_four_ids(words));
            }
            at += 64 - left;
            out = next;
        }
        *from = at;
        *to = out;
    }

    #define kvfold_id_blocks(...) \\
        if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi")) \\
            kvfold_avx2_ids(__VA_ARGS__)
    #else
    #define kvfold_id_blocks(...)
    #endif
    """
    # Moves `at` and `out` past whole blocks of ids that have up to eight digits, a comma after
    # them and at most a space before. `at` must follow a comma, and eight bytes that may be read.
    # `out` needs room for an id in each two bytes up to `end`.
    void read_blocks "kvfold_id_blocks" (const uint8_t **at, const uint8_t *end, unsigned int **out)
