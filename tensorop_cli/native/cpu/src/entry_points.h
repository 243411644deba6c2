// The C functions that each family's kernels/cpu.py calls. Each instruction set's file includes this last.
#pragma once

#include <cfenv>

#include "formulas.h"
#include "interleaved.h"
#include "normalize.h"
#include "norms.h"
#include "runs.h"
#include "softmax.h"

namespace {

template <class F> void with_walker(const Tile& tile, F f) {
    with_type(tile.dtype, [&](auto element) {
        using T = decltype(element);
        if (tile.residual) return f(Runs<T, true>(tile));
        tile.pixels == 1 ? f(Runs<T, false>(tile)) : f(Interleaved<T>(tile));
    });
    restore_affine_gradients(tile);
    finish_stores();
}

}  // namespace

EXPORT void tensorop_moments(const Tile* tile) {
    with_walker(*tile, [](const auto& walker) { walker.moments(); });
}

EXPORT void tensorop_normalise(const Tile* tile) {
    with_walker(*tile, [](const auto& walker) { walker.normalise(); });
}

EXPORT void tensorop_gradient_sums(const Tile* tile) {
    with_walker(*tile, [](const auto& walker) { walker.gradient_sums(); });
}

EXPORT void tensorop_backward(const Tile* tile) {
    with_walker(*tile, [](const auto& walker) { walker.backward(); });
}

EXPORT void tensorop_power_sums(int64_t dtype, const void* x, int64_t before, int64_t reduced,
                                int64_t after, int64_t block_stride, int64_t row_stride, double p,
                                double* totals, double* scales) {
    with_type(dtype, [&](auto element) {
        using T = decltype(element);
        Norms<T> norms{(const T*)x, before, reduced, after, block_stride, row_stride};
        norms.power_sums(p, totals, scales);
    });
}

EXPORT void tensorop_softmax(const LinesJob* job) {
    with_type(job->dtype, [&](auto element) { softmax_lines<decltype(element)>(*job); });
}

EXPORT void tensorop_softmax_backward(const LinesJob* job) {
    with_type(job->dtype, [&](auto element) { softmax_backward_lines<decltype(element)>(*job); });
}

EXPORT void tensorop_normalize(const LinesJob* job) {
    with_type(job->dtype, [&](auto element) { normalize_lines<decltype(element)>(*job); });
}

EXPORT void tensorop_convert(int64_t dtype, const void* source, int64_t target_dtype, void* target,
                             int64_t n) {
    with_type(dtype, [&](auto from) {
        with_type(target_dtype, [&](auto to) {
            each(0, n, [&](int64_t i, auto span) INLINED {
                store((decltype(to)*)target + i, load((const decltype(from)*)source + i, span),
                      span);
            });
        });
    });
}

// Whether this thread has overflowed since the last call.
EXPORT int tensorop_take_overflow() {
    if (!std::fetestexcept(FE_OVERFLOW)) return 0;
    std::feclearexcept(FE_OVERFLOW);
    return 1;
}

// Whether every finite non-zero magnitude lies from 1 / limit to limit.
EXPORT int tensorop_is_ordinary(const double* values, int64_t n, double limit) {
    int64_t outside = 0;
    for (int64_t i = 0; i < n; i++) {
        double m = std::fabs(values[i]);
        outside |= ((m < 1 / limit) & (m > 0)) | ((m > limit) & (m < INFINITY));
    }
    return !outside;
}
