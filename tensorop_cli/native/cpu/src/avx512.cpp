// The kernels for AVX-512 (F, VL, BW and DQ).
#include <immintrin.h>

#define TENSOROP_REGISTER_BYTES 64
#include "registers.h"

namespace {

INLINE Doubles fused(Doubles a, Doubles b, Doubles c) { return _mm512_fmadd_pd(a, b, c); }
INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE bool all_at_least(Floats a, Floats b) { return !_mm512_cmp_ps_mask(a, b, _CMP_NGE_UQ); }
INLINE double sum_lanes(Doubles v) { return _mm512_reduce_add_pd(v); }

INLINE Vec widen(Floats v) {
    return {_mm512_cvtps_pd(_mm512_castps512_ps256(v)),
            _mm512_cvtps_pd(_mm512_extractf32x8_ps(v, 1))};
}
INLINE __m256 eight_from(const float* p) { return _mm256_loadu_ps(p); }
INLINE __m256 eight_from(const Float16* p) { return _mm256_cvtph_ps(load_register<__m128i>(p)); }
INLINE __m256 eight_from(const BFloat16* p) {
    // Loading the values into both halves is free, and one byte shuffle then spreads them.
    const __m256i places = _mm256_setr_epi16(-1, 0x100, -1, 0x302, -1, 0x504, -1, 0x706,  //
                                             -1, 0x908, -1, 0xB0A, -1, 0xD0C, -1, 0xF0E);
    return (__m256)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_register<__m128i>(p)),
                                       places);
}
template <class T> INLINE Vec widen_from(const T* p) {
    return {_mm512_cvtps_pd(eight_from(p)), _mm512_cvtps_pd(eight_from(p + 8))};
}
INLINE Floats narrow(Vec v) {
    return _mm512_insertf32x8(_mm512_castps256_ps512(_mm512_cvtpd_ps(v.lo)), _mm512_cvtpd_ps(v.hi),
                              1);
}

INLINE Words as_high_halves(Shorts v) {
    const Words places = Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} << 16;
    return (Words)_mm512_maskz_permutexvar_epi16(0xAAAAAAAA, (__m512i)places,
                                                 _mm512_castsi256_si512((__m256i)v));
}
INLINE Shorts high_halves(Words v) {
    const Shorts odd = {1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31};
    __m512i picked = _mm512_permutexvar_epi16(_mm512_castsi256_si512((__m256i)odd), (__m512i)v);
    return (Shorts)_mm512_castsi512_si256(picked);
}
INLINE Floats from_float16(Shorts v) { return _mm512_cvtph_ps((__m256i)v); }
INLINE Shorts to_float16(Floats v) { return (Shorts)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }

template <class Register> INLINE Register load_bytes(const void* p, int bytes) {
    if constexpr (sizeof(Register) == 64) {
        return (Register)_mm512_maskz_loadu_epi8(_bzhi_u64(~0ull, bytes), p);
    } else {
        return (Register)_mm256_maskz_loadu_epi8(_bzhi_u32(~0u, bytes), p);
    }
}
template <class Register> INLINE void store_bytes(void* p, Register v, int bytes) {
    if constexpr (sizeof(Register) == 64) {
        _mm512_mask_storeu_epi8(p, _bzhi_u64(~0ull, bytes), (__m512i)v);
    } else {
        _mm256_mask_storeu_epi8(p, _bzhi_u32(~0u, bytes), (__m256i)v);
    }
}
template <class Register> INLINE void store_past_cache(void* p, Register v) {
    if constexpr (sizeof(Register) == 64) {
        _mm512_stream_si512((__m512i*)p, (__m512i)v);
    } else {
        _mm256_stream_si256((__m256i*)p, (__m256i)v);
    }
}
INLINE void finish_stores() { _mm_sfence(); }

}  // namespace

#include "entry_points.h"
