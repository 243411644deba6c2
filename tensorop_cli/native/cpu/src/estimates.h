// Half-precision results by way of float32, which is twice as wide as float64 and needs no
// widening. Statistics and sums stay in float64; only the last step is estimated.
//
// An estimate's error is at most 2^-21 of its terms. Where they cancel to less than CANCELLATION
// of their size, or a coefficient is out of range, the vector is computed again in float64. So an
// estimate that is kept is off by at most a quarter of a ULP.
#pragma once

#include "vec.h"

namespace {

template <class T> constexpr bool IS_HALF = sizeof(T) == 2;

template <class T> constexpr float CANCELLATION = std::is_same_v<T, Float16> ? 0x1p-8f : 0x1p-11f;
// An underflow before the weight is applied then stays below bfloat16's smallest step.
constexpr double LARGEST_WEIGHT = 0x1p12;

struct Estimate {
    Floats value;
    bool trusted;
};

// NaN, which no estimate survives, where products of the value could leave float32's range.
INLINE float single(double value, double largest = 0x1p60) {
    double size = std::fabs(value);
    return size <= largest && (size >= 0x1p-60 || size == 0) ? float(value) : NAN;
}

INLINE Floats single(Vec values, double largest = 0x1p60) {
    return narrow(both(values, [=](Doubles value) INLINED {
        const Doubles size = value < 0 ? -value : value;
        return (size <= largest) & ((size >= 0x1p-60) | (size == 0)) ? value : Doubles{} + NAN;
    }));
}

template <class T> INLINE float cancellation_floor(float term) {
    return std::fabs(term) * CANCELLATION<T>;
}

// y = (x - shift) * gain + intercept, with the shift moved to a float32.
struct Line {
    float shift, gain, intercept;

    static INLINE Line of(double shift, double gain, double intercept) {
        float near = single(shift);
        return {near, single(gain), single(intercept + (near - shift) * gain)};
    }
};

INLINE Floats spread(float value) { return value - Floats{}; }
INLINE Floats magnitude(Floats v) { return (Floats)((Words)v & 0x7FFFFFFF); }

// a * b + c, where `floor` is the cancellation floor of c.
INLINE Estimate estimate_sum(Floats a, Floats b, Floats c, Floats floor) {
    Floats value = fused(a, b, c);
    return {value, all_at_least(magnitude(value), floor)};
}

// dy * gain + (distance * tilt + level), where `floor` is the cancellation floor of the level.
template <class T>
INLINE Estimate estimate_gradient(Floats dy, Floats gain, Floats distance, Floats tilt,
                                  Floats level, Floats floor) {
    Floats rest = fused(distance, tilt, level), value = fused(dy, gain, rest);
    Floats margin = fused(magnitude(rest), spread(-CANCELLATION<T>), magnitude(value));
    return {value, all_at_least(margin, floor)};
}

template <class Span> INLINE void store(Float16* p, Floats v, Span span) {
    store_raw(p, to_float16(v), span);
}
template <class Span> INLINE void store(BFloat16* p, Floats v, Span span) {
    store_raw(p, high_halves((Words)v + 0x8000), span);
}

}  // namespace
