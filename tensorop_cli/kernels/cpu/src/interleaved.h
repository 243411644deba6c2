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
                keep_line(c, Line::of(f.shift, gains[c], intercepts[c]));
            }
            for_pixels(sample, [&](int64_t start) INLINED {
                const T* x = (const T*)t.x + start;
                auto exact = [=](int64_t c, auto span) INLINED {
                    prefetch(x + c);
                    Vec distance = load(x + c, span) - load(shifts + c, span);
                    return fused(distance, load(gains + c, span), load(intercepts + c, span));
                };
                auto estimate = [=, at = singles()](int64_t c, auto span) INLINED {
                    prefetch(x + c);
                    return estimate_sum(load_singles(x + c, span) - at(LINE_SHIFT, c, span),
                                        at(LINE_GAIN, c, span), at(LINE_INTERCEPT, c, span),
                                        at(FLOOR, c, span));
                };
                fill((T*)t.out + start, width, t.streaming, exact, estimate);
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
        for (int64_t sample = 0; sample < t.samples; sample++) {
            find_frames(sample);
            if (!t.sum_g) sum_channel_gradients(sample);
            for (int64_t group = 0, unit = sample * t.groups; group < t.groups; group++, unit++) {
                Sums<2> sums =
                    t.sum_g ? Sums<2>{{t.sum_g[unit], t.sum_gh[unit]}} : fold_gradients(group);
                Slope s = slope_of(t, frame_at(group * t.channels), sums.of[0], sums.of[1]);
                set_group(FIRST, group, s.level);
                set_group(SECOND, group, s.tilt);
                for (int64_t c = group * t.channels; IS_HALF<T> && c < (group + 1) * t.channels;
                     c++) {
                    keep_line(c, s.rest());
                    t.singles[SCALE * width + c] = single(s.gain * (weights ? weights[c] : 1));
                }
            }
            for_pixels(sample, [&](int64_t start) INLINED {
                const T *x = (const T*)t.x + start, *dy = (const T*)t.dy + start;
                auto exact = [=](int64_t c, auto span) INLINED {
                    prefetch(x + c);
                    prefetch(dy + c);
                    return input_gradient(load(x + c, span), load(dy + c, span),
                                          weights ? load(weights + c, span) : splat(1),
                                          load(shifts + c, span), load(gains + c, span),
                                          load(levels + c, span), load(tilts + c, span));
                };
                auto estimate = [=, at = singles()](int64_t c, auto span) INLINED {
                    prefetch(x + c);
                    prefetch(dy + c);
                    return estimate_gradient(load_singles(dy + c, span), at(SCALE, c, span),
                                             load_singles(x + c, span) - at(LINE_SHIFT, c, span),
                                             at(LINE_GAIN, c, span), at(LINE_INTERCEPT, c, span),
                                             at(FLOOR, c, span));
                };
                fill((T*)t.out + start, width, t.streaming, exact, estimate);
            });
        }
    }

  private:
    // Rows of scratch, with a value a channel. FIRST and SECOND hold sums, then coefficients.
    enum Row { SHIFT = LOST_ROWS, OFFSET, GAIN, FIRST, SECOND };
    enum Singles { LINE_SHIFT, LINE_GAIN, LINE_INTERCEPT, FLOOR, SCALE };

    const Tile t;
    const int64_t width, length;

    INLINE double* row(Row which) const { return t.scratch + which * width; }
    INLINE Frame frame_at(int64_t c) const { return {row(SHIFT)[c], row(OFFSET)[c], row(GAIN)[c]}; }

    INLINE auto singles() const {
        return [singles = t.singles, width = width](Singles row, int64_t c, auto span)
                   INLINED { return load_singles(singles + row * width + c, span); };
    }

    INLINE void keep_line(int64_t c, Line line) const {
        if (!IS_HALF<T>) return;
        t.singles[LINE_SHIFT * width + c] = line.shift;
        t.singles[LINE_GAIN * width + c] = line.gain;
        t.singles[LINE_INTERCEPT * width + c] = line.intercept;
        t.singles[FLOOR * width + c] = cancellation_floor(line.intercept);
    }

    INLINE void set_group(Row which, int64_t group, double value) const {
        for (int64_t c = 0; c < t.channels; c++) row(which)[group * t.channels + c] = value;
    }

    void find_frames(int64_t sample) const {
        auto keep = [&](int64_t group, Frame f) {
            set_group(SHIFT, group, f.shift);
            set_group(OFFSET, group, f.offset);
            set_group(GAIN, group, f.gain);
        };
        const int64_t first = sample * t.groups;
        if (t.gain) {
            for (int64_t group = 0; group < t.groups; group++)
                keep(group, given_frame(t, first + group));
        } else {
            measure(sample, [&](int64_t group, Moments m) {
                keep(group, frame_of<T>(t, first + group, m));
            });
        }
    }

    template <class F> void measure(int64_t sample, F found) const {
        memset(row(SHIFT), 0, width * sizeof(double));
        for (int tries = 1;; tries++) {
            if (tries == 1) {
                sum_channel_moments(sample, [](Vec x, Vec) INLINED { return x; });
            } else {
                sum_channel_moments(sample, [](Vec x, Vec centre) INLINED { return x - centre; });
            }
            bool again = false;
            for (int64_t group = 0; group < t.groups && tries < MAX_TRIES; group++) {
                Moments m = fold_moments(group);
                if (m.cancelled) set_group(SHIFT, group, m.shift);
                again |= m.cancelled;
            }
            if (!again) break;
        }
        for (int64_t group = 0; group < t.groups; group++) found(group, fold_moments(group));
    }

    template <class F> INLINE void sum_channels(F for_channels) const {
        sum_columns<T, 2>(t.pixels, width, width, {row(FIRST), row(SECOND)}, for_channels);
    }

    template <class F> void sum_channel_moments(int64_t sample, F distance_of) const {
        const T* x = (const T*)t.x + sample * length;
        sum_channels([&](int64_t c, auto span) INLINED {
            Vec centre = load(row(SHIFT) + c, span);
            return [=](int64_t i, int64_t later, Vec* sums) INLINED {
                prefetch(x, later);
                Vec distance = distance_of(load(x + i, span), centre);
                sums[0] = added(distance, sums[0]);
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
        sum_channels([&](int64_t c, auto span) INLINED {
            Vec shift = load(row(SHIFT) + c, span);
            return [=](int64_t i, int64_t later, Vec* sums) INLINED {
                prefetch(x, later);
                prefetch(dy, later);
                Vec upstream = load(dy + i, span);
                sums[0] = added(upstream, sums[0]);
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

    template <class F> INLINE void for_pixels(int64_t sample, F f) const {
        for (int64_t start = sample * length; start < (sample + 1) * length; start += width)
            f(start);
    }
};

}  // namespace
