// Softmax, logsoftmax and their gradients. ops/softmax/kernels/interface.py defines the terms.
// `number` is the scale, from 2^-12 to 2^12, and `variant` is 1 for logsoftmax.
#pragma once

#include "bands.h"
#if TENSOROP_REGISTER_BYTES == 64
#include "softmax_pairs.h"
#endif

namespace {

// Below this, the rest of a sum has lost too many digits to the maximum's 1.
template <class T> constexpr double SMALL_REST = sizeof(T) == 8 ? 0.25 : 0x1p-16;

// Products of float16 values and a scale cannot leave float32's range.
template <class T> INLINE Estimate if_in_range(Floats value) {
    return std::is_same_v<T, Float16> ? Estimate{value, true} : if_finite(value);
}

// Softmax is written whole, and for logsoftmax `rests` are set. False where pairs will not do.
template <bool LOG, class T, class Band>
INLINE bool by_pairs(const LinesJob& job, const Band& band, int64_t start, const T* x,
                     const double* tops, double* rests) {
#if TENSOROP_REGISTER_BYTES == 64
    if constexpr (std::is_same_v<T, float> && Band::ARE_RUNS) {
        if (!job.out || (!LOG && band.lines * band.length > job.scratch_size)) return false;
        PairRows rows(x, band, job.number * LOG2_E, (float*)job.scratch);
        if (!rows.sum<!LOG>(tops, rests)) return false;
        if (!LOG) return rows.divide(rests, (float*)job.out + start), true;
        // A logarithm near 0 needs more than the 2^-28 that pairs give.
        bool enough = true;
        for (int64_t l = 0; l < band.lines; l++) enough &= (rests[l] -= 1) >= 1;
        return enough;
    }
#endif
    return false;
}

template <class T, bool LOG, class Band>
NOINLINE void softmax_band(const LinesJob& job, const Band band, const Exponential exp,
                           int64_t start, int64_t first) {
    using Term = std::conditional_t<IS_HALF<T>, float, double>;
    constexpr int TERMS = sizeof(T) == 8 ? FULL_EXP_TERMS : QUICK_EXP_TERMS;
    const T* x = (const T*)job.x + start;
    const int64_t lines = band.lines;
    PerLine top, rest;

    auto distance = [x, tops = top.as<T>()](int64_t i, auto span, auto at) INLINED {
        if constexpr (IS_HALF<T>) return load_singles(x + i, span) - at(tops);
        else return load(x + i, span) - at(tops);
    };
    auto term = [=](int64_t i, auto span, auto at)
                    INLINED { return exp.of<TERMS>(distance(i, span, at)); };
    // Terms are kept from the sum to the division where there is room, and else computed twice.
    Term* kept = (Term*)job.scratch;
    const bool keeps = !LOG && Band::ARE_RUNS && job.out && !job.given &&
                       (lines - 1) * band.stride + band.length <= job.scratch_size;

    if (job.given) {
        set_lines(top, lines,
                  [&](int64_t l, auto span) INLINED { return load(job.first + first + l, span); });
        copy_lines(rest.wide, job.second + first, lines);
    } else if (band.maxima(x, top.wide); by_pairs<LOG>(job, band, start, x, top.wide, rest.wide)) {
        if (!LOG) return;
    } else {
        if (!job.out) copy_lines(job.first + first, top.wide, lines);
        // A part of a line may be all -infinity, and then its terms are 0.
        const Vec floor = splat(job.out ? -INFINITY : -0x1.fffffep127);
        set_lines(top, lines, [&](int64_t l, auto span) INLINED {
            Vec v = load(top.wide + l, span);
            return Vec{v.lo == -INFINITY ? floor.lo : v.lo, v.hi == -INFINITY ? floor.hi : v.hi};
        });
        band.template sums<T>(rest.wide, [=](int64_t i, auto span, auto at) INLINED {
            if constexpr (Band::ARE_RUNS) band.fetch_next(x + i);
            auto value = term(i, span, at);
            if (keeps) store(kept + i, value, span);
            // A logarithm near 0 needs every digit of the sum.
            if constexpr (LOG) return widen(value);
            else return value;
        });
        bool is_lost = false;
        for (int64_t l = 0; l < lines; l++) is_lost |= (rest.wide[l] -= 1) < SMALL_REST<T>;
        if (LOG && is_lost) {
            // Such a line has one maximum, and no other term that rounds to 1.
            double others[MOST_LINES];
            band.template sums<T>(others, [=](int64_t i, auto span, auto at) INLINED {
                return both(widen(term(i, span, at)),
                            [](Doubles v) INLINED { return v < 1 ? v : Doubles{}; });
            });
            for (int64_t l = 0; l < lines; l++) {
                if (rest.wide[l] >= 0 && rest.wide[l] < SMALL_REST<T>) rest.wide[l] = others[l];
            }
        }
        if (!job.out) return copy_lines(job.second + first, rest.wide, lines);
    }

    T* out = (T*)job.out + start;
    set_lines(rest, lines, [&](int64_t l, auto span) INLINED {
        Vec v = load(rest.wide + l, span);
        if constexpr (LOG) return splat(0) - log_of_one_plus(v);
        else return both(v, [](Doubles half) INLINED { return 1 / (half + 1); });
    });
    const PerLine& last = rest;
    if constexpr (LOG) {
        const double scale = job.number;
        band.write(
            out,
            [&, x, scale](int64_t i, auto span, auto at) INLINED {
                return fused(load(x + i, span) - at(top.wide), splat(scale), at(last.wide));
            },
            [&, x, scale](int64_t i, auto span, auto at) INLINED {
                Floats apart = load_singles(x + i, span) - at(top.narrow);
                return if_in_range<T>(fused(apart, spread(scale), at(last.narrow)));
            });
    } else {
        // A line whose sum is a number has no NaN.
        bool is_safe = true;
        for (int64_t l = 0; l < lines; l++) is_safe &= last.wide[l] == last.wide[l];
        auto write = [&](auto term_at) INLINED {
            auto result = [=, factors = last.as<T>()](int64_t i, auto span, auto at)
                              INLINED { return term_at(i, span, at) * at(factors); };
            band.write(
                out,
                [=](int64_t i, auto span, auto at) INLINED { return widen(result(i, span, at)); },
                [=](int64_t i, auto span, auto at) INLINED {
                    auto value = result(i, span, at);
                    return Estimate{value, is_safe || all_at_least(value, Floats{})};
                });
        };
        if (!keeps) return write(term);
        write([kept](int64_t i, auto span, auto) INLINED { return load_exactly(kept + i, span); });
    }
}

template <class T, bool LOG, class Band>
NOINLINE void softmax_backward_band(const LinesJob& job, const Band band, int64_t start,
                                    int64_t first) {
    const T *y = (const T*)job.x + start, *dy = (const T*)job.dy + start;
    const int64_t lines = band.lines;
    const double scale = job.number;
    PerLine total, low;
    // Rows are fetched during both walks, in proportion to their arithmetic.
    auto while_summing = [=](int64_t i) INLINED {
        if (!Band::ARE_RUNS || !LOG) band.fetch_next(y + i);
        if (!Band::ARE_RUNS) band.fetch_next(dy + i);
    };
    auto while_writing = [=](int64_t i) INLINED {
        if (Band::ARE_RUNS && LOG) band.fetch_next(y + i);
        if (Band::ARE_RUNS) band.fetch_next(dy + i);
    };
    if (job.given) {
        copy_lines(total.wide, job.first + first, lines);
    } else {
        bool done = false;
        if constexpr (IS_HALF<T> && !LOG) {
            // A product of halves is exact in float32, unless it is out of range.
            band.template sums<T>(total.wide, [=](int64_t i, auto span, auto) INLINED {
                while_summing(i);
                return widen(load_singles(dy + i, span) * load_singles(y + i, span));
            });
            done = true;
            for (int64_t l = 0; std::is_same_v<T, BFloat16> && l < lines; l++) {
                done &= std::fabs(total.wide[l]) > 0x1p-90 && std::fabs(total.wide[l]) < INFINITY;
            }
        }
        if (!done) {
            band.template sums<T>(total.wide, [=](int64_t i, auto span, auto) INLINED {
                while_summing(i);
                return LOG ? load(dy + i, span) : load(dy + i, span) * load(y + i, span);
            });
        }
        if (!job.out) return copy_lines(job.first + first, total.wide, lines);
    }
    // Logsoftmax's is kept negated.
    set_lines(total, lines, [&](int64_t l, auto span) INLINED {
        return LOG ? splat(0) - load(total.wide + l, span) : load(total.wide + l, span);
    });

    T* out = (T*)job.out + start;
    if constexpr (LOG) {
        const Exponential exp(1);
        band.write(
            out,
            [=, &total](int64_t i, auto span, auto at) INLINED {
                while_writing(i);
                // The two terms may cancel, so the probability is needed in full.
                Vec share = exp.of<FULL_EXP_TERMS>(lesser(splat(750), load(y + i, span)));
                Vec left = fused(share, at(total.wide), load(dy + i, span));
                return scale == 1 ? left : left * splat(scale);
            },
            [=, &total](int64_t i, auto span, auto at) INLINED {
                while_writing(i);
                // What is taken errs by (7 + DRIFT * |y|) * 2^-24 of itself at most. A result is
                // kept where that is under a quarter of its ULP.
                constexpr float DRIFT =
                    TENSOROP_REGISTER_BYTES > 16 ? 0.25f : 1.25f;  // With no FMA.
                constexpr float share = std::is_same_v<T, Float16> ? 0x1p-11f : 0x1p-14f;
                Floats log = load_singles(y + i, span);
                Floats taken = exp.of<FULL_EXP_TERMS>(lesser(spread(100), log)) * at(total.narrow);
                Floats left = load_singles(dy + i, span) + taken;
                Floats floor = fused(magnitude(log), spread(DRIFT * share), spread(7 * share));
                Floats margin = fused(magnitude(taken), -floor, magnitude(left));
                if (scale == 1) return Estimate{left, all_at_least(margin, Floats{})};
                Estimate guess = if_in_range<T>(left * float(scale));
                return Estimate{guess.value, guess.trusted && all_at_least(margin, Floats{})};
            });
    } else {
        // With the sum as two float32 values, the subtraction loses nothing to cancellation.
        set_lines(low, IS_HALF<T> ? lines : 0, [&](int64_t l, auto span) INLINED {
            return load(total.wide + l, span) - load(total.narrow + l, span);
        });
        // With no scale and a modest sum, only a result that is itself too large overflows.
        bool is_safe = scale == 1;
        for (int64_t l = 0; l < lines; l++) is_safe &= std::fabs(total.wide[l]) < 0x1p100;
        band.write(
            out,
            [=, &total](int64_t i, auto span, auto at) INLINED {
                while_writing(i);
                return (load(dy + i, span) - at(total.wide)) * load(y + i, span) * splat(scale);
            },
            [=, &total, &low](int64_t i, auto span, auto at) INLINED {
                while_writing(i);
                Floats left = load_singles(dy + i, span) - at(total.narrow) - at(low.narrow);
                Floats value = left * load_singles(y + i, span);
                return is_safe ? Estimate{value, true} : if_in_range<T>(value * float(scale));
            });
    }
}

template <class T> void softmax_lines(const LinesJob& job) {
    const Exponential exp(job.number);
    for_bands<T>(job, [&](auto band, int64_t start, int64_t first) {
        job.variant ? softmax_band<T, true>(job, band, exp, start, first)
                    : softmax_band<T, false>(job, band, exp, start, first);
    });
}

template <class T> void softmax_backward_lines(const LinesJob& job) {
    for_bands<T>(job, [&](auto band, int64_t start, int64_t first) {
        job.variant ? softmax_backward_band<T, true>(job, band, start, first)
                    : softmax_backward_band<T, false>(job, band, start, first);
    });
}

}  // namespace
