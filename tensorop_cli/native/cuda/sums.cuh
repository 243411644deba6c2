// Sums within a thread and across a team of threads, always in the same order.

constexpr int WARP = 32, MOST_WARPS = 16;

// Adds `term` to `total`, and returns what the rounding lost.
DEVICE double add_exactly(double& total, double term) {
    const double before = total;
    total += term;
    const double part = total - before;
    return (before - (total - part)) + (term - part);
}

// A long sum. Only a float64 result would show its rounding errors, so only there are they kept.
template <class F> struct Sum {
    double total = 0, lost = 0;

    DEVICE void add(double term) {
        if constexpr (BYTES<F> == 8) lost += add_exactly(total, term);
        else total += term;
    }
    DEVICE double value() const { return BYTES<F> == 8 && isfinite(total) ? total + lost : total; }
};

struct alignas(16) Pair {
    double a, b;
};

DEVICE Pair operator+(Pair x, Pair y) { return {x.a + y.a, x.b + y.b}; }

DEVICE double exchanged(double value, int step) { return __shfl_xor_sync(~0u, value, step); }
DEVICE Pair exchanged(Pair pair, int step) {
    return {exchanged(pair.a, step), exchanged(pair.b, step)};
}

// The start of shared memory, where each warp leaves its result. SLOT_BYTES in launches.py.
constexpr int SLOT_BYTES = MOST_WARPS * sizeof(Pair);

// Combines the values of each `team` consecutive threads, and gives all of them the result. A team
// is a power of two or whole warps. Every thread of the block must call this.
template <class T, class Combine> DEVICE T across(int team, T value, Combine combine) {
#pragma unroll 1
    for (int step = smaller(team, WARP) / 2; step > 0; step /= 2) {
        value = combine(value, exchanged(value, step));
    }
    if (team <= WARP) return value;
    T* slots = (T*)shared_memory();
    __syncthreads();
    if (threadIdx.x % WARP == 0) slots[threadIdx.x / WARP] = value;
    __syncthreads();
    slots += (threadIdx.x - threadIdx.x % team) / WARP;
    value = slots[0];
#pragma unroll 1
    for (int warp = 1; warp < team / WARP; warp++) value = combine(value, slots[warp]);
    return value;
}

DEVICE Pair sum_across(int team, Pair pair) {
    return across(team, pair, [](Pair x, Pair y) { return x + y; });
}
