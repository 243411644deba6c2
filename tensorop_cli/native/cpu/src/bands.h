// Ops that measure each line of (before, length, after) and then rewrite it. They take a band of
// lines at a time, small enough that the cache holds it from one walk to the next.
//
// A walk calls f(i, span, at) for the elements at i. at(values) gives the lanes of an array that
// has a value for each line of the band.
#pragma once

#include "exponentials.h"
#include "loops.h"

// Mirrors `_Job` in native/cpu/bands.py.
struct LinesJob {
    int64_t dtype, before, length, after;
    int64_t block_stride, row_stride;  // Of every tensor. The last axis of size above 1 is dense.
    int64_t streaming, variant;
    int64_t given;  // `first` and `second` are of whole lines. If not, they are measured here.
    double number;
    const void *x, *dy;
    void* out;               // Null to measure only, into `first` and `second`.
    double *first, *second;  // (before, after)
    void* scratch;           // Room for scratch_size doubles.
    int64_t scratch_size;
};

namespace {

constexpr int64_t MOST_LINES = 1024;

// A number for each line of a band.
struct PerLine {
    alignas(CACHE_LINE) double wide[MOST_LINES];
    alignas(CACHE_LINE) float narrow[MOST_LINES];

    // What T's results are worked out from: float32 will do for half precision.
    template <class T> INLINE auto as() const {
        if constexpr (IS_HALF<T>) return +narrow;
        else return +wide;
    }
};

// Sets both precisions to f(first line, span).
template <class F> INLINE void set_lines(PerLine& values, int64_t lines, F f) {
    each(0, lines, [&](int64_t line, auto span) INLINED {
        Vec v = f(line, span);
        store(values.wide + line, v, Whole{});
        store(values.narrow + line, v, Whole{});
    });
}

// The narrowest vector that holds T exactly.
template <class T, class Span> INLINE auto load_exactly(const T* p, Span span) {
    if constexpr (sizeof(T) == 8) return load(p, span);
    else return load_singles(p, span);
}

template <class Span> INLINE void store(float* p, Floats v, Span span) { store_raw(p, v, span); }

INLINE Vec widen(Vec v) { return v; }

template <class Lanes> INLINE Lanes below_all() {
    if constexpr (std::is_same_v<Lanes, Vec>) return splat(-INFINITY);
    else return spread(-INFINITY);
}

// -infinity in the lanes past the span.
template <class Lanes> INLINE Lanes lowered_past(Lanes v, Whole) { return v; }
INLINE Floats filled_past(Floats v, Part part, float value) {
    Floats index;
    for (int lane = 0; lane < LANES; lane++) index[lane] = lane;
    return index < float(part.lanes) ? v : spread(value);
}
INLINE Floats lowered_past(Floats v, Part part) { return filled_past(v, part, -INFINITY); }
INLINE Vec lowered_past(Vec v, Part part) { return v + widen(lowered_past(Floats{}, part)); }

INLINE Floats within(Floats v, Whole) { return v; }
INLINE Floats within(Floats v, Part part) { return filled_past(v, part, 0); }

// A float32 result that stands unless it overflowed on the way, or is NaN.
INLINE Estimate if_finite(Floats value) {
    return {value, all_at_least(spread(0x1.fffffep127f), magnitude(value))};
}

// Lines that are runs of memory. Short ones go several to a band, so that the end of one's sum
// overlaps the start of the next.
struct RowBand {
    static constexpr bool ARE_RUNS = true;
    int64_t lines, length, stride;
    bool streaming;

    static INLINE auto of_line(int64_t line) {
        return [line](const auto* values) INLINED {
            if constexpr (sizeof(*values) == 8) return splat(values[line]);
            else return spread(values[line]);
        };
    }

    // Past the same place in the next band.
    template <class T> INLINE int64_t ahead() const { return lines * stride + AHEAD<T>; }
    template <class T> INLINE void fetch_next(const T* p) const { prefetch(p, ahead<T>()); }

    // A NaN may be passed over.
    template <class T> INLINE void maxima(const T* x, double* out) const {
        using Lanes = decltype(load_exactly(x, Whole{}));
        for (int64_t line = 0; line < lines; line++, x += stride) {
            if constexpr (IS_HALF<T>) {
                if (length >= 2 * LANES && (out[line] = largest_unless_negative(x)) >= 0) continue;
            }
            Lanes even = below_all<Lanes>(), odd = even;
            int64_t i = 0;
            for (; i + 2 * LANES <= length; i += 2 * LANES) {
                even = larger(load_exactly(x + i, Whole{}), even);
                odd = larger(load_exactly(x + i + LANES, Whole{}), odd);
            }
            each(i, length, [&](int64_t at, auto span) INLINED {
                even = larger(lowered_past(load_exactly(x + at, span), span), even);
            });
            out[line] = largest_lane(larger(even, odd));
        }
    }

    // Values from 0 up order as their bits do, so halves need no widening.
    template <class T> INLINE double largest_unless_negative(const T* x) const {
        typedef int16_t Bits __attribute__((vector_size(TENSOROP_REGISTER_BYTES)));
        Bits largest = load_register<Bits>(x + length - 2 * LANES);
        for (int64_t i = 0; i + 2 * LANES < length; i += 2 * LANES) {
            largest = larger(load_register<Bits>(x + i), largest);
        }
        T lanes[LANES];
        store_register(lanes, high_halves((Words)larger(largest, (Bits)((Words)largest << 16))));
        return largest_lane(load_singles(lanes, Whole{}));
    }

    // Terms that come as Floats must have one sign. Their sum errs by 2^-20 at most.
    template <class T, class F> INLINE void sums(double* out, F term) const {
        for (int64_t line = 0; line < lines; line++) {
            auto at = [&](int64_t i, auto span) INLINED {
                return within(term(line * stride + i, span, of_line(line)), span);
            };
            if constexpr (std::is_same_v<decltype(at(0, Whole{})), Floats>) {
                Vec total{};
                for (int64_t first = 0; first < length; first += 16 * LANES) {
                    Floats sum{};
                    each(first, smaller(first + 16 * LANES, length),
                         [&](int64_t i, auto span) INLINED { sum += at(i, span); });
                    total += widen(sum);
                }
                out[line] = sum_lanes(total);
            } else {
                out[line] = sum_run<1>(length, [&](int64_t i, auto span, Vec* sums) INLINED {
                                sums[0] = added(at(i, span), sums[0]);
                            }).of[0];
            }
        }
    }

    template <class T, class Exact, class Quick>
    INLINE void write(T* out, Exact exact, Quick estimate) const {
        for (int64_t line = 0; line < lines; line++) {
            auto in_line = [start = line * stride, at = of_line(line)](auto f) INLINED {
                return [=](int64_t i, auto span) INLINED { return f(start + i, span, at); };
            };
            fill(out + line * stride, length, streaming, in_line(exact), in_line(estimate));
        }
    }
};

// Lines that lie side by side, as columns.
struct ColumnBand {
    static constexpr bool ARE_RUNS = false;
    int64_t lines, length, stride;
    bool streaming;

    template <class Span> static INLINE auto of_lines(int64_t first, Span span) {
        return [=](const auto* values) INLINED { return load_exactly(values + first, span); };
    }

    template <class T> INLINE void fetch_next(const T* p) const {
        prefetch(p, SHALLOW_BAND * stride);
    }

    template <class T> INLINE void maxima(const T* x, double* out) const {
        using Lanes = decltype(load_exactly(x, Whole{}));
        Lanes largest[MOST_LINES / LANES];
        for (int64_t c = 0; c < lines; c += LANES) largest[c / LANES] = below_all<Lanes>();
        for (int64_t row = 0; row < length; row++, x += stride) {
            each(0, lines, [&](int64_t c, auto span) INLINED {
                prefetch(x + c, 4 * stride);
                Lanes& own = largest[uint64_t(c) / LANES];
                own = larger(load_exactly(x + c, span), own);
            });
        }
        for (int64_t c = 0; c < lines; c += LANES)
            store(out + c, widen(largest[c / LANES]), Whole{});
    }

    template <class T, class F> INLINE void sums(double* out, F term) const {
        sum_columns<T, 1>(length, lines, stride, {out}, [&](int64_t c, auto span) INLINED {
            return [=](int64_t i, int64_t, Vec* sums)
                       INLINED { sums[0] += widen(term(i, span, of_lines(c, span))); };
        });
    }

    template <class T, class Exact, class Quick>
    INLINE void write(T* out, Exact exact, Quick estimate) const {
        for (int64_t row = 0; row < length; row++) {
            auto in_row = [start = row * stride](auto f) INLINED {
                return [=](int64_t c, auto span)
                           INLINED { return f(start + c, span, of_lines(c, span)); };
            };
            fill(out + row * stride, lines, streaming, in_row(exact), in_row(estimate));
        }
    }
};

constexpr int64_t ROW_BAND_ELEMENTS = 2048, COLUMN_BAND_BYTES = 512 << 10, LEAST_COLUMNS = 512;

// Calls f(band, its first element, its first line).
template <class T, class F> INLINE void for_bands(const LinesJob& job, F f) {
    const bool streaming = job.streaming;
    if (job.after == 1) {
        const int64_t most =
            larger<int64_t>(1, smaller(MOST_LINES, ROW_BAND_ELEMENTS / job.length));
        for (int64_t line = 0; line < job.before; line += most) {
            RowBand band{smaller(most, job.before - line), job.length, job.block_stride, streaming};
            f(band, line * job.block_stride, line);
        }
    } else {
        const bool wide = job.length * MOST_LINES * int64_t(sizeof(T)) <= COLUMN_BAND_BYTES;
        const int64_t most = wide ? MOST_LINES : LEAST_COLUMNS;
        for (int64_t block = 0; block < job.before; block++) {
            for (int64_t left = 0; left < job.after; left += most) {
                ColumnBand band{smaller(most, job.after - left), job.length, job.row_stride,
                                streaming};
                f(band, block * job.block_stride + left, block * job.after + left);
            }
        }
    }
    finish_stores();
}

INLINE void copy_lines(double* to, const double* from, int64_t lines) {
    memcpy(to, from, lines * sizeof(double));
}

}  // namespace
