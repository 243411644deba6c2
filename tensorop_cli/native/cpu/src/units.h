// A normalisation's arguments, and the scalar arithmetic on one unit's statistics.
// ops/normalise/kernels/interface.py defines the terms.
#pragma once

#include "loops.h"

// Mirrors `_Tile` in kernels/cpu.py. A pointer is null where the call has no use for it.
struct Tile {
    int64_t dtype, samples, pixels, groups, channels, plane;
    int64_t centred, streaming;
    int64_t elements;  // Of a whole unit, of which the tile may hold a part.
    double eps;
    const void *x, *dy, *residual, *dsum;
    const double *weight, *bias;
    double *shift, *offset, *m2, *gain, *sum_g, *sum_gh;
    void *out, *sum, *mean, *rstd, *variance;
    double *dweight, *dbias;
    double* scratch;  // SCRATCH_ROWS in kernels/cpu.py rows of groups * channels, zeroed.
    float* singles;   // SINGLES_ROWS such rows, for the estimates of half-precision results.
};

namespace {

struct Moments {
    double shift, offset, m2;
    bool cancelled;  // The sums were taken too far from the mean to trust m2.
};

// From the sums of x - centre and of its square. Summing about 0 is one pass and nearly always
// enough; when it is not, the caller sums again about the mean found.
INLINE Moments moments_from(double centre, double sum, double squares, double n) {
    double mean = sum / n, shift = centre, offset = 0;
    add_exactly(shift, offset, mean);
    double m2 = squares - sum * mean;
    return {shift, offset, m2, sum * mean > 8 * m2};
}

// The second try has the mean to float64's precision, and the third has a constant unit's exactly.
constexpr int MAX_TRIES = 3;

struct Frame {
    double shift, offset, gain;
    INLINE double intercept() const { return -offset * gain; }  // h = (x - shift) * gain + this
};

INLINE Frame given_frame(const Tile& t, int64_t unit) {
    return {t.shift[unit], t.offset[unit], t.gain[unit]};
}

INLINE void record_moments(const Tile& t, int64_t unit, Moments m) {
    t.shift[unit] = m.shift;
    t.offset[unit] = m.offset;
    t.m2[unit] = m.m2;
}

// Also writes whichever statistics were asked for.
template <class T> INLINE Frame frame_of(const Tile& t, int64_t unit, Moments m) {
    using Statistic = std::conditional_t<std::is_same_v<T, double>, double, float>;
    double variance = m.m2 * (1.0 / t.elements), gain = 1 / std::sqrt(variance + t.eps);
    if (t.mean) ((Statistic*)t.mean)[unit] = m.shift;
    if (t.rstd) ((Statistic*)t.rstd)[unit] = gain;
    if (t.variance) ((Statistic*)t.variance)[unit] = variance;
    return {m.shift, m.offset, gain};
}

// The sums of g and g * h over a unit, built from those of dy and dy * (x - shift) over each of
// its channels. These also give the channel's share of dweight and dbias.
struct GradientSums {
    Total g, gh;

    INLINE void add_channel(const Tile& t, int64_t channel, Frame f, double dy,
                            double dy_distance) {
        double dy_h = (dy_distance - f.offset * dy) * f.gain;
        double weight = t.weight ? t.weight[channel] : 1;
        g.add(dy * weight);
        gh.add(dy_h * weight);
        double* lost = t.scratch + channel;
        if (t.dweight) add_exactly(t.dweight[channel], lost[0], dy_h);
        if (t.dbias) add_exactly(t.dbias[channel], lost[t.groups * t.channels], dy);
    }
};

constexpr int LOST_ROWS = 2;  // The first rows of scratch hold what dweight and dbias have lost.

inline void restore_affine_gradients(const Tile& t) {
    int64_t width = t.groups * t.channels;
    for (int64_t c = 0; t.dweight && c < width; c++) {
        t.dweight[c] = restored(t.dweight[c], t.scratch[c]);
    }
    for (int64_t c = 0; t.dbias && c < width; c++) {
        t.dbias[c] = restored(t.dbias[c], t.scratch[width + c]);
    }
}

// dx = (dy * weight + level) * gain + (x - shift) * tilt
struct Slope {
    double shift, gain, level, tilt;

    // The part that does not depend on dy.
    INLINE Line rest() const { return Line::of(shift, tilt, level * gain); }
};

INLINE Slope slope_of(const Tile& t, Frame f, double sum_g, double sum_gh) {
    double mean_g = t.centred ? sum_g / t.elements : 0, mean_gh = sum_gh * (1.0 / t.elements);
    return {f.shift, f.gain, -f.intercept() * mean_gh - mean_g, -f.gain * (f.gain * mean_gh)};
}

INLINE Vec input_gradient(Vec distance, Vec dy, Vec weight, Vec gain, Vec level, Vec tilt) {
    return fused(fused(dy, weight, level), gain, distance * tilt);
}

}  // namespace
