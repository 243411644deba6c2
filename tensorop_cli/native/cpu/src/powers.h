// log2 and exp2 on vectors, as precise as a p-norm of T needs them.
#pragma once

#include "vec.h"

namespace {

constexpr double LN_2 = 0.6931471805599453094;

template <int N> struct Series {
    double coefficients[N];

    INLINE Doubles at(Doubles x) const {
        Doubles sum = coefficients[N - 1] - Doubles{};
#pragma GCC unroll 16
        for (int k = N - 2; k >= 0; k--) sum = fused(sum, x, coefficients[k] - Doubles{});
        return sum;
    }
};

// log2((1 + s) / (1 - s)) / s, in powers of s^2.
template <int N> constexpr Series<N> log_series() {
    Series<N> series{};
    for (int k = 0; k < N; k++) series.coefficients[k] = 2 / (LN_2 * (2 * k + 1));
    return series;
}

template <int N> constexpr Series<N> exp_series() {
    Series<N> series{{1}};
    for (int k = 1; k < N; k++) series.coefficients[k] = series.coefficients[k - 1] * LN_2 / k;
    return series;
}

// Terms in each series, by the size of T. An error in log2 passes to the norm as it is. One in
// exp2 is divided by p, and the smallest p whose norms can be finite is about 2^-9.
template <class T> constexpr int LOG_TERMS = sizeof(T) == 8 ? 10 : sizeof(T) == 4 ? 6 : 4;
template <class T> constexpr int EXP_TERMS = sizeof(T) == 8 ? 14 : sizeof(T) == 4 ? 10 : 8;

// For positive normal x.
template <class T> INLINE Doubles log2_of(Doubles x) {
    constexpr uint64_t one = 0x3FF0000000000000, root_half = 0x3FE6A09E667F3BCD;
    constexpr uint64_t two_to_52 = 0x4330000000000000;
    constexpr auto series = log_series<LOG_TERMS<T>>();
    Longs biased = ((Longs)x + (one - root_half)) >> 52;
    Doubles fraction = (Doubles)((Longs)x - (biased << 52) + one);  // From sqrt(1/2) to sqrt(2).
    Doubles exponent = (Doubles)(biased | two_to_52) - (0x1p52 + 1023);
    Doubles s = (fraction - 1) / (fraction + 1);
    return fused(s, series.at(s * s), exponent);
}

// For x from -1000 to 0.
template <class T> INLINE Doubles exp2_of(Doubles x) {
    constexpr auto series = exp_series<EXP_TERMS<T>>();
    Doubles shifted = x + 0x1.8p52;  // Leaves the nearest integer in the low bits.
    return (Doubles)((Longs)series.at(x - (shifted - 0x1.8p52)) + ((Longs)shifted << 52));
}

// (x / scale)^p for magnitudes on the side of the scale that makes it at most 1. The scale itself
// gives exactly 1 however large p is; 0 and infinity give 0.
template <class T> INLINE Doubles relative_power(Doubles x, Doubles log_scale, Doubles p) {
    const Doubles zero{}, lowest = zero - 1000;
    Doubles power = (log2_of<T>(x) - log_scale) * p;
    power = power > lowest ? power : lowest;
    Doubles term = exp2_of<T>(power < zero ? power : zero);
    return x + x != x ? term : zero;
}

template <class T> INLINE Vec log2_of(Vec x) { return {log2_of<T>(x.lo), log2_of<T>(x.hi)}; }

template <class T> INLINE Vec relative_power(Vec x, Vec log_scale, Vec p) {
    return {relative_power<T>(x.lo, log_scale.lo, p.lo),
            relative_power<T>(x.hi, log_scale.hi, p.hi)};
}

}  // namespace
