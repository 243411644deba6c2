// The kernels for AVX-512 (F, VL, BW and DQ).
#include <immintrin.h>

#define TENSOROP_REGISTER_BYTES 64
#include "registers.h"

namespace {

INLINE Doubles fused(Doubles a, Doubles b, Doubles c) { return _mm512_fmadd_pd(a, b, c); }
INLINE double sum_lanes(Doubles v) { return _mm512_reduce_add_pd(v); }

INLINE Vec widen(Floats v) {
    return {_mm512_cvtps_pd(_mm512_castps512_ps256(v)),
            _mm512_cvtps_pd(_mm512_extractf32x8_ps(v, 1))};
}
INLINE Vec widen_from(const float* p) {
    return {_mm512_cvtps_pd(_mm256_loadu_ps(p)), _mm512_cvtps_pd(_mm256_loadu_ps(p + 8))};
}
INLINE Floats narrow(Vec v) {
    return _mm512_insertf32x8(_mm512_castps256_ps512(_mm512_cvtpd_ps(v.lo)),
                              _mm512_cvtpd_ps(v.hi), 1);
}

INLINE Words extend(Shorts v) { return (Words)_mm512_cvtepu16_epi32((__m256i)v); }
INLINE Shorts high_halves(Words v) { return (Shorts)_mm512_cvtepi32_epi16((__m512i)(v >> 16)); }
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
