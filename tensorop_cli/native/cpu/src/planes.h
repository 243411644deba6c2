// The loops over one contiguous run of a tile, which both walkers share.
#pragma once

#include "addends.h"

namespace {

// The sums of the distances and of their squares.
template <class F> INLINE Sums<2> sum_distances(int64_t n, F distance_at) {
    return sum_run<2>(n, [&](int64_t i, auto span, Vec* sums) INLINED {
        Vec distance = distance_at(i, span);
        sums[0] = added(distance, sums[0]);
        sums[1] = fused(distance, distance, sums[1]);
    });
}

// The sums of dy and of dy * (x - shift), over one plane. Inlined, GCC 12 keeps one on the stack.
template <class T>
NOINLINE Sums<2> sum_plane_gradients(const Tile& t, int64_t start, double centre) {
    const T *x = (const T*)t.x + start, *dy = (const T*)t.dy + start;
    const Vec shift = splat(centre);
    return sum_run<2>(t.plane, [&](int64_t i, auto span, Vec* sums) INLINED {
        prefetch(x + i);
        prefetch(dy + i);
        Vec upstream = load(dy + i, span);
        sums[0] = added(upstream, sums[0]);
        sums[1] = fused(upstream, within(load(x + i, span) - shift, span), sums[1]);
    });
}

// y = (x - shift) * gain + intercept, over one plane. `line` is the same in float32.
template <class T>
INLINE void write_plane(const Tile& t, int64_t start, int64_t ahead, double shift, double gain,
                        double intercept, Line line) {
    const T* x = (const T*)t.x + start;
    auto exact = [=](int64_t i, auto span) INLINED {
        prefetch(x + i, ahead);
        return fused(load(x + i, span) - splat(shift), splat(gain), splat(intercept));
    };
    auto estimate = [=](int64_t i, auto span) INLINED {
        prefetch(x + i, ahead);
        return estimate_sum(load_singles(x + i, span) - line.shift, spread(line.gain),
                            spread(line.intercept), spread(cancellation_floor<T>(line.intercept)));
    };
    fill((T*)t.out + start, t.plane, t.streaming, exact, estimate);
}

// `rest` is that of the slope, and scale_at gives the weight times the gain, in float32.
template <class T, bool ADDED, class Weight, class Scale>
INLINE void write_dx_run(const Tile& t, int64_t start, int64_t n, int64_t ahead, Slope s, Line rest,
                         Weight weight_at, Scale scale_at) {
    const Addends<T, ADDED> x(t, start);
    const T *dy = (const T*)t.dy + start, *dsum = t.dsum ? (const T*)t.dsum + start : nullptr;
    const bool exactly = is_far_from_zero(s.shift, s.gain);
    auto exact = [=](int64_t i, auto span) INLINED {
        x.fetch(i, ahead);
        prefetch(dy + i, ahead);
        Vec dx = input_gradient(x.minus(splat(s.shift), exactly, i, span), load(dy + i, span),
                                weight_at(i, span), splat(s.gain), splat(s.level), splat(s.tilt));
        if (!dsum) return dx;
        prefetch(dsum + i);
        return dx + load(dsum + i, span);
    };
    const float least = cancellation_floor<T>(rest.intercept) + x.sum_floor(rest);
    auto estimate = [=](int64_t i, auto span) INLINED {
        x.fetch(i, ahead);
        prefetch(dy + i, ahead);
        Floats level = spread(rest.intercept), floor = spread(least);
        if (dsum) {
            prefetch(dsum + i);
            const Floats more = load_singles(dsum + i, span);
            level += more;
            floor = fused(magnitude(more), spread(CANCELLATION<T>), floor);
        }
        return estimate_gradient<T>(load_singles(dy + i, span), scale_at(i, span),
                                 x.minus(rest.shift, i, span), spread(rest.gain), level, floor);
    };
    fill((T*)t.out + start, n, t.streaming, exact, estimate);
}

// The same with one weight throughout.
template <class T, bool ADDED = false>
INLINE void write_dx_plane(const Tile& t, int64_t start, int64_t n, int64_t ahead, Slope s,
                           Line rest, double weight, float scale) {
    write_dx_run<T, ADDED>(
        t, start, n, ahead, s, rest, [=](int64_t, auto) INLINED { return splat(weight); },
        [=](int64_t, auto) INLINED { return spread(scale); });
}

}  // namespace
