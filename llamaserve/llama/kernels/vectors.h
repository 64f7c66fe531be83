// Vectors of floats for AVX-512, AVX2 and NEON. Arithmetic uses the vector operators of GCC and Clang, so each
// instruction set needs only the few functions that have no operator.
#pragma once
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 8")

#if defined(__AVX512F__)
#define INSTRUCTIONS "AVX-512"
enum { LANES = 16, REGISTERS = 32 };
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define INSTRUCTIONS "AVX2"
enum { LANES = 8, REGISTERS = 16 };
#elif defined(__aarch64__)
#define INSTRUCTIONS "NEON"
enum { LANES = 4, REGISTERS = 32 };
#else
#error "this processor has none of AVX2, AVX-512 and NEON"
#endif

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ivec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint16_t half;

// splat:       x in every lane.
// splat_half:  one half float in every lane.
// widen:       LANES half floats as floats.
// widen_bytes: LANES signed bytes as floats.
// larger:      the larger of each pair of lanes.
// pair_sums:   the sums of a's neighbouring lanes, followed by those of b's.
#if defined(__AVX512F__)
#include <immintrin.h>
INLINE vec splat(float x) { return _mm512_set1_ps(x); }
INLINE vec widen(const half *from) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)from)); }
INLINE vec splat_half(const half *x) { return _mm512_cvtph_ps(_mm256_set1_epi16(*x)); }
INLINE vec widen_bytes(const int8_t *from) { return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)from))); }
INLINE vec larger(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE vec pair_sums(vec a, vec b) {
    const ivec even = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
    return _mm512_permutex2var_ps(a, (__m512i)even, b) + _mm512_permutex2var_ps(a, (__m512i)(even + 1), b);
}
#elif defined(__AVX2__)
#include <immintrin.h>
INLINE vec splat(float x) { return _mm256_set1_ps(x); }
INLINE vec widen(const half *from) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from)); }
INLINE vec splat_half(const half *x) { return _mm256_cvtph_ps(_mm_set1_epi16(*x)); }
INLINE vec widen_bytes(const int8_t *from) { return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)from))); }
INLINE vec larger(vec a, vec b) { return _mm256_max_ps(a, b); }
INLINE vec pair_sums(vec a, vec b) { return (vec)_mm256_permute4x64_pd((__m256d)_mm256_hadd_ps(a, b), 0xD8); }
#else
#include <arm_neon.h>
INLINE vec splat(float x) { return vdupq_n_f32(x); }
INLINE vec widen(const half *from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }
INLINE vec splat_half(const half *x) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_dup_u16(x))); }
INLINE vec widen_bytes(const int8_t *from) {
    int32_t four;
    __builtin_memcpy(&four, from, 4);
    return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(four))))));
}
INLINE vec larger(vec a, vec b) { return vmaxq_f32(a, b); }
INLINE vec pair_sums(vec a, vec b) { return vpaddq_f32(a, b); }
#endif

// Returns a vector whose lane i is the sum of all lanes of vectors[i]. It overwrites the LANES vectors.
INLINE vec lane_sums(vec *vectors) {
#pragma GCC unroll 4
    for (int count = LANES / 2; count; count /= 2) {
#pragma GCC unroll 8
        for (int i = 0; i < count; i++) vectors[i] = pair_sums(vectors[2 * i], vectors[2 * i + 1]);
    }
    return vectors[0];
}

// Returns e^x for x <= 0, and exactly 0 where that would not be a normal float.
// It splits x as n ln 2 + r, takes e^r from its Taylor series, and puts n in the exponent's bits.
INLINE vec exponential(vec x) {
    const float least = -87, ln2_high = 0.693359375f, ln2_low = -2.12194440e-4f;
    const vec clamped = larger(x, splat(least));
    const ivec n = __builtin_convertvector(clamped * 1.44269504f - 0.5f, ivec);
    const vec whole = __builtin_convertvector(n, vec);
    const vec r = clamped - whole * ln2_high - whole * ln2_low;
    const vec series =
        1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
    return (vec)((ivec)(series * (vec)((n + 127) << 23)) & (x > least));
}

// Returns tanh x, as (1 - e) / (1 + e) for e = e^(-2|x|), with the sign of x.
INLINE vec hyperbolic_tangent(vec x) {
    const ivec sign = (ivec)x & INT32_MIN;
    const vec e = exponential((vec)((ivec)x ^ sign) * -2);
    return (vec)((ivec)((1 - e) / (1 + e)) | sign);
}
