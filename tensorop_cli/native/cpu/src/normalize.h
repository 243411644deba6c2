// x / first / second along lines. Unless they are given, the divisor is the norm whose p is
// `variant`, 1 or 2, and at least `number`. A negative number turns a zero norm's line to zeros.
#pragma once

#include "bands.h"

namespace {

template <class T, class Band>
NOINLINE void normalize_band(const LinesJob& job, const Band band, int64_t start,
                             int64_t first_line) {
    const T* x = (const T*)job.x + start;
    PerLine first, second;
    auto sum = [&](auto power) INLINED {
        band.template sums<T>(first.wide, [=](int64_t i, auto span, auto) INLINED {
            band.fetch_next(x + i);
            return power(load(x + i, span));
        });
    };
    if (!job.given && job.variant == 1) sum([](Vec v) INLINED { return magnitude(v); });
    if (!job.given && job.variant == 2) sum([](Vec v) INLINED { return v * v; });
    for (int64_t l = 0; l < band.lines; l++) {
        if (job.given) {
            first.wide[l] = 1 / job.first[first_line + l];
            second.wide[l] = 1 / job.second[first_line + l];
        } else {
            double norm = job.variant == 2 ? std::sqrt(first.wide[l]) : first.wide[l];
            first.wide[l] = norm == 0 && job.number < 0 ? 0 : 1 / larger(job.number, norm);
            second.wide[l] = 1;
        }
        if constexpr (sizeof(T) < 8) first.wide[l] *= second.wide[l];
        if constexpr (IS_HALF<T>) first.narrow[l] = single(first.wide[l]);
    }
    band.write((T*)job.out + start,
               [&, x](int64_t i, auto span, auto at) INLINED {
                   Vec y = load(x + i, span) * at(first.wide);
                   return sizeof(T) < 8 ? y : y * at(second.wide);
               },
               [&, x](int64_t i, auto span, auto at)
                   INLINED { return if_finite(load_singles(x + i, span) * at(first.narrow)); });
}

template <class T> void normalize_lines(const LinesJob& job) {
    for_bands<T>(job, [&](auto band, int64_t start, int64_t first) {
        normalize_band<T>(job, band, start, first);
    });
}

}  // namespace
