// Normalisations where the channels come last, so that units interleave: NHWC groupnorm.
//
// A sample is a matrix of pixels by channels. Sums run down its columns and are then folded into
// groups; each group's coefficients are spread over its channels before the result is written.
#pragma once

#include "units.h"

namespace {

template <class T> class Interleaved {
  public:
    explicit Interleaved(const Tile& tile)
        : t(tile), width(t.groups * t.channels), length(t.pixels * width) {}

    void moments() const {
        for (int64_t sample = 0; sample < t.samples; sample++) {
            measure(sample, [&](int64_t group, Moments m) {
                record_moments(t, sample * t.groups + group, m);
            });
        }
    }

    void normalise() const {
        const double *shifts = row(SHIFT), *gains = row(FIRST), *intercepts = row(SECOND);
        for (int64_t sample = 0; sample < t.samples; sample++) {
            find_frames(sample);
            for (int64_t c = 0; c < width; c++) {
                Frame f = frame_at(c);
                double weight = t.weight ? t.weight[c] : 1;
                row(FIRST)[c] = f.gain * weight;
                row(SECOND)[c] = f.intercept() * weight + (t.bias ? t.bias[c] : 0);
            }
            const T* x = (const T*)t.x;
            write(sample, [&](int64_t i, int64_t c, auto span) INLINED {
                prefetch(x + i, AHEAD);
                Vec distance = load(x + i, span) - load(shifts + c, span);
                return fused(distance, load(gains + c, span), load(intercepts + c, span));
            });
        }
    }

    void gradient_sums() const {
        for (int64_t sample = 0; sample < t.samples; sample++) {
            find_frames(sample);
            sum_channel_gradients(sample);
            for (int64_t group = 0, unit = sample * t.groups; group < t.groups; group++, unit++) {
                Sums<2> sums = fold_gradients(group);
                t.sum_g[unit] = sums.of[0];
                t.sum_gh[unit] = sums.of[1];
            }
        }
    }

    void backward() const {
        const double *shifts = row(SHIFT), *gains = row(GAIN), *weights = t.weight;
        const double *levels = row(FIRST), *tilts = row(SECOND);
        const T *x = (const T*)t.x, *dy = (const T*)t.dy;
        for (int64_t sample = 0; sample < t.samples; sample++) {
            find_frames(sample);
            if (!t.sum_g) sum_channel_gradients(sample);
            for (int64_t group = 0, unit = sample * t.groups; group < t.groups; group++, unit++) {
                Sums<2> sums =
                    t.sum_g ? Sums<2>{{t.sum_g[unit], t.sum_gh[unit]}} : fold_gradients(group);
                Slope s = slope_of(t, frame_at(group * t.channels), sums.of[0], sums.of[1]);
                spread(FIRST, group, s.level);
                spread(SECOND, group, s.tilt);
            }
            write(sample, [&](int64_t i, int64_t c, auto span) INLINED {
                prefetch(x + i, AHEAD);
                prefetch(dy + i, AHEAD);
                return input_gradient(load(x + i, span), load(dy + i, span),
                                      weights ? load(weights + c, span) : splat(1),
                                      load(shifts + c, span), load(gains + c, span),
                                      load(levels + c, span), load(tilts + c, span));
            });
        }
    }

  private:
    // Rows of scratch, with a value a channel. FIRST and SECOND hold sums, then coefficients.
    enum Row { SHIFT = LOST_ROWS, OFFSET, GAIN, FIRST, SECOND };
    static constexpr int64_t AHEAD = 4096 / sizeof(T);

    const Tile t;
    const int64_t width, length;

    INLINE double* row(Row which) const { return t.scratch + which * width; }
    INLINE Frame frame_at(int64_t c) const { return {row(SHIFT)[c], row(OFFSET)[c], row(GAIN)[c]}; }

    INLINE void spread(Row which, int64_t group, double value) const {
        for (int64_t c = 0; c < t.channels; c++) row(which)[group * t.channels + c] = value;
    }

    void find_frames(int64_t sample) const {
        auto keep = [&](int64_t group, Frame f) {
            spread(SHIFT, group, f.shift);
            spread(OFFSET, group, f.offset);
            spread(GAIN, group, f.gain);
        };
        const int64_t first = sample * t.groups;
        if (t.gain) {
            for (int64_t group = 0; group < t.groups; group++) keep(group, given_frame(t, first + group));
        } else {
            measure(sample, [&](int64_t group, Moments m) {
                keep(group, frame_of<T>(t, first + group, m));
            });
        }
    }

    template <class F> void measure(int64_t sample, F found) const {
        memset(row(SHIFT), 0, width * sizeof(double));
        for (int tries = 1;; tries++) {
            sum_channel_moments(sample);
            bool again = false;
            for (int64_t group = 0; group < t.groups && tries < MAX_TRIES; group++) {
                Moments m = fold_moments(group);
                if (m.cancelled) spread(SHIFT, group, m.shift);
                again |= m.cancelled;
            }
            if (!again) break;
        }
        for (int64_t group = 0; group < t.groups; group++) found(group, fold_moments(group));
    }

    void sum_channel_moments(int64_t sample) const {
        const T* x = (const T*)t.x + sample * length;
        const int64_t stride = width;
        sum_columns<2>(t.pixels, width, {row(FIRST), row(SECOND)}, [&](int64_t c, auto span) INLINED {
            Vec centre = load(row(SHIFT) + c, span);
            return [=](int64_t pixel, Vec* sums) INLINED {
                prefetch(x + pixel * stride + c, ROWS_AT_ONCE * stride);
                Vec distance = load(x + pixel * stride + c, span) - centre;
                sums[0] += distance;
                sums[1] = fused(distance, distance, sums[1]);
            };
        });
    }

    Moments fold_moments(int64_t group) const {
        const int64_t first = group * t.channels;
        Total sum, squares;
        for (int64_t c = first; c < first + t.channels; c++) {
            sum.add(row(FIRST)[c]);
            squares.add(row(SECOND)[c]);
        }
        if (!t.centred) return {0, 0, squares.value(), false};
        return moments_from(row(SHIFT)[first], sum.value(), squares.value(), t.pixels * t.channels);
    }

    void sum_channel_gradients(int64_t sample) const {
        const T *x = (const T*)t.x + sample * length, *dy = (const T*)t.dy + sample * length;
        const int64_t stride = width;
        sum_columns<2>(t.pixels, width, {row(FIRST), row(SECOND)}, [&](int64_t c, auto span) INLINED {
            Vec shift = load(row(SHIFT) + c, span);
            return [=](int64_t pixel, Vec* sums) INLINED {
                int64_t i = pixel * stride + c;
                prefetch(x + i, ROWS_AT_ONCE * stride);
                prefetch(dy + i, ROWS_AT_ONCE * stride);
                Vec upstream = load(dy + i, span);
                sums[0] += upstream;
                sums[1] = fused(upstream, load(x + i, span) - shift, sums[1]);
            };
        });
    }

    Sums<2> fold_gradients(int64_t group) const {
        GradientSums total;
        for (int64_t c = group * t.channels; c < (group + 1) * t.channels; c++) {
            total.add_channel(t, c, frame_at(c), row(FIRST)[c], row(SECOND)[c]);
        }
        return {{total.g.value(), total.gh.value()}};
    }

    // value(i, channel, span) gives the result at element i of the tile.
    template <class F> INLINE void write(int64_t sample, F value) const {
        for (int64_t start = sample * length; start < (sample + 1) * length; start += width) {
            fill((T*)t.out + start, width, t.streaming, [&](int64_t c, auto span) INLINED {
                return value(start + c, c, span);
            });
        }
    }
};

}  // namespace
