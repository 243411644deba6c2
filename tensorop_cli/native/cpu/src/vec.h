// Arithmetic on Vec, and moving it to and from each element type.
#pragma once

namespace {

// How much of a Vec a load or store covers. Lanes past a Part load as 0.
struct Whole {};
struct Streamed : Whole {};  // Aligned, and stored past the cache.
struct Part {
    int lanes;
};

INLINE Vec splat(double value) { return {value - Doubles{}, value - Doubles{}}; }
INLINE Vec operator+(Vec a, Vec b) { return {a.lo + b.lo, a.hi + b.hi}; }
INLINE Vec operator-(Vec a, Vec b) { return {a.lo - b.lo, a.hi - b.hi}; }
INLINE Vec operator*(Vec a, Vec b) { return {a.lo * b.lo, a.hi * b.hi}; }
INLINE void operator+=(Vec& a, Vec b) { a = a + b; }
INLINE Vec fused(Vec a, Vec b, Vec c) { return {fused(a.lo, b.lo, c.lo), fused(a.hi, b.hi, c.hi)}; }
// a + b again, with the same result. Where adders also do the conversions, multipliers have time.
INLINE Vec added(Vec a, Vec b) { return fused(a, splat(1), b); }
INLINE double sum_lanes(Vec v) { return sum_lanes(v.lo + v.hi); }

template <class F> INLINE Vec both(Vec v, F f) { return {f(v.lo), f(v.hi)}; }

INLINE Vec magnitude(Vec v) {
    return both(v, [](Doubles half) INLINED { return (Doubles)((Longs)half & (~0ull >> 1)); });
}

// Zeroes the lanes past the span.
INLINE Vec within(Vec v, Whole) { return v; }
INLINE Vec within(Vec v, Part part) {
    Doubles index, end = splat(part.lanes).lo;
    for (int lane = 0; lane < LANES / 2; lane++) index[lane] = lane;
    return {index < end ? v.lo : Doubles{}, index + LANES / 2 < end ? v.hi : Doubles{}};
}

template <class Register, class T> INLINE Register load_raw(const T* p, Whole) {
    return load_register<Register>(p);
}
template <class Register, class T> INLINE Register load_raw(const T* p, Part part) {
    return load_bytes<Register>(p, part.lanes * sizeof(T));
}
template <class Register, class T> INLINE void store_raw(T* p, Register v, Whole) {
    store_register(p, v);
}
template <class Register, class T> INLINE void store_raw(T* p, Register v, Streamed) {
    store_past_cache(p, v);
}
template <class Register, class T> INLINE void store_raw(T* p, Register v, Part part) {
    store_bytes(p, v, part.lanes * sizeof(T));
}

INLINE Vec load(const double* p, Whole) {
    return {load_register<Doubles>(p), load_register<Doubles>(p + LANES / 2)};
}
INLINE Vec load(const double* p, Part part) {
    if (part.lanes <= LANES / 2) return {load_raw<Doubles>(p, part), Doubles{}};
    return {load_register<Doubles>(p),
            load_raw<Doubles>(p + LANES / 2, Part{part.lanes - LANES / 2})};
}
template <class Span> INLINE Floats load_singles(const float* p, Span span) {
    return load_raw<Floats>(p, span);
}
template <class Span> INLINE Floats load_singles(const Float16* p, Span span) {
    return from_float16(load_raw<Shorts>(p, span));
}
template <class Span> INLINE Floats load_singles(const BFloat16* p, Span span) {
    return (Floats)as_high_halves(load_raw<Shorts>(p, span));
}
template <class T> INLINE Vec load(const T* p, Whole) { return widen_from(p); }
template <class T> INLINE Vec load(const T* p, Part part) { return widen(load_singles(p, part)); }

// Cuts to float32, with the last bit set if anything was lost. Rounding that to half precision
// gives what rounding the float64 value directly would.
INLINE Floats narrow_to_odd(Vec v) {
    return narrow(both(v, [](Doubles half) INLINED {
        constexpr uint64_t low = (1 << 29) - 1;
        Longs bits = (Longs)half;
        return (Doubles)((bits | ((bits & low) + low)) & ~low);
    }));
}

template <class Span> INLINE void store(double* p, Vec v, Span span) {
    store_raw(p, v.lo, span);
    store_raw(p + LANES / 2, v.hi, span);
}
INLINE void store(double* p, Vec v, Part part) {
    if (part.lanes <= LANES / 2) return store_raw(p, v.lo, part);
    store_register(p, v.lo);
    store_raw(p + LANES / 2, v.hi, Part{part.lanes - LANES / 2});
}
template <class Span> INLINE void store(float* p, Vec v, Span span) {
    store_raw(p, narrow(v), span);
}
template <class Span> INLINE void store(Float16* p, Vec v, Span span) {
    store_raw(p, to_float16(narrow_to_odd(v)), span);
}
INLINE Shorts nearest_bfloat16(Floats single) {
    Words bits = (Words)single;
    Words nearest = bits + 0x7FFF + ((bits >> 16) & 1);
    return high_halves(single == single ? nearest : bits);  // A NaN must not carry.
}
template <class Span> INLINE void store(BFloat16* p, Vec v, Span span) {
    store_raw(p, nearest_bfloat16(narrow_to_odd(v)), span);
}

// The codes are TYPE_CODES in native/device.py. Any other dtype is declined there.
template <class F> void with_type(int64_t dtype, F f) {
    switch (dtype) {
        case 0: return f(Float16{});
        case 1: return f(BFloat16{});
        case 2: return f(float{});
        case 3: return f(double{});
        default: __builtin_trap();
    }
}

}  // namespace
