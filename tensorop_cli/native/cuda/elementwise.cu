// Passes over every element of a dense array.

// Mirrors ELEMENTS in programs.py. A format is its place in FLOATS, of core/dtypes.py.
struct Elements {
    Index count, source_format, target_format;
    double limit;
    const void* source;
    void* target;
};

template <class Visit> DEVICE void each_element(const Elements& e, Visit visit) {
    const Index threads = Index(gridDim.x) * blockDim.x;
#pragma unroll 1
    for (Index i = Index(blockIdx.x) * blockDim.x + threadIdx.x; i < e.count; i += threads) {
        visit(i);
    }
}

template <class Visit> DEVICE void with_format(Index format, Visit visit) {
    if (format == 0) visit(Float16{});
    else if (format == 1) visit(BFloat16{});
    else if (format == 2) visit(Float32{});
    else visit(Float64{});
}

DEVICE void convert(const Elements& e) {
    each_element(e, [&](Index i) {
        double value;
        with_format(e.source_format, [&](auto format) {
            value = format.widen(((const Bits<decltype(format)>*)e.source)[i]);
        });
        with_format(e.target_format, [&](auto format) {
            ((Bits<decltype(format)>*)e.target)[i] = format.nearest(value);
        });
    });
}

// Sets the target, one int, if a finite non-zero magnitude is above the limit or below 1 / limit.
DEVICE void flag_extremes(const Elements& e) {
    each_element(e, [&](Index i) {
        const double size = fabs(((const double*)e.source)[i]);
        if ((size > 0 && size * e.limit < 1) || (size > e.limit && isfinite(size))) {
            *(int*)e.target = 1;
        }
    });
}
