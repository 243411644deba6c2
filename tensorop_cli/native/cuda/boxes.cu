// Any normalisation, through shared memory: groupnorm and batchnorm in both formats, rows with a
// residual, and very wide rows.
//
// A block copies in a box of one sample (some groups, channels and positions), works on it there
// and copies the result out. A box of whole units needs one read and one write. A larger unit is
// cut into pieces: one launch finds their partial results, these are merged, and another writes.

template <class F> struct Box {
    const Tile& t;
    Index first_sample, part, piece;  // `part` numbers the blocks that share these channels.
    Index start;                      // Of the box, within its sample.
    Index group, first_channel;       // This thread's, with channels counted across the groups.
    int rows, run;                    // The box in global memory.
    int channels, positions;
    int unit_start, channel_step, position_step;  // This thread's unit in shared memory.
    int place;                                    // Within its team.
    bool has_unit;

    DEVICE explicit Box(const Tile& t) : t(t) {
        unsigned rest = blockIdx.x;
        Index blocks, block;
        // The next digit of the block's number. Returns where that box starts along the axis.
        auto along = [&](Index size, Index extent, int& own_extent) {
            blocks = (size + extent - 1) / extent;
            block = rest % unsigned(blocks);
            rest /= unsigned(blocks);
            own_extent = smaller(extent, size - block * extent);
            return block * extent;
        };
        int groups;
        const Index channel = along(t.channels, t.box_channels, channels);
        const Index channel_blocks = blocks, channel_block = block;
        const Index first_group = along(t.groups, t.box_groups, groups);
        const Index position = along(t.positions, t.box_positions, positions);
        first_sample = rest;
        part = first_sample * blocks + block;
        piece = block * channel_blocks + channel_block;

        const int own_group = threadIdx.x / int(t.team);
        place = threadIdx.x % int(t.team);
        has_unit = own_group < groups;
        group = first_group + (has_unit ? own_group : 0);
        first_channel = group * t.channels + channel;

        const Index corner = first_group * t.channels + channel;
        const bool last = t.channels_last;
        start = last ? position * width() + corner : corner * t.positions + position;
        rows = last ? positions : 1;
        run = groups * channels * (last ? 1 : positions);
        channel_step = last ? 1 : positions;
        position_step = last ? t.pitch : 1;
        unit_start = (group - first_group) * channels * channel_step;
    }

    DEVICE Index width() const { return t.groups * t.channels; }
    DEVICE Index units() const { return t.pooled ? t.groups : t.samples * t.groups; }
    DEVICE Index unit(Index sample) const { return t.pooled ? group : sample * t.groups + group; }
    // The number of this piece among those of all units.
    DEVICE Index slot(Index sample) const {
        return unit(sample) * t.pieces + piece + (t.pooled ? sample * (t.pieces / t.samples) : 0);
    }

    // The operands are staged in the order x, dy, residual, dsum, with no gap for an absent one.
    DEVICE int residual_stage() const { return t.dy ? 2 : 1; }
    DEVICE int dsum_stage() const { return t.residual ? 3 : 2; }
    DEVICE Bits<F>* stage(int number) const {
        return (Bits<F>*)(shared_memory() + SLOT_BYTES) + number * t.stage;
    }
    DEVICE Bits<F>* in(const void* tensor, Index sample) const {
        return (Bits<F>*)tensor + sample * width() * t.positions + start;
    }

    // Copies the box between global and shared memory, with several loads in flight.
    template <class Item, bool INWARDS>
    DEVICE void copy_as(Bits<F>* global, Bits<F>* shared) const {
        constexpr int SIZE = sizeof(Item) / BYTES<F>, BATCH = INWARDS ? 4 : 1;
        const unsigned per_row = run / SIZE, count = rows * per_row;
        auto item = [&](unsigned i, bool in_global) {
            const unsigned row = rows == 1 ? 0 : i / per_row, column = i - row * per_row;
            Bits<F>* start = in_global ? global + row * width() : shared + row * int(t.pitch);
            return (Item*)start + column;
        };
#pragma unroll 1
        for (unsigned first = threadIdx.x; first < count; first += BATCH * blockDim.x) {
            Item items[BATCH];
#pragma unroll
            for (unsigned b = 0, i = first; b < BATCH; b++, i += blockDim.x) {
                if (i < count) items[b] = *item(i, INWARDS);
            }
#pragma unroll
            for (unsigned b = 0, i = first; b < BATCH; b++, i += blockDim.x) {
                if (i < count) *item(i, !INWARDS) = items[b];
            }
        }
    }

    template <bool INWARDS> DEVICE void copy(const void* tensor, Index sample, int number) const {
        if (t.aligned) copy_as<Pack<F>, INWARDS>(in(tensor, sample), stage(number));
        else copy_as<Bits<F>, INWARDS>(in(tensor, sample), stage(number));
    }

    DEVICE void copy_addends(Index sample) const {
        copy<true>(t.x, sample, 0);
        if (t.residual) copy<true>(t.residual, sample, residual_stage());
    }

    // Of the exact sum of x and the residual, at a place in shared memory.
    DEVICE double distance(int i, double centre) const {
        double value = F::widen(stage(0)[i]);
        if (!t.residual) return value - centre;
        const double lost = add_exactly(value, F::widen(stage(residual_stage())[i]));
        return value - centre + (isfinite(value) ? lost : 0);
    }

    DEVICE double standardised(int i, Frame f) const { return f.of_distance(distance(i, f.shift)); }

    // This thread's elements of one channel, as places in shared memory.
    struct Line {
        Index channel;
        bool exists;
        int first, end, step;
    };

    // Every thread makes the same number of calls, so `visit` may hold a barrier.
    template <class Visit> DEVICE void each_line(Visit visit) const {
        const int team = t.channel_team, lines = int(t.team) / team;
        const int line = place / team, lane = place % team;
#pragma unroll 1
        for (int c = line; c - line < channels; c += lines) {
            const bool exists = has_unit && c < channels;
            const int origin = unit_start + c * channel_step;
            const int end = exists ? origin + positions * position_step : 0;
            const Index channel = first_channel + (exists ? c : 0);
            visit(Line{channel, exists, origin + lane * position_step, end, team * position_step});
        }
    }

    DEVICE Moments moments() const {
        const int count = channels * positions;
        const double member = distance(unit_start, 0);
        return measure(t, member, 1.0 / count, rounds_for<F>(count), [&](double centre) {
            Pair sums{};
            each_line([&](Line line) {
#pragma unroll 2
                for (int i = line.first; i < line.end; i += line.step) {
                    add_distance(sums, distance(i, centre));
                }
            });
            return sums;
        });
    }
};

// With `partials`, only measures: (units, pieces, 4), the count and then the moments.
template <class F> DEVICE void normalise_boxes(const Tile& t) {
    const Box<F> box(t);
    Bits<F>*x = box.stage(0), *residual = box.stage(1);  // Then y and the sum.
    for (Index sample = box.first_sample; sample < t.samples; sample += t.sample_blocks) {
        const Index unit = box.unit(sample);
        const bool leads = box.has_unit && box.place == 0;
        __syncthreads();
        box.copy_addends(sample);
        __syncthreads();

        Frame frame;
        if (t.gain) {
            frame = given_frame(t, unit);
        } else {
            const Moments m = box.moments();
            if (t.partials) {
                double* found = t.partials + box.slot(sample) * 4;
                if (!leads) continue;
                found[0] = box.channels * box.positions;
                found[1] = m.shift, found[2] = m.offset, found[3] = m.m2;
                continue;
            }
            frame = frame_of(t, m);
            if (leads) record_statistics(t, unit, m, frame);
            __syncthreads();  // All have read the unit's first element, which y replaces.
        }
        box.each_line([&](auto line) {
            const double weight = weight_at(t, line.channel), bias = bias_at(t, line.channel);
#pragma unroll 2
            for (int i = line.first; i < line.end; i += line.step) {
                const double y = fma(box.standardised(i, frame), weight, bias);
                if (t.sum) residual[i] = F::nearest(F::widen(x[i]) + F::widen(residual[i]));
                x[i] = F::nearest(y);
            }
        });
        __syncthreads();
        box.template copy<false>(t.out, sample, 0);
        if (t.sum) box.template copy<false>(t.sum, sample, 1);
    }
}

// With `partials`, only sums: (2, units, pieces), those of g and then those of g * h.
template <class F> DEVICE void backward_boxes(const Tile& t) {
    const Box<F> box(t);
    const Bits<F>* dsum = box.stage(box.dsum_stage());
    Bits<F>* dy = box.stage(1);
    for (Index sample = box.first_sample; sample < t.samples; sample += t.sample_blocks) {
        const Index unit = box.unit(sample);
        __syncthreads();
        box.copy_addends(sample);
        box.template copy<true>(t.dy, sample, 1);
        if (t.dsum) box.template copy<true>(t.dsum, sample, box.dsum_stage());
        __syncthreads();

        const Frame frame = t.gain ? given_frame(t, unit) : frame_of(t, box.moments());
        Pair sums{};
        if (t.sum_g) {
            sums = {t.sum_g[unit], t.sum_gh[unit]};
        } else {
            box.each_line([&](auto line) {
                Sum<F> of_dy, of_dy_h;
#pragma unroll 2
                for (int i = line.first; i < line.end; i += line.step) {
                    const double upstream = F::widen(dy[i]);
                    of_dy.add(upstream);
                    of_dy_h.add(upstream * box.standardised(i, frame));
                }
                const Pair own{of_dy.value(), of_dy_h.value()};
                const double weight = weight_at(t, line.channel);
                if (line.first < line.end) sums = sums + Pair{own.a * weight, own.b * weight};
                if (!t.dweight && !t.dbias) return;
                const Pair all = sum_across(t.channel_team, own);
                if (!line.exists || box.place % int(t.channel_team)) return;
                // No other thread has this place, so the sum over samples needs no atomics.
                const Index at = box.part * box.width() + line.channel;
                const bool again = sample != box.first_sample;
                if (t.dbias) t.dbias[at] = all.a + (again ? t.dbias[at] : 0);
                if (t.dweight) t.dweight[at] = all.b + (again ? t.dweight[at] : 0);
            });
            sums = sum_across(t.team, sums);
        }
        if (t.partials) {
            if (!box.has_unit || box.place) continue;
            double* found = t.partials + box.slot(sample);
            found[0] = sums.a;
            found[box.units() * t.pieces] = sums.b;
            continue;
        }
        const Slope slope(t, frame, sums);
        box.each_line([&](auto line) {
            const double weight = weight_at(t, line.channel);
#pragma unroll 2
            for (int i = line.first; i < line.end; i += line.step) {
                const double h = box.standardised(i, frame);
                const double dx = slope.input_gradient(F::widen(dy[i]) * weight, h);
                dy[i] = F::nearest(t.dsum ? dx + F::widen(dsum[i]) : dx);
            }
        });
        __syncthreads();
        box.template copy<false>(t.out, sample, 1);
    }
}

// A team merges the pieces of one unit.
DEVICE void merge_moments(const Tile& t) {
    const Index units = t.samples * t.groups, thread = Index(blockIdx.x) * blockDim.x + threadIdx.x;
    const Index unit = smaller(thread / t.team, units - 1), lane = thread % t.team;
    const double* pieces = t.partials + unit * t.pieces * 4;
    const Moments m = measure(t, pieces[1], t.share, 2, [&](double centre) {
        Sum<Float64> distances, squares;
#pragma unroll 1
        for (Index piece = lane; piece < t.pieces; piece += t.team) {
            const double* found = pieces + piece * 4;
            const double distance = found[1] - centre + (isfinite(found[1]) ? found[2] : 0);
            distances.add(found[0] * distance);
            squares.add(fma(found[0] * distance, distance, found[3]));
        }
        return Pair{distances.value(), squares.value()};
    });
    if (thread != unit * t.team) return;
    const Frame frame = frame_of(t, m);
    record_statistics(t, unit, m, frame);
    double* merged = t.merged + unit;
    merged[0] = m.shift, merged[units] = m.offset;
    merged[2 * units] = m.m2, merged[3 * units] = frame.gain;
}
