// The kernels for AVX2 with FMA and F16C.
#include <immintrin.h>

#define TENSOROP_REGISTER_BYTES 32
#include "registers.h"

#include "partial_copies.h"

namespace {

INLINE Doubles fused(Doubles a, Doubles b, Doubles c) { return _mm256_fmadd_pd(a, b, c); }
INLINE double sum_lanes(Doubles v) {
    __m128d pairs = _mm256_castpd256_pd128(v) + _mm256_extractf128_pd(v, 1);
    return pairs[0] + pairs[1];
}

INLINE Vec widen(Floats v) {
    return {_mm256_cvtps_pd(_mm256_castps256_ps128(v)),
            _mm256_cvtps_pd(_mm256_extractf128_ps(v, 1))};
}
INLINE Vec widen_from(const float* p) {
    return {_mm256_cvtps_pd(_mm_loadu_ps(p)), _mm256_cvtps_pd(_mm_loadu_ps(p + 4))};
}
INLINE Floats narrow(Vec v) { return _mm256_set_m128(_mm256_cvtpd_ps(v.hi), _mm256_cvtpd_ps(v.lo)); }

INLINE Words extend(Shorts v) { return (Words)_mm256_cvtepu16_epi32((__m128i)v); }
INLINE Shorts high_halves(Words v) {
    __m256i low = (__m256i)(v >> 16);
    return (Shorts)_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
}
INLINE Floats from_float16(Shorts v) { return _mm256_cvtph_ps((__m128i)v); }
INLINE Shorts to_float16(Floats v) { return (Shorts)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }

template <class Register> INLINE void store_past_cache(void* p, Register v) {
    if constexpr (sizeof(Register) == 32) {
        _mm256_stream_si256((__m256i*)p, (__m256i)v);
    } else {
        _mm_stream_si128((__m128i*)p, (__m128i)v);
    }
}
INLINE void finish_stores() { _mm_sfence(); }

}  // namespace

#include "entry_points.h"
