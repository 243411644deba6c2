// Reductions along the middle axis of (before, length, after): those behind a p-norm, and the
// plain sums that finish other kernels' partial results.
//
// Each line is cut into slices, and the result is (before, slices, after). A further launch
// reduces that in the same way, so no sum needs atomics.

// Mirrors LINES in programs.py.
struct Lines {
    Index before, length, after;
    Index before_stride, row_stride;  // Of the first two axes. The last of size above 1 is dense.
    Index slices, team, aligned;
    double p;
    const void* x;
    const double* scale;  // (before, after)
    double* out;
};

template <class F> struct Signed {
    Sum<F> sum;

    DEVICE void begin(const Lines&, Index) {}
    DEVICE void add(const Lines&, double x) { sum.add(x); }
    DEVICE double value(const Lines&) const { return sum.value(); }
    static DEVICE double combine(const Lines&, double a, double b) { return a + b; }
};

template <class F> struct Square : Signed<F> {
    DEVICE void add(const Lines&, double x) { this->sum.add(x * x); }
};

// For p of 0, 1, 3 or 4, where no power of an ordinary value leaves double's range.
template <class F> struct WholePower : Signed<F> {
    DEVICE void add(const Lines& lines, double x) {
        const int p = lines.p;
        const double size = fabs(x), square = x * x;
        if (p == 0) this->sum.add(x != 0);
        else if (p == 1) this->sum.add(size);
        else this->sum.add(square * (p == 3 ? size : square));
    }
};

// A scale of 0, infinity or NaN is itself the norm, and its total must stay finite.
__device__ __noinline__ double relative_power(double size, double scale, double p) {
    return scale > 0 && isfinite(scale) ? exp2(p * log2(size / scale)) : 0;
}

// The scale is the extreme magnitude, so that no term is above 1.
template <class F> struct RelativePower : Signed<F> {
    double scale;

    DEVICE void begin(const Lines& lines, Index line) { scale = lines.scale[line]; }
    DEVICE void add(const Lines& lines, double x) {
        this->sum.add(relative_power(fabs(x), scale, lines.p));
    }
};

// Magnitudes order as their bit patterns do, with NaN above infinity. For the smallest, the key
// counts down from infinity, and NaN wraps round to win again.
template <class F> struct Extreme {
    using Key = unsigned long long;
    Key best = 0;

    static DEVICE Key turned(const Lines& lines, Key bits) {
        return lines.p > 0 ? bits : 0x7FF0000000000000 - bits;
    }
    DEVICE void begin(const Lines&, Index) {}
    DEVICE void add(const Lines& lines, double x) {
        const Key key = turned(lines, Float64::nearest(x) & ~0ull >> 1);
        best = key > best ? key : best;
    }
    DEVICE double value(const Lines& lines) const { return Float64::widen(turned(lines, best)); }
    static DEVICE double combine(const Lines& lines, double a, double b) {
        Extreme both;
        both.add(lines, a);
        both.add(lines, b);
        return both.value(lines);
    }
};

constexpr int LOADS_IN_FLIGHT = 4;

// Where `after` is 1: a team takes one run, in packs from its first 16-byte boundary on.
template <class F, template <class> class Term> DEVICE void reduce_rows(const Lines& lines) {
    const int team = lines.team, lane = threadIdx.x % team;
    const Index task = Index(blockIdx.x) * (blockDim.x / team) + threadIdx.x / team;
    const bool has_task = task < lines.before * lines.slices;
    Term<F> term;
    if (has_task) {
        const Index line = task / lines.slices, slice = task % lines.slices;
        const Index span = (lines.length + lines.slices - 1) / lines.slices;
        const Index count = smaller(span, lines.length - slice * span);
        const Bits<F>* x = (const Bits<F>*)lines.x + line * lines.before_stride + slice * span;
        const Index head = smaller(count, Index(-(unsigned long long)x % 16 / BYTES<F>));
        const Index packs = (count - head) / PACKED<F>, packed = packs * PACKED<F>;
        term.begin(lines, line);
#pragma unroll 1
        for (Index first = lane; first < packs; first += LOADS_IN_FLIGHT * team) {
            Pack<F> values[LOADS_IN_FLIGHT];
#pragma unroll
            for (int b = 0; b < LOADS_IN_FLIGHT; b++) {
                if (first + b * team < packs) {
                    values[b] = ((const Pack<F>*)(x + head))[first + b * team];
                }
            }
#pragma unroll
            for (int b = 0; b < LOADS_IN_FLIGHT; b++) {
                if (first + b * team >= packs) break;
#pragma unroll
                for (int i = 0; i < PACKED<F>; i++) term.add(lines, values[b][i]);
            }
        }
#pragma unroll 1
        for (Index i = lane; i < count - packed; i += team) {
            term.add(lines, F::widen(x[i < head ? i : i + packed]));
        }
    }
    const double all = across(team, term.value(lines), [&](double a, double b) {
        return Term<F>::combine(lines, a, b);
    });
    if (has_task && lane == 0) lines.out[task] = all;
}

// Elsewhere: a thread takes a pack of columns, and every `slices`-th row of them.
template <class F, template <class> class Term> DEVICE void reduce_columns(const Lines& lines) {
    const Index strip_width = lines.team * PACKED<F>;
    const Index strips = (lines.after + strip_width - 1) / strip_width;
    const Index thread = Index(blockIdx.x) * blockDim.x + threadIdx.x, task = thread / lines.team;
    const Index left = task % strips * strip_width, result = task / strips;
    const Index line = result / lines.slices;
    if (line >= lines.before) return;
    const int width = smaller(strip_width, lines.after - left);
    const Columns<F, 1> columns(thread % lines.team, lines.team, width, lines.aligned);
    const Bits<F>* x = (const Bits<F>*)lines.x + line * lines.before_stride + left;

    Term<F> terms[PACKED<F>];
#pragma unroll
    for (int i = 0; i < PACKED<F>; i++) {
        terms[i].begin(lines, line * lines.after + left + (columns.has(i) ? columns.at(i) : 0));
    }
    constexpr int ROWS = BYTES<F> == 2 ? LOADS_IN_FLIGHT / 2 : LOADS_IN_FLIGHT;
#pragma unroll 1
    for (Index first = result % lines.slices; first < lines.length; first += ROWS * lines.slices) {
        Pack<F> values[ROWS];
#pragma unroll
        for (int b = 0; b < ROWS; b++) {
            const Index row = first + b * lines.slices;
            if (row < lines.length) values[b] = columns.load(x + row * lines.row_stride, 0);
        }
#pragma unroll
        for (int b = 0; b < ROWS; b++) {
            if (first + b * lines.slices >= lines.length) break;
#pragma unroll
            for (int i = 0; i < PACKED<F>; i++) terms[i].add(lines, values[b][i]);
        }
    }
#pragma unroll
    for (int i = 0; i < PACKED<F>; i++) {
        if (columns.has(i)) {
            lines.out[result * lines.after + left + columns.at(i)] = terms[i].value(lines);
        }
    }
}
