// The sums behind a p-norm, along the middle axis of (before, reduced, after).
#pragma once

#include "loops.h"
#include "powers.h"

// Mirrors `_Job` in ops/pnorm/kernels/cpu.py.
struct PowersJob {
    int64_t dtype, before, reduced, after, block_stride, row_stride;
    double p;
    const void* x;
    double *totals, *scales;
};

namespace {

// Magnitudes order as their bit patterns do, with NaN above infinity, so extremes are integer
// maxima at the element's own width. For the smallest, the key counts down from infinity, and
// NaN wraps round to win again.
template <class T, bool SMALLEST> struct Key {
    using Bits = std::conditional_t<sizeof(T) == 2, uint16_t,
                                    std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>;
    static constexpr Bits INFINITE = Bits(std::is_same_v<T, Float16>    ? 0x7C00
                                          : std::is_same_v<T, BFloat16> ? 0x7F80
                                          : std::is_same_v<T, float>    ? 0x7F800000
                                                                        : 0x7FF0000000000000);

    typedef Bits Register __attribute__((vector_size(TENSOROP_REGISTER_BYTES)));
    static constexpr int64_t WIDTH = sizeof(Register) / sizeof(Bits);

    // Keys is Bits or Register.
    template <class Keys> static INLINE Keys turned(Keys bits) {
        return SMALLEST ? Keys(INFINITE - bits) : bits;
    }
    template <class Keys> static INLINE Keys larger(Keys key, const T* p) {
        Keys other = turned<Keys>(load_register<Keys>(p) & Bits(Bits(~Bits(0)) >> 1));
        return other > key ? other : key;
    }

    static INLINE Bits of_run(const T* run, int64_t n) {
        Register wide{};
        int64_t i = 0;
        for (; i + WIDTH <= n; i += WIDTH) {
            prefetch(run + i);
            wide = larger(wide, run + i);
        }
        Bits lanes[WIDTH], key = 0;
        store_register(lanes, wide);
#pragma GCC unroll 1  // Left as a loop, it is vectorised.
        for (Bits lane : lanes) key = lane > key ? lane : key;
        for (; i < n; i++) key = larger(key, run + i);
        return key;
    }

    static void of_columns(const T* x, int64_t rows, int64_t n, int64_t stride, Bits* keys) {
        memset(keys, 0, n * sizeof(Bits));
        for (int64_t row = 0; row < rows; row++) {
            const T* run = x + row * stride;
            int64_t i = 0;
            for (; i + WIDTH <= n; i += WIDTH) {
                prefetch(run + i, stride * (1 + AHEAD<T> / n));
                store_register(keys + i, larger(load_register<Register>(keys + i), run + i));
            }
            for (; i < n; i++) keys[i] = larger(keys[i], run + i);
        }
    }

    static void decode(const Bits* keys, int64_t n, double* out) {
        T values[COLUMNS_AT_ONCE];
        for (int64_t i = 0; i < n; i++) store_register(values + i, turned(keys[i]));
        each(0, n,
             [&](int64_t i, auto span) INLINED { store(out + i, load(values + i, span), span); });
    }
};

template <class T> struct Norms {
    const T* x;
    int64_t before, reduced, after;
    int64_t block_stride, row_stride;  // Of the first two axes. The last of size above 1 is dense.

    void power_sums(double p, double* totals, double* scales) const {
        if (p == 0) return sum(totals, [](int64_t, auto) INLINED { return count_non_zero; });
        if (p == 1) return sum(totals, [](int64_t, auto) INLINED { return add_magnitude; });
        if (p == 2) return sum(totals, [](int64_t, auto) INLINED { return add_square; });
        if (std::isinf(p)) return p > 0 ? extremes<false>(totals) : extremes<true>(totals);
        p > 0 ? extremes<false>(scales) : extremes<true>(scales);
        sum(totals, [&](int64_t at, auto span) INLINED {
            Vec log_scale = log2_of<T>(after == 1 ? splat(scales[at]) : load(scales + at, span));
            return [log_scale, power = splat(p)](Vec sum, Vec value) INLINED {
                return sum + relative_power<T>(magnitude(value), log_scale, power);
            };
        });
    }

  private:
    static constexpr auto add_magnitude = [](Vec sum, Vec v) INLINED { return sum + magnitude(v); };
    static constexpr auto add_square = [](Vec sum, Vec v) INLINED { return fused(v, v, sum); };
    static constexpr auto count_non_zero = [](Vec sum, Vec v) INLINED {
        return sum +
               both(v, [](Doubles half) INLINED { return half != 0 ? Doubles{} + 1 : Doubles{}; });
    };

    // for_totals(index, span) returns step(sum, values) for those totals. Zeros must add nothing.
    template <class F> void sum(double* totals, F for_totals) const {
        for (int64_t b = 0; b < before; b++) {
            const T* block = x + b * block_stride;
            if (after == 1) {
                auto step = for_totals(b, Whole{});
                totals[b] = sum_run<1>(reduced, [&](int64_t i, auto span, Vec* sums) INLINED {
                                prefetch(block + i);
                                sums[0] = step(sums[0], load(block + i, span));
                            }).of[0];
                continue;
            }
            auto for_columns = [&](int64_t c, auto span) INLINED {
                auto step = for_totals(b * after + c, span);
                return [=](int64_t i, int64_t later, Vec* sums) INLINED {
                    prefetch(block, later);
                    sums[0] = step(sums[0], load(block + i, span));
                };
            };
            sum_columns<T, 1>(reduced, after, row_stride, {totals + b * after}, for_columns);
        }
    }

    template <bool SMALLEST> void extremes(double* out) const {
        using K = Key<T, SMALLEST>;
        alignas(CACHE_LINE) typename K::Bits keys[COLUMNS_AT_ONCE];
        const int64_t lines = after == 1 ? before : after, blocks = after == 1 ? 1 : before;
        for (int64_t b = 0; b < blocks; b++) {
            for (int64_t first = 0; first < lines; first += COLUMNS_AT_ONCE) {
                const int64_t n = smaller(COLUMNS_AT_ONCE, lines - first);
                for (int64_t line = 0; after == 1 && line < n; line++) {
                    keys[line] = K::of_run(x + (first + line) * block_stride, reduced);
                }
                if (after > 1)
                    K::of_columns(x + b * block_stride + first, reduced, n, row_stride, keys);
                K::decode(keys, n, out + b * lines + first);
            }
        }
    }
};

}  // namespace
