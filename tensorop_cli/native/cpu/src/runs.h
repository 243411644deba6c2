// Normalisations where each unit is one contiguous run: layernorm, rmsnorm and NCHW groupnorm.
//
// Units go in batches that fit the cache: measure them all, then write them all while the next
// batch is prefetched. Short units then overlap their square roots, and reads overlap writes.
#pragma once

#include "planes.h"

namespace {

// ADDED: there is a residual. Only rows have one.
template <class T, bool ADDED> class Runs {
  public:
    explicit Runs(const Tile& tile)
        : t(tile),
          length(t.channels * t.plane),
          units(t.samples * t.groups),
          width(t.groups * t.channels),
          batch(batch_size()),
          ahead(ahead_of_write<T>(batch * length)) {}

    void moments() const {
        for (int64_t unit = 0; unit < units; unit++) record_moments(t, unit, measure(unit));
    }

    void normalise() const {
        narrow_affine();
        for (int64_t first = 0; first < units; first += batch) {
            int64_t count = smaller(batch, units - first);
            Frame frames[MAX_BATCH];
            find_frames(first, count, frames);
            for (int64_t i = 0; i < count; i++) {
                if constexpr (ADDED) write_sum(first + i);
                is_row() ? write_row(first + i, frames[i]) : write_planes(first + i, frames[i]);
            }
        }
    }

    void gradient_sums() const {
        for (int64_t unit = 0; unit < units; unit++) {
            Frame frame = given_frame(t, unit);
            Sums<2> sums;
            sum_gradients(unit, 1, &frame, &sums);
            t.sum_g[unit] = sums.of[0];
            t.sum_gh[unit] = sums.of[1];
            settle_gradients(unit, unit + 1);
        }
    }

    void backward() const {
        narrow_affine();
        for (int64_t first = 0; first < units; first += batch) {
            int64_t count = smaller(batch, units - first);
            Frame frames[MAX_BATCH];
            Sums<2> sums[MAX_BATCH];
            Slope slopes[MAX_BATCH];
            find_frames(first, count, frames);
            if (!t.sum_g) sum_gradients(first, count, frames, sums);
            for (int64_t i = 0; i < count; i++) {
                if (t.sum_g) sums[i] = {{t.sum_g[first + i], t.sum_gh[first + i]}};
                slopes[i] = slope_of(t, frames[i], sums[i].of[0], sums[i].of[1]);
            }
            for (int64_t i = 0; i < count; i++) write_dx(first + i, slopes[i]);
            settle_gradients(first, first + count);
        }
    }

  private:
    static constexpr int64_t MAX_BATCH = 16, BATCH_BYTES = 4096;
    static constexpr int64_t PLAIN_ROWS = 256;

    const Tile t;
    const int64_t length, units, width, batch, ahead;

    // A lone element goes as a plane, whose gain has the weight in it: under running statistics,
    // its h may be out of float32's range.
    INLINE bool is_row() const { return ADDED || (t.plane == 1 && t.channels > 1); }

    // Rows of a backward pass are summed in pairs.
    INLINE bool in_pairs() const { return t.dy && t.plane == 1 && t.groups == 1; }

    INLINE int64_t batch_size() const {
        int64_t size = smaller(MAX_BATCH, 1 + BATCH_BYTES / (length * sizeof(T)));
        return in_pairs() ? size + size % 2 : size;
    }

    INLINE Addends<T, ADDED> x_of(int64_t unit) const { return {t, unit * length}; }
    INLINE const T* dy_of(int64_t unit) const { return (const T*)t.dy + unit * length; }
    INLINE T* out_of(int64_t unit) const { return (T*)t.out + unit * length; }
    INLINE int64_t first_channel(int64_t unit) const {
        return t.groups == 1 ? 0 : unit % t.groups * t.channels;
    }

    enum Singles { WEIGHT, BIAS, FLOOR };
    INLINE float* singles(Singles which) const { return t.singles + which * width; }

    void narrow_affine() const {
        if (!IS_HALF<T> || t.plane > 1) return;
        each(0, width, [&](int64_t c, auto span) INLINED {
            Floats weight = t.weight ? single(load(t.weight + c, span), LARGEST_WEIGHT) : spread(1);
            Floats bias = t.bias ? single(load(t.bias + c, span)) : -Floats{};
            store_raw(singles(WEIGHT) + c, weight, span);
            store_raw(singles(BIAS) + c, bias, span);
            store_raw(singles(FLOOR) + c, magnitude(bias) * CANCELLATION<T>, span);
        });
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
        const auto x = x_of(unit);
        if (!t.centred) {
            Sums<1> squares = sum_run<1>(length, [&](int64_t i, auto span, Vec* sums) INLINED {
                x.fetch(i);
                Vec value = x.value(i, span);
                sums[0] = fused(value, value, sums[0]);
            });
            return {0, 0, squares.of[0], false};
        }
        Moments m = measure_about(0, [&](int64_t i, auto span) INLINED {
            x.fetch(i);
            return x.value(i, span);
        });
        return m.cancelled ? measure_again(x, m) : m;
    }

    Moments measure_again(Addends<T, ADDED> x, Moments m) const {
        for (int tries = 1; m.cancelled && tries < MAX_TRIES; tries++) {
            Vec centre = splat(m.shift);
            m = measure_about(m.shift, [&](int64_t i, auto span) INLINED {
                return within(x.minus(centre, true, i, span), span);
            });
        }
        return m;
    }

    template <class F> INLINE Moments measure_about(double centre, F distance_at) const {
        Sums<2> found = sum_distances(length, distance_at);
        return moments_from(centre, found.of[0], found.of[1], length);
    }

    // This asks for the next residual, and write_row for the next x, so each reads as it writes.
    INLINE void write_sum(int64_t unit) const {
        auto sum = [x = x_of(unit), ahead = ahead](int64_t i, auto span) INLINED {
            prefetch(x.residual + i, ahead);
            return x.to_store(i, span);
        };
        fill((T*)t.sum + unit * length, length, t.streaming, sum, nullptr);
    }

    INLINE void write_row(int64_t unit, Frame f) const {
        const auto x = x_of(unit);
        const bool exactly = is_far_from_zero(f.shift, f.gain);
        const int64_t channel = first_channel(unit), ahead = this->ahead;
        const double* weight = t.weight ? t.weight + channel : nullptr;
        const double* bias = t.bias ? t.bias + channel : nullptr;
        const Vec shift = splat(f.shift), gain = splat(f.gain), intercept = splat(f.intercept());
        auto exact = [=](int64_t i, auto span) INLINED {
            prefetch(x.x + i, ahead);
            Vec h = fused(x.minus(shift, exactly, i, span), gain, intercept);
            if (weight && bias) return fused(h, load(weight + i, span), load(bias + i, span));
            return weight ? h * load(weight + i, span) : bias ? h + load(bias + i, span) : h;
        };
        const Line line = Line::of(f.shift, f.gain, f.intercept());
        auto estimate = [=, singles = t.singles, width = width](int64_t i, auto span) INLINED {
            prefetch(x.x + i, ahead);
            auto at = [=](Singles row) INLINED {
                return load_singles(singles + row * width + channel + i, span);
            };
            Floats distance = x.minus(line.shift, i, span);
            Floats h = fused(distance, spread(line.gain), spread(line.intercept));
            Floats floor = at(FLOOR);
            if (ADDED) floor = fused(magnitude(at(WEIGHT)), spread(x.sum_floor(line)), floor);
            return estimate_sum(h, at(WEIGHT), at(BIAS), floor);
        };
        fill(out_of(unit), length, t.streaming, exact, estimate);
    }

    void write_planes(int64_t unit, Frame f) const {
        const int64_t channel = first_channel(unit);
        for (int64_t c = 0; c < t.channels; c++) {
            const double weight = t.weight ? t.weight[channel + c] : 1, gain = f.gain * weight;
            const double intercept = f.intercept() * weight + (t.bias ? t.bias[channel + c] : 0);
            write_plane<T>(t, unit * length + c * t.plane, ahead, f.shift, gain, intercept,
                           Line::of(f.shift, gain, intercept));
        }
    }

    INLINE void sum_gradients(int64_t first, int64_t count, const Frame* frames,
                              Sums<2>* out) const {
        int64_t i = 0;
        for (; in_pairs() && i + 2 <= count; i += 2) {
            sum_row_gradients<2>(first + i, frames + i, out + i);
        }
        for (; i < count; i++) {
            is_row() ? sum_row_gradients<1>(first + i, frames + i, out + i)
                         : sum_planes(first + i, frames[i], out + i);
        }
    }

    // Rows that share their channels also share the loads and stores of the weight's gradients.
    template <int ROWS>
    INLINE void sum_row_gradients(int64_t unit, const Frame* frames, Sums<2>* out) const {
        const auto x = x_of(unit);
        const T* dy = dy_of(unit);
        bool exactly = false;
        const int64_t channel = first_channel(unit), length = this->length, width = this->width;
        const double* weights = t.weight;
        double *dweight = t.dweight, *dbias = t.dbias, *scratch = t.scratch;
        Vec shift[ROWS], gain[ROWS], intercept[ROWS];
        for (int r = 0; r < ROWS; r++) {
            exactly |= is_far_from_zero(frames[r].shift, frames[r].gain);
            shift[r] = splat(frames[r].shift);
            gain[r] = splat(frames[r].gain);
            intercept[r] = splat(frames[r].intercept());
        }
        auto found = sum_run<2 * ROWS>(length, [&](int64_t i, auto span, Vec* sums) INLINED {
            const int64_t c = channel + i;
            Vec weight = weights ? load(weights + c, span) : splat(1), products, upstreams;
            for (int r = 0; r < ROWS; r++) {
                const int64_t at = r * length + i;
                x.fetch(at);
                prefetch(dy + at);
                Vec upstream = load(dy + at, span);
                Vec h = fused(x.minus(shift[r], exactly, at, span), gain[r], intercept[r]);
                Vec product = within(upstream * h, span);
                sums[2 * r] = fused(upstream, weight, sums[2 * r]);
                sums[2 * r + 1] = fused(product, weight, sums[2 * r + 1]);
                products = r == 0 ? product : products + product;
                upstreams = r == 0 ? upstream : upstreams + upstream;
            }
            if (dweight) accumulate(dweight + c, scratch + c, width, products, span);
            if (dbias) accumulate(dbias + c, scratch + width + c, width, upstreams, span);
        });
        for (int r = 0; r < ROWS; r++) out[r] = {{found.of[2 * r], found.of[2 * r + 1]}};
    }

    // Terms of a narrower type leave float64 digits to spare, so some rows of them are summed
    // plainly first, in the scratch that follows `lost`.
    template <class Span>
    static INLINE void accumulate(double* sums, double* lost, int64_t width, Vec terms, Span span) {
        if constexpr (std::is_same_v<T, double>) return add_exactly(sums, lost, terms, span);
        double* recent = lost + LOST_ROWS * width;
        store(recent, load(recent, span) + terms, span);
    }

    // Empties those plain sums when due, now that the units from `begin` to `end` are in them.
    INLINE void settle_gradients(int64_t begin, int64_t end) const {
        if (std::is_same_v<T, double> || t.plane > 1) return;
        const int64_t period = PLAIN_ROWS * t.groups;
        if (end < units && begin / period == end / period) return;
        double *gradients[] = {t.dweight, t.dbias}, *lost = t.scratch;
        for (int k = 0; k < LOST_ROWS; k++) {
            if (!gradients[k]) continue;
            double* recent = lost + (LOST_ROWS + k) * width;
            each(0, width, [&](int64_t c, auto span) INLINED {
                add_exactly(gradients[k] + c, lost + k * width + c, load(recent + c, span), span);
                store(recent + c, Vec{}, span);
            });
        }
    }

    void sum_planes(int64_t unit, Frame f, Sums<2>* out) const {
        const int64_t channel = first_channel(unit);
        GradientSums total;
        for (int64_t c = 0; c < t.channels; c++) {
            Sums<2> found = sum_plane_gradients<T>(t, unit * length + c * t.plane, f.shift);
            total.add_channel(t, channel + c, f, found.of[0], found.of[1]);
        }
        *out = {{total.g.value(), total.gh.value()}};
    }

    INLINE void write_dx(int64_t unit, Slope s) const {
        const int64_t channel = first_channel(unit);
        const double* weights = t.weight ? t.weight + channel : nullptr;
        const float gain = single(s.gain);
        const Line rest = s.rest();
        if (weights && is_row()) {
            return write_dx_run<T, ADDED>(
                t, unit * length, length, ahead, s, rest,
                [=](int64_t i, auto span) INLINED { return load(weights + i, span); },
                [=, singles = t.singles](int64_t i, auto span)
                    INLINED { return load_singles(singles + channel + i, span) * gain; });
        }
        const int64_t piece = weights ? t.plane : length;
        for (int64_t c = 0; c * piece < length; c++) {
            const double weight = weights ? weights[c] : 1;
            write_dx_plane<T, ADDED>(t, unit * length + c * piece, piece, ahead, s, rest, weight,
                                     single(weight * s.gain));
        }
    }
};

}  // namespace
