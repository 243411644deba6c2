// What a normalisation reads: x or, where ADDED, the exact sum of x and a residual.
#pragma once

#include "units.h"

namespace {

// A float32 sum of two elements. Rounding it again gives what rounding the exact sum would.
struct SingleSum {
    Floats value;
};

template <class T, class Span> INLINE void store(T* p, SingleSum sum, Span span) {
    if constexpr (std::is_same_v<T, float>) store_raw(p, sum.value, span);
    if constexpr (std::is_same_v<T, Float16>) store_raw(p, to_float16(sum.value), span);
    if constexpr (std::is_same_v<T, BFloat16>) store_raw(p, nearest_bfloat16(sum.value), span);
}

// What rounding the sum loses shows only where the mean is several times the spread.
INLINE bool is_far_from_zero(double shift, double gain) { return !(std::fabs(shift * gain) <= 4); }

template <class T, bool ADDED = false> struct Addends {
    const T *x, *residual;

    INLINE Addends(const Tile& t, int64_t start)
        : x((const T*)t.x + start), residual(ADDED ? (const T*)t.residual + start : nullptr) {}

    INLINE void fetch(int64_t i, int64_t ahead = AHEAD<T>) const {
        prefetch(x + i, ahead);
        if constexpr (ADDED) prefetch(residual + i, ahead);
    }

    // Rounded to float64.
    template <class Span> INLINE Vec value(int64_t i, Span span) const {
        if constexpr (ADDED) return load(x + i, span) + load(residual + i, span);
        return load(x + i, span);
    }

    template <class Span> INLINE Vec minus(Vec shift, bool exactly, int64_t i, Span span) const {
        if (!ADDED || !exactly) return value(i, span) - shift;
        Vec sum = load(x + i, span), lost{};
        add_exactly(sum, lost, load(residual + i, span));
        return (sum - shift) + lost;
    }

    template <class Span> INLINE Floats minus(float shift, int64_t i, Span span) const {
        const Floats own = load_singles(x + i, span);
        return (ADDED ? own + load_singles(residual + i, span) : own) - shift;
    }

    // That sum is rounded before the shift is taken, so the shift counts among the line's terms.
    static INLINE float sum_floor(Line line) {
        return ADDED ? cancellation_floor<T>(line.shift * line.gain) : 0;
    }

    template <class Span> INLINE auto to_store(int64_t i, Span span) const {
        if constexpr (std::is_same_v<T, double>) return value(i, span);
        else return SingleSum{load_singles(x + i, span) + load_singles(residual + i, span)};
    }
};

}  // namespace
