// Vectors of bytes and 32-bit integers for AVX-512 and AVX2, which matmul.c needs beside those of vectors.h.
#pragma once
#include "vectors.h"

#if defined(__AVX512VNNI__) || (defined(__AVXVNNI__) && !defined(__AVX512F__))
#define HAS_VNNI 1
#else
#define HAS_VNNI 0
#endif

typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));

INLINE __m128i load_16(const void *from) { return _mm_loadu_si128(from); }

// every_fourth_row: 16 bytes of each of the rows 0, 4, 8 and so on.
// low_half_float:   the half float in the low 16 bits of each lane.
// round_to_bytes:   stores each lane as the nearest signed byte.
// with_signs:       the bytes of `a`, negated where those of `b` are negative.
#ifdef __AVX512F__
#define WIDE(name) _mm512_##name
typedef __m512i native;
INLINE native every_fourth_row(const char *from, size_t stride) {
    native rows = _mm512_castsi128_si512(load_16(from));
    rows = _mm512_inserti32x4(rows, load_16(from + 4 * stride), 1);
    rows = _mm512_inserti32x4(rows, load_16(from + 8 * stride), 2);
    return _mm512_inserti32x4(rows, load_16(from + 12 * stride), 3);
}
INLINE vec low_half_float(ivec x) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((native)x)); }
INLINE void round_to_bytes(vec x, int8_t *to) { _mm_storeu_si128((void *)to, _mm512_cvtepi32_epi8(_mm512_cvtps_epi32(x))); }
INLINE native with_signs(native a, native b) { return _mm512_mask_sub_epi8(a, _mm512_movepi8_mask(b), (native){0}, a); }
INLINE float largest_lane(vec x) { return _mm512_reduce_max_ps(x); }
#define DPBUSD _mm512_dpbusd_epi32
#else
#define WIDE(name) _mm256_##name
typedef __m256i native;
INLINE native every_fourth_row(const char *from, size_t stride) {
    return _mm256_inserti128_si256(_mm256_castsi128_si256(load_16(from)), load_16(from + 4 * stride), 1);
}
INLINE __m128i to_16_bits(native x) { return _mm_packs_epi32(_mm256_castsi256_si128(x), _mm256_extracti128_si256(x, 1)); }
INLINE vec low_half_float(ivec x) { return _mm256_cvtph_ps(to_16_bits((native)((ivec)((uvec)x << 16) >> 16))); }
INLINE void round_to_bytes(vec x, int8_t *to) {
    const __m128i shorts = to_16_bits(_mm256_cvtps_epi32(x));
    _mm_storel_epi64((void *)to, _mm_packs_epi16(shorts, shorts));
}
INLINE native with_signs(native a, native b) { return _mm256_sign_epi8(a, b); }
INLINE float largest_lane(vec x) {
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    four = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return four[0] > four[1] ? four[0] : four[1];
}
#define DPBUSD _mm256_dpbusd_avx_epi32
#endif

// Reads 16 bytes from each of LANES rows. Lane r of out[i] gets the bytes 4i to 4i + 3 of row r.
INLINE void transpose(const char *from, size_t stride, ivec out[4]) {
    __asm__("" : "+r"(from));  // or the compiler keeps a pointer for each row, and runs out of registers
    native rows[4];
    UNROLL for (int i = 0; i < 4; i++) rows[i] = every_fourth_row(from + i * stride, stride);
    const native low01 = WIDE(unpacklo_epi32)(rows[0], rows[1]), high01 = WIDE(unpackhi_epi32)(rows[0], rows[1]);
    const native low23 = WIDE(unpacklo_epi32)(rows[2], rows[3]), high23 = WIDE(unpackhi_epi32)(rows[2], rows[3]);
    out[0] = (ivec)WIDE(unpacklo_epi64)(low01, low23);
    out[1] = (ivec)WIDE(unpackhi_epi64)(low01, low23);
    out[2] = (ivec)WIDE(unpacklo_epi64)(high01, high23);
    out[3] = (ivec)WIDE(unpackhi_epi64)(high01, high23);
}

INLINE void transpose_32(const char *from, size_t stride, ivec out[8]) {
    transpose(from, stride, out);
    transpose(from + 16, stride, out + 4);
}

// Returns `count` bits of each byte, from bit `first` on.
INLINE ivec bit_field(ivec x, int first, int count) { return x >> first & 0x01010101 * ((1 << count) - 1); }

INLINE ivec signed_byte(ivec x, int index) { return (ivec)((uvec)x << (24 - 8 * index)) >> 24; }

INLINE vec to_floats(ivec x) { return __builtin_convertvector(x, vec); }

INLINE int sum_16_bytes(const int8_t *from) {
    const __m128i halves = _mm_sad_epu8(_mm_xor_si128(load_16(from), _mm_set1_epi8(-128)), _mm_setzero_si128());
    return halves[0] + halves[1] - 16 * 128;
}

// Returns, in each lane, the dot product of that lane's bytes in `length` vectors with 4 * `length` signed bytes.
// The weights are unsigned and have so many `bits`, except that 8-bit ones are signed where there is no VNNI.
INLINE ivec dot_bytes(const ivec *weights, const int32_t *activations, const int length, const int bits) {
    native sum = {0}, pairs = {0};
    UNROLL for (int i = 0; i < length; i++) {
        const native w = (native)weights[i], a = WIDE(set1_epi32)(activations[i]);
#if HAS_VNNI
        sum = DPBUSD(sum, w, a);
#else
        // The sums of pairs stay in 16 bits for as long as they can't overflow.
        const int run = bits == 8 ? 1 : 128 >> bits;
        const native products = bits == 8 ? WIDE(maddubs_epi16)(WIDE(abs_epi8)(w), with_signs(a, w)) : WIDE(maddubs_epi16)(w, a);
        pairs = i % run ? WIDE(add_epi16)(pairs, products) : products;
        if ((i + 1) % run == 0) sum = WIDE(add_epi32)(sum, WIDE(madd_epi16)(pairs, WIDE(set1_epi16)(1)));
#endif
    }
    return (ivec)sum;
}
