// The C functions that each family's kernels/cpu.py calls. Each takes a struct of 8-byte fields,
// so that a program can hold any of them. Each instruction set's file includes this last.
#pragma once

#include <cfenv>

#include "formulas.h"
#include "interleaved.h"
#include "normalize.h"
#include "norms.h"
#include "runs.h"
#include "softmax.h"
#include "steps.h"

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

EXPORT void tensorop_power_sums(const PowersJob* job) {
    with_type(job->dtype, [j = *job](auto element) {
        using T = decltype(element);
        Norms<T> norms{(const T*)j.x, j.before, j.reduced, j.after, j.block_stride, j.row_stride};
        norms.power_sums(j.p, j.totals, j.scales);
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

EXPORT void tensorop_convert(const Conversion* c) {
    const bool notes = c->overflowed && !std::fetestexcept(FE_OVERFLOW);
    with_type(c->dtype, [&](auto from) {
        with_type(c->target_dtype, [&](auto to) {
            convert((const decltype(from)*)c->source, (decltype(to)*)c->target, c->n);
        });
    });
    if (notes && std::fetestexcept(FE_OVERFLOW)) {
        __atomic_store_n(c->overflowed, true, __ATOMIC_RELAXED);
        std::feclearexcept(FE_OVERFLOW);
    }
}

EXPORT void tensorop_copy(const Copy* job) { copy(*job); }

EXPORT void tensorop_compute(const Elementwise* job) { compute(*job); }

EXPORT int tensorop_is_ordinary(const Range* range) { return is_ordinary(*range); }

// For a program, which stops at an overflow and leaves the job to the workers.
EXPORT void tensorop_require_ordinary(const Range* range) {
    if (!is_ordinary(*range)) std::feraiseexcept(FE_OVERFLOW);
}

// Whether this thread has overflowed since the last call.
EXPORT int tensorop_take_overflow() {
    if (!std::fetestexcept(FE_OVERFLOW)) return 0;
    std::feclearexcept(FE_OVERFLOW);
    return 1;
}
