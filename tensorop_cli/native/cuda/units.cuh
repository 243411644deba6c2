// A normalisation's arguments, and the arithmetic on one unit's statistics.
// kernels/interface.py defines the terms. Positions are a unit's pixels, or its plane.

// Mirrors TILE in programs.py. A pointer is null where the launch has no use for it.
struct Tile {
    Index samples, groups, channels, positions, channels_last;
    Index box_groups, box_channels, box_positions, sample_blocks;
    Index pieces;  // The boxes that one unit is cut into.
    Index pitch;   // Elements between a box's pixels in shared memory, with the channels last.
    Index stage;   // Elements of shared memory for each operand.
    Index team, channel_team;  // The threads that share a unit, and one channel of it.
    Index aligned;             // Whether 16-byte accesses will do throughout.
    Index centred, wide_statistics;
    Index pooled;  // The samples share their units, as in NCHW batchnorm.
    double eps;
    double share;  // 1 / the elements of a whole unit, of which the tile may hold a part.
    const void *x, *dy, *residual, *dsum;
    const double *weight, *bias;
    const double *shift, *offset, *gain, *sum_g, *sum_gh;  // Known already.
    void *out, *sum, *mean, *rstd, *variance;
    double* partials;  // What each piece of a unit found.
    double* merged;    // (4, units): shift, offset, m2 and gain.
    double *dweight, *dbias;  // (parts, groups * channels), to be summed over the parts.
};

struct Moments {
    double shift, offset, m2;
};

struct Frame {
    double shift, gain, intercept;

    DEVICE double of_distance(double distance) const { return fma(distance, gain, intercept); }
    DEVICE double standardised(double x) const { return of_distance(x - shift); }
};

DEVICE Frame given_frame(const Tile& t, Index unit) {
    return {t.shift[unit], t.gain[unit], -t.offset[unit] * t.gain[unit]};
}

// Sums taken about one of a unit's own n values lose at most a factor n to cancellation. Where
// the result's format would show that, they are taken again about the mean that they gave.
template <class F> DEVICE int rounds_for(int count) {
    return BYTES<F> == 8 || (BYTES<F> == 4 && count > 8192) ? 2 : 1;
}

// `sums_about(centre)` gives this thread's sums of x - centre and of its square.
template <class Sums>
DEVICE Moments measure(const Tile& t, double member, double share, int rounds, Sums sums_about) {
    Moments m{member, 0, 0};
#pragma unroll 1
    for (int round = 0; round < rounds; round++) {
        const double centre = t.centred && isfinite(m.shift) ? m.shift : 0;
        const Pair sums = sum_across(t.team, sums_about(centre));
        if (!t.centred) return {0, 0, sums.b};
        const double distance = sums.a * share;
        m.shift = centre;
        m.offset = add_exactly(m.shift, distance);
        m.m2 = fma(-sums.a, distance, sums.b);
    }
    return m;
}

DEVICE void add_distance(Pair& sums, double distance) {
    sums = {sums.a + distance, fma(distance, distance, sums.b)};
}

DEVICE Frame frame_of(const Tile& t, Moments m) {
    const double gain = rsqrt(fma(m.m2, t.share, t.eps));
    return {m.shift, gain, -m.offset * gain};
}

DEVICE void record_statistics(const Tile& t, Index unit, Moments m, Frame frame) {
    auto record = [&](void* target, double value) {
        if (!target) return;
        if (t.wide_statistics) ((double*)target)[unit] = value;
        else ((unsigned*)target)[unit] = Float32::nearest(value);
    };
    record(t.mean, m.shift);
    record(t.rstd, frame.gain);
    record(t.variance, m.m2 * t.share);
}

// From the sums of g and g * h over a unit.
struct Slope {
    double gain, mean_g, mean_gh;

    DEVICE Slope(const Tile& t, Frame frame, Pair sums)
        : gain(frame.gain), mean_g(t.centred ? sums.a * t.share : 0), mean_gh(sums.b * t.share) {}
    DEVICE double input_gradient(double g, double h) const {
        return fma(-h, mean_gh, g - mean_g) * gain;
    }
};

// Adding -0 changes nothing, not even the sign of a zero.
DEVICE double bias_at(const Tile& t, Index channel) { return t.bias ? t.bias[channel] : -0.0; }
DEVICE double weight_at(const Tile& t, Index channel) { return t.weight ? t.weight[channel] : 1; }
