// The ways to walk memory. Each takes a lambda of an index and a span.
#pragma once

#include "estimates.h"
#include "vec.h"

namespace {

constexpr int CACHE_LINE = 64;

INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

// On Zen 4, fetching only 2 KiB ahead into the second cache is slower than not fetching at all.
constexpr int64_t BYTES_AHEAD = 8192;
template <class T> constexpr int64_t AHEAD = BYTES_AHEAD / sizeof(T);

// How far to fetch while writing a stretch that was just measured: past the next stretch, so that
// reads overlap writes, unless the last cache could not hold both.
template <class T> INLINE int64_t ahead_of_write(int64_t stretch) {
    return stretch * sizeof(T) <= 4 << 20 ? stretch + AHEAD<T> : AHEAD<T>;
}

// The address may lie past the array, which a prefetch allows and pointer arithmetic does not.
template <class T> INLINE void prefetch(const T* p, int64_t ahead = AHEAD<T>) {
    for (size_t byte = 0; byte < LANES * sizeof(T); byte += CACHE_LINE) {
        __builtin_prefetch((const void*)((uintptr_t)p + ahead * sizeof(T) + byte), 0, 2);
    }
}

template <class F> INLINE void each(int64_t begin, int64_t end, F f) {
    int64_t i = begin;
    for (; i + LANES <= end; i += LANES) f(i, Whole{});
    if (i < end) f(i, Part{int(end - i)});
}

// Writes out[i] = exact(i, span), or for half precision estimate(i, span) where that is given
// and trusted.
// When streaming, whole cache lines bypass the cache, which spares reading each line from memory
// only to overwrite it.
template <class T, class Exact, class Quick>
INLINE void fill(T* out, int64_t n, bool streaming, Exact exact, Quick estimate) {
    constexpr int64_t line = CACHE_LINE / sizeof(T) > LANES ? CACHE_LINE / sizeof(T) : LANES;
    auto write = [&](int64_t i, auto span) INLINED {
        if constexpr (IS_HALF<T> && !std::is_null_pointer_v<Quick>) {
            Estimate guess = estimate(i, span);
            if (__builtin_expect(guess.trusted, 1)) return store(out + i, guess.value, span);
        }
        store(out + i, exact(i, span), span);
    };
    int64_t head = (-(uintptr_t)out % CACHE_LINE) / sizeof(T), i = 0;
    if (streaming && ((head == 0 && n % line == 0) || n >= 8 * line)) {
        each(0, head, write);
        int64_t end = n - (n - head) % line;
        for (i = head; i < end; i += LANES) write(i, Streamed{});
    }
    each(i, n, [&](int64_t at, auto span) INLINED {
        prefetch(out + at);
        write(at, span);
    });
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

// No lane takes more terms before it is emptied into an exact total, so the error of a sum does not
// grow with its length.
constexpr int64_t TERMS_A_LANE = 64;

template <int K, class F> INLINE Sums<K> sum_block(int64_t begin, int64_t end, F add) {
    Vec lanes[K] = {};
    if constexpr (K == 1) {  // One sum alone would wait for its own additions.
        Vec odd[K] = {};
        for (; begin + 2 * LANES <= end; begin += 2 * LANES) {
            add(begin, Whole{}, lanes);
            add(begin + LANES, Whole{}, odd);
        }
        lanes[0] += odd[0];
    }
    each(begin, end, [&](int64_t i, auto span) INLINED { add(i, span, lanes); });
    Sums<K> sums;
    for (int k = 0; k < K; k++) sums.of[k] = sum_lanes(lanes[k]);
    return sums;
}

// K sums along a run; add(i, span, sums) adds the terms at i.
template <int K, class F> INLINE Sums<K> sum_run(int64_t n, F add) {
    constexpr int64_t block = TERMS_A_LANE * LANES;
    if (n <= block) return sum_block<K>(0, n, add);
    Total totals[K];
    Sums<K> sums;
    for (int64_t i = 0; i < n; i += block) {
        sums = sum_block<K>(i, smaller(i + block, n), add);
        for (int k = 0; k < K; k++) totals[k].add(sums.of[k]);
    }
    for (int k = 0; k < K; k++) sums.of[k] = totals[k].value();
    return sums;
}

constexpr int64_t COLUMNS_AT_ONCE = 4096;

// Short rows are taken in a deep band, which the cache holds. Long ones are each a stream from
// memory, of which the hardware follows only a few.
constexpr int64_t DEEP_BAND = 16, SHALLOW_BAND = 8;
constexpr int64_t SHORT_ROW_BYTES = 4096, STREAM_AHEAD_BYTES = 1024;

// K sums down each column of a matrix of T, whose rows lie `stride` apart.
// for_columns(column, span) returns add(i, later, sums), which adds the terms at element i and
// prefetches element `later`.
template <class T, int K, class F>
INLINE void sum_columns(int64_t rows, int64_t columns, int64_t stride, double* const (&out)[K],
                        F for_columns) {
    alignas(CACHE_LINE) double recent[K][COLUMNS_AT_ONCE], lost[K][COLUMNS_AT_ONCE];
    const bool contiguous = stride == columns && columns * sizeof(T) <= SHORT_ROW_BYTES;
    const int64_t band = contiguous ? DEEP_BAND : SHALLOW_BAND;
    for (int64_t left = 0; left < columns; left += COLUMNS_AT_ONCE) {
        const int64_t n = smaller(COLUMNS_AT_ONCE, columns - left);
        for (int64_t top = 0; top < rows; top += band) {
            const int64_t bottom = smaller(top + band, rows);
            const bool fresh = top % TERMS_A_LANE == 0;
            each(0, n, [&](int64_t c, auto span) INLINED {
                auto add = for_columns(left + c, span);
                int64_t i = top * stride + left + c;
                // The next band is fetched in the order of its addresses, not that of the walk.
                int64_t later = contiguous ? bottom * stride + AHEAD<T> + c * band
                                           : i + STREAM_AHEAD_BYTES / int64_t(sizeof(T));
                const int64_t step = contiguous ? LANES : stride;
                Vec sums[K] = {};
                for (int k = 0; k < K && !fresh; k++) sums[k] = load(recent[k] + c, Whole{});
                for (int64_t row = top; row < bottom; row++, i += stride, later += step) {
                    add(i, later, sums);
                }
                for (int k = 0; k < K; k++) store(recent[k] + c, sums[k], Whole{});
            });
            if (bottom % TERMS_A_LANE != 0 && bottom != rows) continue;
            for (int k = 0; k < K; k++) {
                if (top < TERMS_A_LANE) {
                    memcpy(out[k] + left, recent[k], n * sizeof(double));
                    memset(lost[k], 0, n * sizeof(double));
                    continue;
                }
                each(0, n, [&](int64_t c, auto span) INLINED {
                    add_exactly(out[k] + left + c, lost[k] + c, load(recent[k] + c, span), span);
                });
            }
        }
        for (int k = 0; k < K; k++) {
            for (int64_t c = 0; c < n; c++) {
                out[k][left + c] = restored(out[k][left + c], lost[k][c]);
            }
        }
    }
}

}  // namespace
