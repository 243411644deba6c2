// A block of float64 values, on which one step of a formula runs, and what is gathered from one.
#pragma once

#include "loops.h"

namespace {

// Several blocks fit the first-level cache together. BLOCK in check/lazy.py is the same.
constexpr int64_t BLOCK = 384;

// A part of one row or, where rows are short, of one column.
struct Block {
    bool in_a_column;
    int64_t line, start, n, width;

    INLINE int64_t step() const { return in_a_column ? width : 1; }
    INLINE int64_t place(int64_t i) const {
        return in_a_column ? (start + i) * width + line : line * width + start + i;
    }
};

template <class F>
INLINE Vec both(Vec a, Vec b, F f) {
    return {f(a.lo, b.lo), f(a.hi, b.hi)};
}

// These two let a NaN through, as NumPy's do.
constexpr auto least = [](auto a, auto b) INLINED { return a != a ? a : a < b ? a : b; };
constexpr auto most = [](auto a, auto b) INLINED { return a != a ? a : a > b ? a : b; };
constexpr auto most_of_numbers = [](auto a, auto b) INLINED { return a > b ? a : b; };

template <class F>
INLINE double fold_lanes(Doubles v, F f) {
    double found = v[0];
    for (int lane = 1; lane < LANES / 2; lane++) found = f(found, v[lane]);
    return found;
}

// The least or the most, by a comparison that may drop a NaN. Their sum keeps it.
template <class F>
INLINE double extreme(const double* values, int64_t n, F f) {
    Vec lanes = splat(values[0]), sizes = {};
    int64_t i = 0;
    for (; i + LANES <= n; i += LANES) {
        Vec v = load(values + i, Whole{});
        lanes = both(lanes, v, f);
        sizes += magnitude(v);
    }
    double found = fold_lanes(f(lanes.lo, lanes.hi), f), size = sum_lanes(sizes);
    for (; i < n; i++) found = f(found, values[i]), size += std::fabs(values[i]);
    return size == size ? found : size;
}

constexpr int EDGES_AT_ONCE = 4;

// How many of the values exceed each edge.
template <int EDGES>
INLINE void count_above(const double* values, int64_t n, const double* edges, int64_t* above) {
    Longs counts[EDGES] = {};
    int64_t i = 0;
    for (; i + LANES / 2 <= n; i += LANES / 2) {
        const Doubles v = load_register<Doubles>(values + i);
        for (int k = 0; k < EDGES; k++) counts[k] = v > edges[k] ? counts[k] + 1 : counts[k];
    }
    for (int k = 0; k < EDGES; k++) {
        above[k] = 0;
        for (int lane = 0; lane < LANES / 2; lane++) above[k] += counts[k][lane];
        for (int64_t at = i; at < n; at++) above[k] += values[at] > edges[k];
    }
}

// Each value is counted at the first edge that it does not exceed. The last edge is infinite.
struct Histogram {
    const double* edges;
    int64_t* counts;
    int64_t top;  // Where the last block's largest value fell, which is near the next one's.

    // Most blocks lie in a few bins, so a comparison for each costs less than a search.
    void add(const double* values, int64_t n, double largest) {
        while (top > 0 && largest <= edges[top - 1]) top--;
        while (largest > edges[top]) top++;
        int64_t past_first = 0, counted = 0, bin = top, above[EDGES_AT_ONCE];
        if (top) count_above<1>(values, n, edges, &past_first);
        counts[0] += n - past_first;
        while (counted < past_first && bin > 1) {
            double below[EDGES_AT_ONCE];
            for (int k = 0; k < EDGES_AT_ONCE; k++)
                below[k] = edges[most_of_numbers(bin - 1 - k, 0)];
            count_above<EDGES_AT_ONCE>(values, n, below, above);
            for (int k = 0; k < EDGES_AT_ONCE && bin > 1; k++) {
                counts[bin--] += above[k] - counted;
                counted = above[k];
            }
        }
        counts[1] += past_first - counted;
    }
};

// Each row added from left to right in T. Several rows at once hide each addition's latency.
template <class T, int ROWS = 8>
void serial_sums(const T* terms, int64_t rows, int64_t width, double* sums) {
    for (; rows >= ROWS; rows -= ROWS, terms += ROWS * width, sums += ROWS) {
        T totals[ROWS] = {};
        for (int64_t i = 0; i < width; i++) {
            for (int row = 0; row < ROWS; row++) totals[row] += terms[row * width + i];
        }
        for (int row = 0; row < ROWS; row++) sums[row] = totals[row];
    }
    if constexpr (ROWS > 1) serial_sums<T, ROWS / 2>(terms, rows, width, sums);
}

}  // namespace
