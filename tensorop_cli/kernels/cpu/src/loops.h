// The ways to walk memory. Each takes a lambda of an index and a span.
#pragma once

#include "vec.h"

namespace {

constexpr int CACHE_LINE = 64;

INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

// The address may lie past the array's end, which a prefetch allows and pointer arithmetic does not.
template <class T> INLINE void prefetch(const T* p, int64_t ahead) {
    for (size_t byte = 0; byte < LANES * sizeof(T); byte += CACHE_LINE) {
        __builtin_prefetch((const void*)((uintptr_t)p + ahead * sizeof(T) + byte), 0, 2);
    }
}

template <class F> INLINE void each(int64_t begin, int64_t end, F f) {
    int64_t i = begin;
    for (; i + LANES <= end; i += LANES) f(i, Whole{});
    if (i < end) f(i, Part{int(end - i)});
}

// Writes out[i] = value(i, span). When streaming, whole cache lines bypass the cache, which spares
// reading each line from memory only to overwrite it.
template <class T, class F> INLINE void fill(T* out, int64_t n, bool streaming, F value) {
    constexpr int64_t line = CACHE_LINE / sizeof(T) > LANES ? CACHE_LINE / sizeof(T) : LANES;
    auto write = [&](int64_t i, auto span) INLINED { store(out + i, value(i, span), span); };
    int64_t head = (-(uintptr_t)out % CACHE_LINE) / sizeof(T), i = 0;
    if (streaming && ((head == 0 && n % line == 0) || n >= 8 * line)) {
        each(0, head, write);
        int64_t end = n - (n - head) % line;
        for (i = head; i < end; i += LANES) write(i, Streamed{});
    }
    each(i, n, write);
}

// Adds to `sum`, and to `lost` what that addition's rounding dropped.
template <class Number> INLINE void add_exactly(Number& sum, Number& lost, Number term) {
    Number total = sum + term, term_part = total - sum;
    lost += (sum - (total - term_part)) + (term - term_part);
    sum = total;
}

INLINE double restored(double sum, double lost) { return std::isfinite(sum) ? sum + lost : sum; }

struct Total {
    double sum = 0, lost = 0;
    INLINE void add(double term) { add_exactly(sum, lost, term); }
    INLINE double value() const { return restored(sum, lost); }
};

// The same for arrays of totals in memory.
template <class Span> INLINE void add_exactly(double* sums, double* lost, Vec terms, Span span) {
    Vec sum = load(sums, span), dropped = load(lost, span);
    add_exactly(sum, dropped, terms);
    store(sums, sum, span);
    store(lost, dropped, span);
}

template <int K> struct Sums {
    double of[K];
};

// K sums along a run; add(i, span, sums) adds the terms at i. No lane takes more than 64 terms
// before it is emptied into an exact total, so the error does not grow with the length.
template <int K, class F> INLINE Sums<K> sum_run(int64_t n, F add) {
    constexpr int64_t block = 128 * LANES;
    Total totals[K];
    Sums<K> sums;
    for (int64_t i = 0; i < n;) {
        Vec even[K] = {}, odd[K] = {};
        int64_t end = smaller(i + block, n);
        for (; i + 2 * LANES <= end; i += 2 * LANES) {
            add(i, Whole{}, even);
            add(i + LANES, Whole{}, odd);
        }
        each(i, end, [&](int64_t at, auto span) INLINED { add(at, span, even); });
        i = end;
        for (int k = 0; k < K; k++) sums.of[k] = sum_lanes(even[k] + odd[k]);
        if (n <= block) return sums;
        for (int k = 0; k < K; k++) totals[k].add(sums.of[k]);
    }
    for (int k = 0; k < K; k++) sums.of[k] = totals[k].value();
    return sums;
}

constexpr int64_t ROWS_AT_ONCE = 16;
constexpr int64_t COLUMNS_AT_ONCE = 4096;

// K sums down each column of a matrix. for_columns(column, span) returns add(row, sums), which
// adds that row's terms.
template <int K, class F>
INLINE void sum_columns(int64_t rows, int64_t columns, double* const (&out)[K], F for_columns) {
    double lost[K][COLUMNS_AT_ONCE];
    for (int64_t left = 0; left < columns; left += COLUMNS_AT_ONCE) {
        int64_t right = smaller(left + COLUMNS_AT_ONCE, columns);
        for (int64_t top = 0; top < rows; top += ROWS_AT_ONCE) {
            int64_t bottom = smaller(top + ROWS_AT_ONCE, rows);
            each(left, right, [&](int64_t column, auto span) INLINED {
                auto add = for_columns(column, span);
                Vec sums[K] = {};
                for (int64_t row = top; row < bottom; row++) add(row, sums);
                for (int k = 0; k < K; k++) {
                    if (top == 0) {
                        store(out[k] + column, sums[k], span);
                        store(lost[k] + (column - left), Vec{}, span);
                    } else {
                        add_exactly(out[k] + column, lost[k] + (column - left), sums[k], span);
                    }
                }
            });
        }
        if (rows <= ROWS_AT_ONCE) continue;
        for (int k = 0; k < K; k++) {
            for (int64_t c = left; c < right; c++) out[k][c] = restored(out[k][c], lost[k][c - left]);
        }
    }
}

}  // namespace
