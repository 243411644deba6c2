// Softmax, logsoftmax and their gradients along the middle axis of (before, length, after).
// ops/softmax/kernels/interface.py defines the terms.
//
// A team of threads takes a slice of a line. Where lines lie side by side a team is one thread, so
// neighbouring threads read neighbouring elements either way.

// Mirrors SOFTMAX in programs.py.
struct Softmax {
    Index before, length, after, block_stride, row_stride;
    Index slices, team, logarithm;
    double scale;
    const void *x, *dy;
    void* out;
    // Without `out`, these are filled for each (before, after, slices). With it they are of whole
    // lines, or null where a slice is a whole line, which is then measured here.
    double *top, *sum;
};

// One thread's elements. Threads past the last slice have none, but join in their block's sums.
struct Slice {
    Index line, place, first, step, count;
    bool leads;

    DEVICE Slice(const Softmax& job) {
        const Index thread = Index(blockIdx.x) * blockDim.x + threadIdx.x;
        const Index task = thread / job.team, lane = thread % job.team;
        const Index lines = job.before * job.after, slice = task / lines;
        const Index span = (job.length + job.slices - 1) / job.slices, start = slice * span + lane;
        const Index end = smaller(job.length, (slice + 1) * span);
        line = task % lines;
        place = line * job.slices + slice;
        first = line / job.after * job.block_stride + start * job.row_stride + line % job.after;
        step = job.team * job.row_stride;
        count = start < end ? (end - start + job.team - 1) / job.team : 0;
        leads = lane == 0 && slice < job.slices;
    }

    template <class F> DEVICE void each(F f) const {
#pragma unroll 4
        for (Index k = 0, i = first; k < count; k++, i += step) f(i);
    }
};

template <class F> DEVICE void softmax(const Softmax& job) {
    const double lowest = __longlong_as_double(0xFFF0000000000000);
    const Slice slice(job);
    const auto x = [&](Index i) { return F::widen(((const Bits<F>*)job.x)[i]); };
    double top = lowest, rest;
    if (job.out && job.top) {
        top = job.top[slice.line];
        rest = job.sum[slice.line];
    } else {
        // A NaN is passed over here, and reaches the sum.
        const auto larger = [](double a, double b) { return a > b ? a : b; };
        slice.each([&](Index i) { top = larger(x(i), top); });
        top = across(int(job.team), top, larger);
        const double shift = top == lowest ? 0 : top;
        Sum<F> others;
        double maxima = 0;
        slice.each([&](Index i) {
            const double apart = x(i) - shift;
            if (apart == 0) maxima += 1;
            else others.add(exp(apart * job.scale));
        });
        const Pair sums = sum_across(job.team, {others.value(), maxima});
        rest = sums.a + (sums.b - 1);
    }
    if (!job.out) {
        if (slice.leads) {
            job.top[slice.place] = top;
            job.sum[slice.place] = rest;
        }
        return;
    }
    const double last = job.logarithm ? log1p(rest) : 1 / (1 + rest);
    slice.each([&](Index i) {
        const double apart = (x(i) - top) * job.scale;
        ((Bits<F>*)job.out)[i] = F::nearest(job.logarithm ? apart - last : exp(apart) * last);
    });
}

template <class F> DEVICE void softmax_backward(const Softmax& job) {
    const Slice slice(job);
    const auto y = [&](Index i) { return F::widen(((const Bits<F>*)job.x)[i]); };
    const auto dy = [&](Index i) { return F::widen(((const Bits<F>*)job.dy)[i]); };
    double total;
    if (job.out && job.sum) {
        total = job.sum[slice.line];
    } else {
        Sum<F> sum;
        slice.each([&](Index i) { sum.add(job.logarithm ? dy(i) : dy(i) * y(i)); });
        total = across(int(job.team), sum.value(), [](double a, double b) { return a + b; });
    }
    if (!job.out) {
        if (slice.leads) job.sum[slice.place] = total;
        return;
    }
    slice.each([&](Index i) {
        const double dx = job.logarithm ? dy(i) - exp(y(i)) * total : (dy(i) - total) * y(i);
        ((Bits<F>*)job.out)[i] = F::nearest(dx * job.scale);
    });
}
