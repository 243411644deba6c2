// The figures of a comparison of finite values. check/judging.py, tally.py and places.py define
// them.
#pragma once

#include "blocks.h"

namespace {

struct Largest {
    double error;
    int64_t position;
    double got, want;
};

// Mirrors `_Tally` in check/scan.py.
struct Tally {
    double scale, step;  // Those of `ulps_apart`.
    double ulps;         // How many are allowed, or NaN.
    int64_t rank;        // The tile's axes, in the order that they have in its rows.
    const int64_t *sizes, *strides;
    Histogram* decades;
    double* row_excess;
    uint8_t* bad;
    double squares;  // Of the excess. NaN unless all values were finite.
    Largest largest[4];

    void add(const Block& block, const double* got, const double* want, const double* allowed) {
        alignas(CACHE_LINE) double found[4][BLOCK];
        const double *errors = found[0], *excess = found[3];
        const double own_scale = scale, own_step = step, own_ulps = ulps;
        Vec peaks[4] = {}, sum = {};
        each(0, block.n, [&](int64_t i, auto span) INLINED {
            const Vec a = load(got + i, span), b = load(want + i, span), error = magnitude(a - b);
            const Vec steps = both(a, b, [&](Doubles a, Doubles b) INLINED {
                return bits_apart(a * own_scale, b * own_scale) * own_step;
            });
            const Vec relative = both(error, magnitude(b), [](Doubles a, Doubles b) INLINED {
                return b == 0 ? b : a / b;
            });
            Vec over = both(error, load(allowed + i, span),
                            [](Doubles a, Doubles b) INLINED { return a == 0 ? a : a / b; });
            if (own_ulps == own_ulps) {
                over = both(steps, over, [&](Doubles a, Doubles b) INLINED {
                    return a / own_ulps < b ? a / own_ulps : b;
                });
            }
            sum += fused(over, over, error - error);
            const Vec figures[4] = {error, relative, steps, over};
            for (int k = 0; k < 4; k++) {
                store(found[k] + i, figures[k], Whole{});
                peaks[k] = both(peaks[k], figures[k], most_of_numbers);
            }
        });
        squares += sum_lanes(sum);
        if (squares != squares) return;

        double peak[4];
        for (int k = 0; k < 4; k++) {
            peak[k] = fold_lanes(most_of_numbers(peaks[k].lo, peaks[k].hi), most_of_numbers);
            if (peak[k] > 0) offer(largest[k], block, found[k], peak[k], got, want);
        }
        decades->add(errors, block.n, peak[0]);
        const int64_t n = block.n, apart = block.step();
        double* rows = row_excess + (block.in_a_column ? block.start : block.line);
        if (block.in_a_column) {
            for (int64_t i = 0; i < n; i++) rows[i] = most_of_numbers(rows[i], excess[i]);
        } else {
            *rows = most_of_numbers(*rows, peak[3]);
        }
        if (peak[3] <= 1) return;
        uint8_t* __restrict marks = bad + block.place(0);
        if (apart == 1) {
            for (int64_t i = 0; i < n; i++) marks[i] = excess[i] > 1;
        } else {
            for (int64_t i = 0; i < n; i++) marks[i * apart] = excess[i] > 1;
        }
    }

    // How many float64 values lie between two.
    static INLINE Doubles bits_apart(Doubles a, Doubles b) {
        typedef int64_t Signed __attribute__((vector_size(sizeof(Doubles))));
        const Signed from_a = (Signed)a & INT64_MAX, from_b = (Signed)b & INT64_MAX;
        const Signed along = from_a > from_b ? from_a - from_b : from_b - from_a;
        const Longs apart =
            ((Signed)a ^ (Signed)b) < 0 ? (Longs)from_a + (Longs)from_b : (Longs)along;
        // Only AVX-512 converts 64-bit integers, so each half is set in a mantissa.
        const Doubles high = (Doubles)(apart >> 32 | 0x4530000000000000) - (0x1p84 + 0x1p52);
        return high + (Doubles)((apart & 0xFFFFFFFF) | 0x4330000000000000);
    }

    // Of equal errors, the first in C order is kept.
    void offer(Largest& best, const Block& block, const double* errors, double peak,
               const double* got, const double* want) const {
        if (peak < best.error) return;
        if (peak == best.error && position(block.place(0)) > best.position) return;
        int64_t i = 0;
        while (errors[i] != peak) i++;
        const int64_t at = position(block.place(i));
        if (peak > best.error || at < best.position) best = {peak, at, got[i], want[i]};
    }

    int64_t position(int64_t place) const {
        int64_t found = 0;
        for (int64_t axis = rank; axis--; place /= sizes[axis]) {
            found += place % sizes[axis] * strides[axis];
        }
        return found;
    }
};

// As `Places.add_marked` lays it out, in check/places.py.
struct Places {
    int64_t rank, cell_rows, cell_columns, cells_a_row;
    const int64_t* shape;
    int64_t *cells, *first, *last, *earliest;
    uint8_t* const* hit;  // Null for an axis that is too long.

    // Marks of mismatches, whose places in C order run on from `start`.
    void add(const uint8_t* marks, int64_t start, int64_t n) const {
        const int64_t columns = shape[rank - 1];
        for (int64_t line = start / columns, column = start % columns; n; line++, column = 0) {
            const int64_t length = smaller(n, columns - column);
            add_line(marks - column, line, column, column + length);
            marks += length, n -= length;
        }
    }

    INLINE void add_line(const uint8_t* marks, int64_t line, int64_t begin, int64_t end) const {
        for (uint64_t eight; begin + 8 <= end; begin += 8) {
            if (memcpy(&eight, marks + begin, 8); eight) break;
        }
        while (begin < end && !marks[begin]) begin++;
        if (begin == end) return;
        while (!marks[end - 1]) end--;

        int64_t* own = cells + line / cell_rows * cells_a_row;
        for (int64_t at = begin, cell = begin / cell_columns; at < end; cell++) {
            const int64_t stop = smaller(end, (cell + 1) * cell_columns);
            int64_t count = 0;
            for (; at < stop; at++) count += marks[at];
            own[cell] += count;
        }
        if (uint8_t* __restrict columns = hit[rank - 1]) {
            for (int64_t at = begin; at < end; at++) columns[at] |= marks[at];
        }
        int64_t within = begin, inner = shape[rank - 1];
        note(rank - 1, begin, end - 1, within);
        for (int64_t axis = rank - 1; axis--; inner *= shape[axis]) {
            const int64_t index = axis ? line % shape[axis] : line;
            if (axis) line /= shape[axis];
            within += index * inner;
            note(axis, index, index, within);
            if (hit[axis]) hit[axis][index] = 1;
        }
    }

    INLINE void note(int64_t axis, int64_t low, int64_t high, int64_t within) const {
        first[axis] = smaller(first[axis], low);
        last[axis] = most_of_numbers(last[axis], high);
        earliest[axis] = smaller(earliest[axis], within);
    }
};

}  // namespace
