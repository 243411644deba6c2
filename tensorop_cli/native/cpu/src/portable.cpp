// The kernels for any CPU, on 16-byte vectors: NEON on Arm, SSE2 on x86. Being safe to load
// anywhere, this build also says which of the others can run, and holds the threads.
#if defined(__aarch64__)
#include <arm_neon.h>
#elif defined(__x86_64__)
#include <cpuid.h>
#endif

#define TENSOROP_REGISTER_BYTES 16
#include "registers.h"

namespace {

typedef double FourDoubles __attribute__((vector_size(32)));

INLINE bool all_at_least(Floats a, Floats b) {
    Longs holds = (Longs)(a >= b);
    return (holds[0] & holds[1]) == ~0ull;
}
INLINE double sum_lanes(Doubles v) { return v[0] + v[1]; }

INLINE Vec widen(Floats v) {
    FourDoubles wide = __builtin_convertvector(v, FourDoubles);
    return {Doubles{wide[0], wide[1]}, Doubles{wide[2], wide[3]}};
}
INLINE Floats narrow(Vec v) {
    FourDoubles wide = {v.lo[0], v.lo[1], v.hi[0], v.hi[1]};
    return __builtin_convertvector(wide, Floats);
}

INLINE Words as_high_halves(Shorts v) { return __builtin_convertvector(v, Words) << 16; }
INLINE Shorts high_halves(Words v) { return __builtin_convertvector(v >> 16, Shorts); }

#if defined(__aarch64__)
INLINE Doubles fused(Doubles a, Doubles b, Doubles c) { return vfmaq_f64(c, a, b); }
INLINE Floats fused(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats from_float16(Shorts v) { return vcvt_f32_f16((float16x4_t)v); }
INLINE Shorts to_float16(Floats v) { return (Shorts)vcvt_f16_f32(v); }
#else
INLINE Doubles fused(Doubles a, Doubles b, Doubles c) { return a * b + c; }
INLINE Floats fused(Floats a, Floats b, Floats c) { return a * b + c; }

INLINE Floats from_float16(Shorts v) {
    Words bits = __builtin_convertvector(v, Words);
    Words magnitude = (bits & 0x7FFF) << 13;
    Words finite = (Words)((Floats)magnitude * 0x1p112f);  // Moves the exponent's bias to 127.
    Words special = (Words)(magnitude >= (0x7C00 << 13)) & 0x7F800000;
    return (Floats)(finite | special | ((bits & 0x8000) << 16));
}

INLINE Shorts to_float16(Floats v) {
    Words bits = (Words)v & 0x7FFFFFFF;
    Floats magnitude = (Floats)bits;
    Words normal = (bits - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13;
    // The last place of 0.5f is 2^-24, float16's smallest step, so the addition rounds for us.
    Words subnormal = (Words)(magnitude + 0.5f) & 0x7FF;
    Words half = magnitude < 0x1p-14f ? subnormal : normal;
    half = magnitude >= 0x1p16f ? Words{} + 0x7C00 : half;
    // Signals an overflow from 65520 on, as the instruction would.
    [[maybe_unused]] volatile Floats scaled = magnitude * 0x1.001002p112f;
    half = magnitude != magnitude ? Words{} + 0x7E00 : half;
    return high_halves((half << 16) | ((Words)v & 0x80000000));
}
#endif

INLINE Vec widen_from(const float* p) { return widen(load_register<Floats>(p)); }
INLINE Vec widen_from(const Float16* p) { return widen(from_float16(load_register<Shorts>(p))); }
INLINE Vec widen_from(const BFloat16* p) {
    return widen((Floats)as_high_halves(load_register<Shorts>(p)));
}

// Only the ends of runs come here. Inlined, these would be half of the library.
template <class Register> NOINLINE Register load_bytes(const void* p, int bytes) {
    Register v{};
    memcpy(&v, p, bytes);
    return v;
}
template <class Register> NOINLINE void store_bytes(void* p, Register v, int bytes) {
    memcpy(p, &v, bytes);
}
template <class Register> INLINE void store_past_cache(void* p, Register v) {
    store_register(p, v);
}
INLINE void finish_stores() {}

}  // namespace

#include "entry_points.h"
#include "file_runs.h"
#include "programs.h"

#if defined(__x86_64__)
EXPORT int tensorop_runs_avx2() {
    unsigned a, b, c, d;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}

EXPORT int tensorop_runs_avx512() {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
           __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("bmi2");
}
#endif
