// The kernels for AVX2 with FMA and F16C.
#include <immintrin.h>

#define TENSOROP_REGISTER_BYTES 32
#include "registers.h"

namespace {

INLINE Doubles fused(Doubles a, Doubles b, Doubles c) { return _mm256_fmadd_pd(a, b, c); }
INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE bool all_at_least(Floats a, Floats b) {
    return !_mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_NGE_UQ));
}
INLINE double sum_lanes(Doubles v) {
    __m128d pairs = _mm256_castpd256_pd128(v) + _mm256_extractf128_pd(v, 1);
    return pairs[0] + pairs[1];
}

INLINE Vec widen(Floats v) {
    return {_mm256_cvtps_pd(_mm256_castps256_ps128(v)),
            _mm256_cvtps_pd(_mm256_extractf128_ps(v, 1))};
}
INLINE __m128 four_from(const float* p) { return _mm_loadu_ps(p); }
INLINE __m128 four_from(const Float16* p) { return _mm_cvtph_ps(_mm_loadu_si64(p)); }
INLINE __m128 four_from(const BFloat16* p) {
    return (__m128)_mm_unpacklo_epi16(_mm_setzero_si128(), _mm_loadu_si64(p));
}
template <class T> INLINE Vec widen_from(const T* p) {
    return {_mm256_cvtps_pd(four_from(p)), _mm256_cvtps_pd(four_from(p + 4))};
}
INLINE Floats narrow(Vec v) {
    return _mm256_set_m128(_mm256_cvtpd_ps(v.hi), _mm256_cvtpd_ps(v.lo));
}

INLINE Words as_high_halves(Shorts v) { return (Words)_mm256_cvtepu16_epi32((__m128i)v) << 16; }
INLINE Shorts high_halves(Words v) {
    __m256i low = (__m256i)(v >> 16);
    return (Shorts)_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
}
INLINE Floats from_float16(Shorts v) { return _mm256_cvtph_ps((__m128i)v); }
INLINE Shorts to_float16(Floats v) { return (Shorts)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }

// Masks go by 4 bytes, so an odd half-precision element is moved apart from the rest.
INLINE __m256i word_mask(int bytes) { return (__m256i)(Words{0, 1, 2, 3, 4, 5, 6, 7} < bytes / 4); }

template <class Register> INLINE Register load_bytes(const void* p, int bytes) {
    if constexpr (sizeof(Register) == 32) {
        return (Register)_mm256_maskload_epi32((const int*)p, word_mask(bytes));
    } else {
        Shorts pairs =
            (Shorts)_mm_maskload_epi32((const int*)p, _mm256_castsi256_si128(word_mask(bytes)));
        uint16_t last = bytes / 2 - 1, value = load_register<uint16_t>((const uint16_t*)p + last);
        return Shorts{0, 1, 2, 3, 4, 5, 6, 7} == last ? Shorts{} + value : pairs;
    }
}
template <class Register> INLINE void store_bytes(void* p, Register v, int bytes) {
    if constexpr (sizeof(Register) == 32) {
        _mm256_maskstore_epi32((int*)p, word_mask(bytes), (__m256i)v);
    } else {
        _mm_maskstore_epi32((int*)p, _mm256_castsi256_si128(word_mask(bytes)), (__m128i)v);
        store_register((uint16_t*)p + bytes / 2 - 1, uint16_t(v[bytes / 2 - 1]));
    }
}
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
