// Normalisations whose units interleave: NHWC groupnorm, and batchnorm in both formats.
//
// A sample is a matrix of pixels by channels. Sums run down its columns and are then folded into
// groups; each group's coefficients are spread over its channels before the result is written.
// In NCHW batchnorm each element of that matrix is a whole plane.
#pragma once

#include <initializer_list>

#include "planes.h"

namespace {

template <class T> class Interleaved {
  public:
    explicit Interleaved(const Tile& tile)
        : t(tile),
          width(t.groups * t.channels),
          length(t.pixels * width * t.plane),
          ahead(t.samples > 1 ? ahead_of_write<T>(length) : AHEAD<T>) {}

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
            if (t.plane == 1) {
                write_columns(sample * length, width, ahead, t.scratch, t.singles, width);
            } else if (t.plane < SMALL_PLANE && t.pixels >= DEEP_BAND) {
                write_small_planes(sample);
            } else {
                for_planes(sample, [&](int64_t start, int64_t c) INLINED {
                    write_plane<T>(t, start, AHEAD<T>, shifts[c], gains[c], intercepts[c],
                                   line_at(c));
                });
            }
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
            for_planes(sample, [&](int64_t start, int64_t c) INLINED {
                write_dx_plane<T>(t, start, t.plane, AHEAD<T>,
                                  {shifts[c], gains[c], levels[c], tilts[c]}, line_at(c),
                                  weights ? weights[c] : 1,
                                  IS_HALF<T> ? t.singles[SCALE * width + c] : 0);
            });
            for_pixels(sample, [&](int64_t start) INLINED {
                const T *x = (const T*)t.x + start, *dy = (const T*)t.dy + start;
                auto exact = [=, ahead = ahead](int64_t c, auto span) INLINED {
                    prefetch(x + c, ahead);
                    prefetch(dy + c, ahead);
                    return input_gradient(load(x + c, span) - load(shifts + c, span),
                                          load(dy + c, span),
                                          weights ? load(weights + c, span) : splat(1),
                                          load(gains + c, span), load(levels + c, span),
                                          load(tilts + c, span));
                };
                auto estimate = [=, ahead = ahead, at = singles()](int64_t c, auto span) INLINED {
                    prefetch(x + c, ahead);
                    prefetch(dy + c, ahead);
                    return estimate_gradient<T>(load_singles(dy + c, span), at(SCALE, c, span),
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
    enum Row { SHIFT = LOST_ROWS, OFFSET, GAIN, FIRST, SECOND, FIRST_LOST, SECOND_LOST };
    enum Singles { LINE_SHIFT, LINE_GAIN, LINE_INTERCEPT, FLOOR, SCALE };
    static constexpr int64_t SMALL_PLANE = 256, SPREAD_COLUMNS = 1024, PIXELS_AHEAD = 4;

    const Tile t;
    const int64_t width, length, ahead;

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
        t.singles[FLOOR * width + c] = cancellation_floor<T>(line.intercept);
    }

    INLINE Line line_at(int64_t c) const {
        if (!IS_HALF<T>) return {};
        const float* at = t.singles + c;
        return {at[LINE_SHIFT * width], at[LINE_GAIN * width], at[LINE_INTERCEPT * width]};
    }

    INLINE void set_group(Row which, int64_t group, double value) const {
        for (int64_t c = 0; c < t.channels; c++) row(which)[group * t.channels + c] = value;
    }

    // Writes n columns of every pixel. `doubles` and `singles` have a value for each column, in
    // rows that lie `pitch` apart.
    void write_columns(int64_t first, int64_t n, int64_t ahead, const double* doubles,
                       const float* singles, int64_t pitch) const {
        const int64_t stride = width * t.plane;
        for (int64_t start = first; start < first + length; start += stride) {
            const T* x = (const T*)t.x + start;
            auto exact = [=](int64_t c, auto span) INLINED {
                prefetch(x + c, ahead);
                auto at = [=](Row row) INLINED { return load(doubles + row * pitch + c, span); };
                return fused(load(x + c, span) - at(SHIFT), at(FIRST), at(SECOND));
            };
            auto estimate = [=](int64_t c, auto span) INLINED {
                prefetch(x + c, ahead);
                auto at = [=](Singles row)
                              INLINED { return load_singles(singles + row * pitch + c, span); };
                return estimate_sum(load_singles(x + c, span) - at(LINE_SHIFT), at(LINE_GAIN),
                                    at(LINE_INTERCEPT), at(FLOOR));
            };
            fill((T*)t.out + start, n, t.streaming, exact, estimate);
        }
    }

    // A loop for each small plane would be mostly its start and its partial last vector. So the
    // coefficients are repeated over their planes, some columns at a time.
    void write_small_planes(int64_t sample) const {
        alignas(CACHE_LINE) double doubles[(SECOND + 1) * SPREAD_COLUMNS];
        alignas(CACHE_LINE) float singles[(FLOOR + 1) * SPREAD_COLUMNS];
        const int64_t columns = width * t.plane;
        for (int64_t left = 0; left < columns; left += SPREAD_COLUMNS) {
            const int64_t n = smaller(SPREAD_COLUMNS, columns - left);
            auto repeat = [&](const auto* of_channels, auto* of_columns) {
                for (int64_t c = left / t.plane, i = 0; i < n; c++) {
                    const int64_t end = smaller(n, (c + 1) * t.plane - left);
                    for (const auto value = of_channels[c]; i < end; i++) of_columns[i] = value;
                }
            };
            for (Row r : {SHIFT, FIRST, SECOND}) repeat(row(r), doubles + r * SPREAD_COLUMNS);
            for (int r = 0; IS_HALF<T> && r <= FLOOR; r++) {
                repeat(t.singles + r * width, singles + r * SPREAD_COLUMNS);
            }
            write_columns(sample * length + left, n, PIXELS_AHEAD * columns, doubles, singles,
                          SPREAD_COLUMNS);
        }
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

    // The same where sums_of(start, channel) gives the two sums of one plane.
    template <class F> INLINE void sum_planes(int64_t sample, F sums_of) const {
        double *totals = row(FIRST), *lost = row(FIRST_LOST);
        memset(totals, 0, 4 * width * sizeof(double));
        for_planes(sample, [&](int64_t start, int64_t c) INLINED {
            const Sums<2> sums = sums_of(start, c);
            add_exactly(totals[c], lost[c], sums.of[0]);
            add_exactly(totals[width + c], lost[width + c], sums.of[1]);
        });
        for (int64_t c = 0; c < 2 * width; c++) totals[c] = restored(totals[c], lost[c]);
    }

    template <class F> void sum_channel_moments(int64_t sample, F distance_of) const {
        if (t.plane > 1) {
            return sum_planes(sample, [&](int64_t start, int64_t c) INLINED {
                const T* x = (const T*)t.x + start;
                const Vec centre = splat(row(SHIFT)[c]);
                return sum_distances(t.plane, [&](int64_t i, auto span) INLINED {
                    prefetch(x + i);
                    return within(distance_of(load(x + i, span), centre), span);
                });
            });
        }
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
        return moments_from(row(SHIFT)[first], sum.value(), squares.value(), length / t.groups);
    }

    void sum_channel_gradients(int64_t sample) const {
        if (t.plane > 1) {
            return sum_planes(sample, [&](int64_t start, int64_t c) INLINED {
                return sum_plane_gradients<T>(t, start, row(SHIFT)[c]);
            });
        }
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

    // Of these two walks, only the one that suits the tile does anything.
    template <class F> INLINE void for_planes(int64_t sample, F f) const {
        if (t.plane == 1) return;
        for (int64_t start = sample * length; start < (sample + 1) * length;) {
            for (int64_t c = 0; c < width; c++, start += t.plane) f(start, c);
        }
    }

    template <class F> INLINE void for_pixels(int64_t sample, F f) const {
        if (t.plane > 1) return;
        for (int64_t start = sample * length; start < (sample + 1) * length; start += width)
            f(start);
    }
};

}  // namespace
