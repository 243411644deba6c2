// Normalisations where each unit is one contiguous run: layernorm, rmsnorm and NCHW groupnorm.
//
// Units go in batches that fit the cache: measure them all, then write them all while the next
// batch is prefetched. Short units then overlap their square roots, and reads overlap writes.
#pragma once

#include "units.h"

namespace {

template <class T> class Runs {
  public:
    explicit Runs(const Tile& tile)
        : t(tile),
          length(t.channels * t.plane),
          units(t.samples * t.groups),
          batch(smaller(MAX_BATCH, 1 + BATCH_BYTES / (length * sizeof(T)))) {}

    void moments() const {
        for (int64_t unit = 0; unit < units; unit++) record_moments(t, unit, measure(unit));
    }

    void normalise() const {
        for (int64_t first = 0; first < units; first += batch) {
            int64_t count = smaller(batch, units - first);
            Frame frames[MAX_BATCH];
            find_frames(first, count, frames);
            for (int64_t i = 0; i < count; i++) write_y(first + i, frames[i]);
        }
    }

    void gradient_sums() const {
        for (int64_t unit = 0; unit < units; unit++) {
            Sums<2> sums = sum_gradients(unit, given_frame(t, unit));
            t.sum_g[unit] = sums.of[0];
            t.sum_gh[unit] = sums.of[1];
        }
    }

    void backward() const {
        for (int64_t first = 0; first < units; first += batch) {
            int64_t count = smaller(batch, units - first);
            Frame frames[MAX_BATCH];
            Slope slopes[MAX_BATCH];
            find_frames(first, count, frames);
            for (int64_t i = 0, unit = first; i < count; i++, unit++) {
                Sums<2> sums = t.sum_g ? Sums<2>{{t.sum_g[unit], t.sum_gh[unit]}}
                                       : sum_gradients(unit, frames[i]);
                slopes[i] = slope_of(t, frames[i], sums.of[0], sums.of[1]);
            }
            for (int64_t i = 0; i < count; i++) write_dx(first + i, slopes[i]);
        }
    }

  private:
    static constexpr int64_t MAX_BATCH = 16, BATCH_BYTES = 4096;

    const Tile t;
    const int64_t length, units, batch;

    INLINE const T* x_of(int64_t unit) const { return (const T*)t.x + unit * length; }
    INLINE const T* dy_of(int64_t unit) const { return (const T*)t.dy + unit * length; }
    INLINE T* out_of(int64_t unit) const { return (T*)t.out + unit * length; }
    INLINE int64_t first_channel(int64_t unit) const {
        return t.groups == 1 ? 0 : unit % t.groups * t.channels;
    }

    INLINE void find_frames(int64_t first, int64_t count, Frame* frames) const {
        if (t.gain) {
            for (int64_t i = 0; i < count; i++) frames[i] = given_frame(t, first + i);
            return;
        }
        Moments moments[MAX_BATCH];
        for (int64_t i = 0; i < count; i++) moments[i] = measure(first + i);
        for (int64_t i = 0; i < count; i++) frames[i] = frame_of<T>(t, first + i, moments[i]);
    }

    INLINE Moments measure(int64_t unit) const {
        const T* x = x_of(unit);
        if (!t.centred) {
            Sums<1> squares = sum_run<1>(length, [&](int64_t i, auto span, Vec* sums) INLINED {
                Vec value = load(x + i, span);
                sums[0] = fused(value, value, sums[0]);
            });
            return {0, 0, squares.of[0], false};
        }
        Moments m = measure_about(0, [&](int64_t i, auto span) INLINED { return load(x + i, span); });
        return m.cancelled ? measure_again(x, m) : m;
    }

    Moments measure_again(const T* x, Moments m) const {
        for (int tries = 1; m.cancelled && tries < MAX_TRIES; tries++) {
            Vec centre = splat(m.shift);
            m = measure_about(m.shift, [&](int64_t i, auto span) INLINED {
                return within(load(x + i, span) - centre, span);
            });
        }
        return m;
    }

    template <class F> INLINE Moments measure_about(double centre, F distance_at) const {
        Sums<2> found = sum_run<2>(length, [&](int64_t i, auto span, Vec* sums) INLINED {
            Vec distance = distance_at(i, span);
            sums[0] += distance;
            sums[1] = fused(distance, distance, sums[1]);
        });
        return moments_from(centre, found.of[0], found.of[1], length);
    }

    INLINE void write_y(int64_t unit, Frame f) const {
        const T* x = x_of(unit);
        const int64_t channel = first_channel(unit), ahead = batch * length;
        const double* weight = t.weight ? t.weight + channel : nullptr;
        const double* bias = t.bias ? t.bias + channel : nullptr;
        Vec shift = splat(f.shift), gain = splat(f.gain), intercept = splat(f.intercept());
        if (t.plane == 1) {
            fill(out_of(unit), length, t.streaming, [&](int64_t i, auto span) INLINED {
                prefetch(x + i, ahead);
                Vec h = fused(load(x + i, span) - shift, gain, intercept);
                if (weight && bias) return fused(h, load(weight + i, span), load(bias + i, span));
                return weight ? h * load(weight + i, span) : bias ? h + load(bias + i, span) : h;
            });
            return;
        }
        for (int64_t c = 0; c < t.channels; c++, x += t.plane) {
            double scale = weight ? weight[c] : 1;
            gain = splat(f.gain * scale);
            intercept = splat(f.intercept() * scale + (bias ? bias[c] : 0));
            fill(out_of(unit) + c * t.plane, t.plane, t.streaming, [&](int64_t i, auto span) INLINED {
                prefetch(x + i, ahead);
                return fused(load(x + i, span) - shift, gain, intercept);
            });
        }
    }

    INLINE Sums<2> sum_gradients(int64_t unit, Frame f) const {
        return t.plane == 1 ? sum_row_gradients(unit, f) : sum_plane_gradients(unit, f);
    }

    INLINE Sums<2> sum_row_gradients(int64_t unit, Frame f) const {
        const T *x = x_of(unit), *dy = dy_of(unit);
        const int64_t channel = first_channel(unit), width = t.groups * t.channels;
        const double* weights = t.weight;
        double *dweight = t.dweight, *dbias = t.dbias, *lost = t.scratch;
        Vec shift = splat(f.shift), gain = splat(f.gain), intercept = splat(f.intercept());
        return sum_run<2>(length, [&](int64_t i, auto span, Vec* sums) INLINED {
            int64_t c = channel + i;
            Vec upstream = load(dy + i, span), weight = weights ? load(weights + c, span) : splat(1);
            Vec h = fused(load(x + i, span) - shift, gain, intercept);
            Vec product = within(upstream * h, span);
            sums[0] = fused(upstream, weight, sums[0]);
            sums[1] = fused(product, weight, sums[1]);
            if (dweight) accumulate(dweight + c, lost + c, product, span);
            if (dbias) accumulate(dbias + c, lost + width + c, upstream, span);
        });
    }

    // Float64 has digits to spare for the rows of a tile of any narrower type.
    template <class Span>
    static INLINE void accumulate(double* sums, double* lost, Vec terms, Span span) {
        if constexpr (std::is_same_v<T, double>) {
            add_exactly(sums, lost, terms, span);
        } else {
            store(sums, load(sums, span) + terms, span);
        }
    }

    Sums<2> sum_plane_gradients(int64_t unit, Frame f) const {
        const T *x = x_of(unit), *dy = dy_of(unit);
        const int64_t channel = first_channel(unit);
        Vec shift = splat(f.shift);
        GradientSums total;
        for (int64_t c = 0; c < t.channels; c++, x += t.plane, dy += t.plane) {
            Sums<2> found = sum_run<2>(t.plane, [&](int64_t i, auto span, Vec* sums) INLINED {
                Vec upstream = load(dy + i, span);
                sums[0] += upstream;
                sums[1] = fused(upstream, within(load(x + i, span) - shift, span), sums[1]);
            });
            total.add_channel(t, channel + c, f, found.of[0], found.of[1]);
        }
        return {{total.g.value(), total.gh.value()}};
    }

    INLINE void write_dx(int64_t unit, Slope s) const {
        const T *x = x_of(unit), *dy = dy_of(unit);
        const double* weights = t.weight ? t.weight + first_channel(unit) : nullptr;
        const int64_t ahead = batch * length;
        Vec shift = splat(s.shift), gain = splat(s.gain), level = splat(s.level), tilt = splat(s.tilt);
        auto write = [&](int64_t start, int64_t n, auto weight_at) INLINED {
            fill(out_of(unit) + start, n, t.streaming, [&](int64_t at, auto span) INLINED {
                int64_t i = start + at;
                prefetch(x + i, ahead);
                prefetch(dy + i, ahead);
                Vec value = load(x + i, span), upstream = load(dy + i, span);
                return input_gradient(value, upstream, weight_at(i, span), shift, gain, level, tilt);
            });
        };
        if (weights && t.plane == 1) {
            return write(0, length, [&](int64_t i, auto span) INLINED { return load(weights + i, span); });
        }
        const int64_t piece = weights ? t.plane : length;
        for (int64_t c = 0; c * piece < length; c++) {
            Vec weight = splat(weights ? weights[c] : 1);
            write(c * piece, piece, [&](int64_t, auto) INLINED { return weight; });
        }
    }
};

}  // namespace
