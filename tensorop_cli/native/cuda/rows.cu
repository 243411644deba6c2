// Layernorm and rmsnorm on rows that fit in registers: one read and one write.
//
// A team of threads takes a row at a time, and each thread keeps to its own columns. So the
// weights, and the sums for their gradients, stay on chip from the first row to the last.
// The next row is asked for before this one is worked on: forward into registers, and backward,
// where there are none to spare, into the L2 cache.

template <class F, int PACKS> struct Row {
    Pack<F> packs[PACKS];

    DEVICE double operator[](int k) const { return packs[k / PACKED<F>][k % PACKED<F>]; }
};

// A team with no row left works on the last one again, since barriers need every thread.
template <class F, int PACKS> struct RowWalk {
    const Tile& t;
    const Columns<F, PACKS> columns;
    const int teams, place;

    DEVICE RowWalk(const Tile& t, bool aligned)
        : t(t),
          columns(threadIdx.x % int(t.team), t.team, t.channels, aligned),
          teams(blockDim.x / int(t.team)),
          place(threadIdx.x / int(t.team)) {}

    DEVICE int column_or_first(int k) const { return columns.has(k) ? columns.at(k) : 0; }
    DEVICE Index start() const { return Index(blockIdx.x) * teams + place; }
    DEVICE Index step() const { return Index(gridDim.x) * teams; }
    DEVICE bool block_has(Index row) const { return row - place < t.samples; }
    DEVICE Index clamped(Index row) const { return smaller(row, t.samples - 1); }
    DEVICE const Bits<F>* in(const void* tensor, Index row) const {
        return (const Bits<F>*)tensor + clamped(row) * t.channels;
    }

    DEVICE Row<F, PACKS> load(const void* tensor, Index row) const {
        Row<F, PACKS> values;
#pragma unroll
        for (int pack = 0; pack < PACKS; pack++) {
            values.packs[pack] = columns.load(in(tensor, row), pack);
        }
        return values;
    }

    DEVICE void prefetch(const void* tensor, Index row) const {
        constexpr int SECTOR = 32 / BYTES<F>;
        const int team = t.team, width = t.channels;
#pragma unroll 1
        for (int i = threadIdx.x % team * SECTOR; i < width; i += team * SECTOR) {
            prefetch_to_l2(in(tensor, row) + i);
        }
    }

    template <class Value> DEVICE void store(Index row, Value value) const {
#pragma unroll
        for (int pack = 0; pack < PACKS; pack++) {
            Pack<F> values{};
#pragma unroll
            for (int i = 0; i < PACKED<F>; i++) {
                values.put(i, F::nearest(value(pack * PACKED<F> + i)));
            }
            columns.store((Bits<F>*)t.out + row * t.channels, pack, values);
        }
    }

    template <int COUNT> DEVICE Moments moments(const double (&x)[COUNT], Bits<F> member) const {
        const int rounds = rounds_for<F>(COUNT * MOST_WARPS * WARP);
        return measure(t, F::widen(member), t.share, rounds, [&](double centre) {
            Pair sums{};
#pragma unroll
            for (int k = 0; k < COUNT; k++) {
                if (columns.has(k)) add_distance(sums, x[k] - centre);
            }
            return sums;
        });
    }
};

// A thread's own doubles in shared memory. An odd stride spreads the threads over the banks.
template <int COUNT> DEVICE double* own_doubles() {
    return (double*)(shared_memory() + SLOT_BYTES) + threadIdx.x * (COUNT | 1);
}

template <class F, int HELD> DEVICE void normalise_each_row(const Tile& t, bool aligned) {
    const RowWalk<F, HELD / PACKED<F>> walk(t, aligned);
    double weight[HELD], *bias = own_doubles<HELD>();
#pragma unroll
    for (int k = 0; k < HELD; k++) {
        weight[k] = weight_at(t, walk.column_or_first(k));
        bias[k] = bias_at(t, walk.column_or_first(k));
    }

    Index row = walk.start();
    auto next = walk.load(t.x, row);
    Bits<F> next_member = *walk.in(t.x, row);
    for (; walk.block_has(row); row += walk.step()) {
        double x[HELD];
#pragma unroll
        for (int k = 0; k < HELD; k++) x[k] = next[k];
        const Bits<F> member = next_member;
        next = walk.load(t.x, row + walk.step());
        next_member = *walk.in(t.x, row + walk.step());

        const Moments moments = walk.moments(x, member);
        if (row >= t.samples) continue;
        const Frame frame = frame_of(t, moments);
        if (walk.columns.first == 0) record_statistics(t, row, moments, frame);
        walk.store(row, [&](int k) { return fma(frame.standardised(x[k]), weight[k], bias[k]); });
    }
}

// What a thread keeps of each of its columns on the way back.
template <class F, int HELD> struct InRegisters {
    double weights[HELD];
    Sum<F> dweight[HELD], dbias[HELD];

    DEVICE void begin(int k, double weight) { weights[k] = weight; }
    DEVICE double weight(int k) const { return weights[k]; }
    DEVICE void add(int k, double dy_h, double dy) { dweight[k].add(dy_h), dbias[k].add(dy); }
    DEVICE Pair sums(int k) const { return {dweight[k].value(), dbias[k].value()}; }
};

// The same for twice the width, but not for float64.
template <class F, int HELD> struct InSharedMemory {
    double* own = own_doubles<3 * HELD>();

    DEVICE void begin(int k, double weight) {
        own[3 * k] = weight, own[3 * k + 1] = own[3 * k + 2] = 0;
    }
    DEVICE double weight(int k) const { return own[3 * k]; }
    DEVICE void add(int k, double dy_h, double dy) { own[3 * k + 1] += dy_h, own[3 * k + 2] += dy; }
    DEVICE Pair sums(int k) const { return {own[3 * k + 1], own[3 * k + 2]}; }
};

template <class F, int HELD, class Kept>
DEVICE void backward_each_row(const Tile& t, bool aligned) {
    const RowWalk<F, HELD / PACKED<F>> walk(t, aligned);
    Kept kept;
#pragma unroll
    for (int k = 0; k < HELD; k++) kept.begin(k, weight_at(t, walk.column_or_first(k)));

    for (Index row = walk.start(); walk.block_has(row); row += walk.step()) {
        const auto x = walk.load(t.x, row), dy = walk.load(t.dy, row);
        const Bits<F> member = *walk.in(t.x, row);
        walk.prefetch(t.x, row + walk.step());
        walk.prefetch(t.dy, row + walk.step());
        double h[HELD], g[HELD];  // Until the frame is known, x and dy.
#pragma unroll
        for (int k = 0; k < HELD; k++) h[k] = x[k], g[k] = dy[k];

        const Frame frame =
            t.gain ? given_frame(t, walk.clamped(row)) : frame_of(t, walk.moments(h, member));
        Pair sums{};
#pragma unroll
        for (int k = 0; k < HELD; k++) {
            if (!walk.columns.has(k) || row >= t.samples) continue;
            h[k] = frame.standardised(h[k]);
            kept.add(k, g[k] * h[k], g[k]);
            g[k] *= kept.weight(k);
            sums = {sums.a + g[k], fma(g[k], h[k], sums.b)};
        }
        const Slope slope(t, frame, sum_across(t.team, sums));
        if (row < t.samples) {
            walk.store(row, [&](int k) { return slope.input_gradient(g[k], h[k]); });
        }
    }

#pragma unroll
    for (int k = 0; k < HELD; k++) {
        const Index at = walk.start() * t.channels + walk.columns.at(k);
        if (walk.columns.has(k) && t.dweight) t.dweight[at] = kept.sums(k).a;
        if (walk.columns.has(k) && t.dbias) t.dbias[at] = kept.sums(k).b;
    }
}

// Each path has its own copy of the loop, so that neither spends registers on the other.
template <class F, int HELD> DEVICE void normalise_rows(const Tile& t) {
    if (t.aligned) normalise_each_row<F, HELD>(t, true);
    else normalise_each_row<F, HELD>(t, false);
}

template <class F, int HELD, template <class, int> class Kept>
DEVICE void backward_rows(const Tile& t) {
    if (t.aligned) backward_each_row<F, HELD, Kept<F, HELD>>(t, true);
    else backward_each_row<F, HELD, Kept<F, HELD>>(t, false);
}
