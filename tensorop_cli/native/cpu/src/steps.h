// The steps that lie between kernels: conversions, copies, and arithmetic on statistics.
// Each struct is mirrored in native/cpu/steps.py.
#pragma once

#include <cstdlib>

#include "loops.h"

struct Conversion {
    int64_t dtype, target_dtype, n;
    const void* source;
    void* target;
    bool* overflowed;  // If given, it is set in place of the processor's flag.
};

// Strides count elements. The target is densest along the last axis, and the source along the last
// or the one before.
constexpr int COPY_AXES = 6;
struct Copy {
    int64_t itemsize, sizes[COPY_AXES], source_strides[COPY_AXES], target_strides[COPY_AXES];
    const void* source;
    void* target;
};

// Where an operand has no array, it is its number.
struct Elementwise {
    enum : int64_t { SET, ADD, SUBTRACT, MULTIPLY, DIVIDE, SQRT, IS_FINITE, WHERE } operation;
    int64_t n;
    double numbers[3];
    const double *first, *second, *third;
    double* out;
};

struct Range {
    int64_t n;
    double limit;
    const double* values;
};

namespace {

template <class From, class To> void convert(const From* source, To* target, int64_t n) {
    each(0, n, [&](int64_t i, auto span) INLINED {
        const Vec values = load(source + i, span);
        store(target + i, values, span);
        if constexpr (std::is_same_v<To, BFloat16> && !IS_HALF<From>) {
            // Rounding to bfloat16 is done on integers, so this signals an overflow in its place.
            [[maybe_unused]] volatile Floats sum = magnitude(narrow_to_odd(values)) + 0x1p119f;
        }
    });
}

// Rows a power of two apart share a cache set, which holds only so many of them.
constexpr int64_t STRIP = 16;

template <class T> void copy(const Copy& c, const T* source, T* target, int axis = 0) {
    const int64_t rows = c.sizes[axis], from = c.source_strides[axis], to = c.target_strides[axis];
    if (axis < COPY_AXES - 2) {
        for (int64_t i = 0; i < rows; i++) copy(c, source + i * from, target + i * to, axis + 1);
        return;
    }
    const int64_t columns = c.sizes[axis + 1];
    const int64_t step = c.source_strides[axis + 1], target_step = c.target_strides[axis + 1];
    if (step == 1 && target_step == 1) {
        const size_t bytes = columns * sizeof(T);
        for (int64_t i = 0; i < rows; i++) memcpy(target + i * to, source + i * from, bytes);
        return;
    }
    // A strip of a transposed source stays in cache until all the elements of its lines are used.
    const int64_t strip = std::abs(step) > std::abs(from) && from ? STRIP : columns;
    for (int64_t left = 0; left < columns; left += strip) {
        const int64_t right = smaller(left + strip, columns);
        for (int64_t i = 0; i < rows; i++) {
            for (int64_t j = left; j < right; j++) {
                target[i * to + j * target_step] = source[i * from + j * step];
            }
        }
    }
}

template <int BYTES> struct Element {
    char bytes[BYTES];
};

template <int BYTES = 1> void copy(const Copy& c) {
    using T = Element<BYTES>;
    if (c.itemsize == BYTES) return copy(c, (const T*)c.source, (T*)c.target);
    if constexpr (BYTES < 16) copy<2 * BYTES>(c);
}

template <class F> void elementwise(const Elementwise a, F f) {
    each(0, a.n, [&](int64_t i, auto span) INLINED {
        auto at = [&](const double* values, int k)
                      INLINED { return values ? load(values + i, span) : splat(a.numbers[k]); };
        const Vec x = at(a.first, 0), y = at(a.second, 1), z = at(a.third, 2);
        store(a.out + i, Vec{f(x.lo, y.lo, z.lo), f(x.hi, y.hi, z.hi)}, span);
    });
}

INLINE Doubles square_root(Doubles v) {
    for (int lane = 0; lane < LANES / 2; lane++) v[lane] = std::sqrt(v[lane]);
    return v;
}

inline void compute(const Elementwise& a) {
    using D = Doubles;
    switch (a.operation) {
        case Elementwise::SET: return elementwise(a, [](D x, D, D) { return x; });
        case Elementwise::ADD: return elementwise(a, [](D x, D y, D) { return x + y; });
        case Elementwise::SUBTRACT: return elementwise(a, [](D x, D y, D) { return x - y; });
        case Elementwise::MULTIPLY: return elementwise(a, [](D x, D y, D) { return x * y; });
        case Elementwise::DIVIDE: return elementwise(a, [](D x, D y, D) { return x / y; });
        case Elementwise::SQRT: return elementwise(a, [](D x, D, D) { return square_root(x); });
        case Elementwise::IS_FINITE:
            return elementwise(a, [](D x, D, D) { return x - x == 0 ? D{} + 1 : D{}; });
        case Elementwise::WHERE:
            return elementwise(a, [](D x, D y, D z) { return x != 0 ? y : z; });
    }
}

// Whether every finite non-zero magnitude lies from 1 / limit to limit.
inline bool is_ordinary(const Range range) {
    int64_t outside = 0;
    for (int64_t i = 0; i < range.n; i++) {
        double m = std::fabs(range.values[i]);
        outside |= ((m < 1 / range.limit) & (m > 0)) | ((m > range.limit) & (m < INFINITY));
    }
    return !outside;
}

}  // namespace
