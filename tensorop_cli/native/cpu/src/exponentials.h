// exp on vectors, at three precisions.
#pragma once

#include "estimates.h"
#include "powers.h"

namespace {

constexpr double LOG2_E = 1.4426950408889634074;

// Each of these keeps a NaN in `b`.
template <class Register> INLINE Register larger(Register a, Register b) { return a > b ? a : b; }
template <class Register> INLINE Register lesser(Register a, Register b) { return a < b ? a : b; }
#if TENSOROP_REGISTER_BYTES == 64
// Against a constant, GCC would compare and then select.
INLINE Doubles larger(Doubles a, Doubles b) { return _mm512_max_pd(a, b); }
INLINE Doubles lesser(Doubles a, Doubles b) { return _mm512_min_pd(a, b); }
INLINE Floats larger(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Floats lesser(Floats a, Floats b) { return _mm512_min_ps(a, b); }
#endif
INLINE Vec larger(Vec a, Vec b) { return {larger(a.lo, b.lo), larger(a.hi, b.hi)}; }
INLINE Vec lesser(Vec a, Vec b) { return {lesser(a.lo, b.lo), lesser(a.hi, b.hi)}; }

#if TENSOROP_REGISTER_BYTES == 64
// Two registers hold 2^(j / 16), which leaves the series a short range.
constexpr int EXP_STEPS = 16, QUICK_EXP_TERMS = 5, FULL_EXP_TERMS = 7;

constexpr double constant_exp2(double x) {
    constexpr auto series = exp_series<24>();
    double sum = 0;
    for (int k = 23; k >= 0; k--) sum = sum * x + series.coefficients[k];
    return sum;
}

struct Steps {
    alignas(64) double powers[EXP_STEPS];

    constexpr Steps() : powers() {
        for (int j = 0; j < EXP_STEPS; j++) powers[j] = constant_exp2(double(j) / EXP_STEPS);
    }
};
constexpr Steps STEPS;

// value * 2^power. The low bits of `counted` hold the power, in steps.
INLINE Doubles raised(Doubles value, Doubles power, Doubles counted) {
    Doubles step = _mm512_permutex2var_pd(load_register<Doubles>(STEPS.powers), (__m512i)counted,
                                          load_register<Doubles>(STEPS.powers + 8));
    return _mm512_scalef_pd(value * step, power);
}
INLINE Floats raised(Floats value, Floats power) { return _mm512_scalef_ps(value, power); }
INLINE double largest_lane(Floats v) { return _mm512_reduce_max_ps(v); }
#else
constexpr int EXP_STEPS = 1, QUICK_EXP_TERMS = 9, FULL_EXP_TERMS = 14;

// In two halves, since 2^power itself may be out of range.
INLINE Doubles raised(Doubles value, Doubles, Doubles counted) {
    Longs biased = (Longs)counted - 0x4338000000000000 + 2 * 1023, half = biased >> 1;
    return value * (Doubles)(half << 52) * (Doubles)((biased - half) << 52);
}
INLINE Floats raised(Floats value, Floats power) {
    Words biased = (Words)(power + 0x1.8p23f) - 0x4B400000 + 2 * 127, half = biased >> 1;
    return value * (Floats)(half << 23) * (Floats)((biased - half) << 23);
}
INLINE double largest_lane(Floats v) {
    float largest = v[0];
    for (int lane = 1; lane < LANES; lane++) largest = larger(largest, v[lane]);
    return largest;
}
#endif

INLINE double largest_lane(Vec v) {
    Doubles pairs = larger(v.lo, v.hi);
    double largest = pairs[0];
    for (int lane = 1; lane < LANES / 2; lane++) largest = larger(largest, pairs[lane]);
    return largest;
}

// The polynomial of its degree that is nearest to 2^x from -1/2 to 1/2, and is 1 at 0.
constexpr double BEST_QUARTIC[] = {1, 0x1.62e12cp-1, 0x1.ec0378p-3, 0x1.c9fc46p-5, 0x1.3a02cep-7};

// exp(scale * x), for a positive scale and scale * x below 750 (100 for Floats). It is exactly 1
// at 0, and 0 at -infinity. The quick series errs by 2^-31, and the full one by a few roundings.
// For Floats they err by 2^-18 and 2^-22.
struct Exponential {
    double rate, lowest;
    float single_rate, single_lowest;

    explicit Exponential(double scale)
        : rate(scale * LOG2_E),
          lowest(-1100 / rate),
          single_rate(rate),
          single_lowest(-160 / rate) {}

    template <int TERMS> INLINE Vec of(Vec x) const {
        return both(x, [&](Doubles half) INLINED {
            constexpr auto series = exp_series<TERMS>();
            constexpr double rounder = 0x1.8p52 / EXP_STEPS;
            const Doubles zero{}, held = larger(lowest - zero, half);
            Doubles counted = fused(held, rate - zero, rounder - zero), power = counted - rounder;
            return raised(series.at(fused(held, rate - zero, -power)), power, counted);
        });
    }

    template <int TERMS> INLINE Floats of(Floats x) const {
        constexpr auto series = exp_series<7>();
        constexpr int last = TERMS == QUICK_EXP_TERMS ? 4 : 6;
        const double* factors = last == 4 ? BEST_QUARTIC : series.coefficients;
        const Floats held = larger(spread(single_lowest), x);
        Floats power = fused(held, spread(single_rate), spread(0x1.8p23f)) - 0x1.8p23f;
        Floats rest = fused(held, spread(single_rate), -power), sum = spread(factors[last]);
#pragma GCC unroll 8
        for (int k = last - 1; k >= 0; k--) sum = fused(sum, rest, spread(factors[k]));
        return raised(sum, power);
    }
};

// log(1 + x), for x from 0 up.
INLINE Vec log_of_one_plus(Vec x) {
    return both(x, [](Doubles half) INLINED {
        Doubles sum = half + 1;
        return fused(log2_of<double>(sum), LN_2 - Doubles{}, (half - (sum - 1)) / sum);
    });
}

}  // namespace
