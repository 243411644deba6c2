// Runs the float64 formulas that check/lazy.py records, a block at a time. No op's kernel uses
// this.
#pragma once

#include <initializer_list>

#include "tally.h"

namespace {

// As `Step` in check/lazy.py.
enum Step : int64_t {
    COPY,
    ROUND,
    ADD,
    SUBTRACT,
    MULTIPLY,
    DIVIDE,
    MINIMUM,
    MAXIMUM,
    HYPOT,
    NEGATIVE,
    ABSOLUTE,
    SQRT,
    ROW_SUM,
    ROW_MIN,
    ROW_MAX,
    COUNT,
    TALLY
};

constexpr int64_t DOUBLE = 3, REGISTER = 4;

// An array of one of the dtypes, or a register that holds one block. The steps are in bytes.
struct Operand {
    int64_t dtype;
    char* address;
    int64_t line_step, step;

    INLINE char* at(const Block& b) const { return address + b.line * line_step + b.start * step; }
    INLINE bool is_one_number() const { return dtype == DOUBLE && step == 0; }

    INLINE const double* values(const Block& block, double* spare) const {
        if (dtype == REGISTER || (dtype == DOUBLE && step == 8)) return (double*)at(block);
        read(block, spare);
        return spare;
    }

    void read(const Block& block, double* out) const {
        with_type(dtype, [&](auto element) INLINED {
            using T = decltype(element);
            T gathered[BLOCK];
            const T* from = (T*)at(block);
            const int64_t n = block.n, apart = step / int64_t(sizeof(T));
            if (apart != 1) {
                for (int64_t i = 0; i < n; i++) gathered[i] = from[i * apart];
                from = gathered;
            }
            each(0, n, [&](int64_t i, auto span) INLINED {
                prefetch(from + i, 2 * BLOCK);
                store(out + i, load(from + i, span), Whole{});
            });
        });
    }

    void write(const Block& block, const double* values) const {
        with_type(dtype, [&](auto element) INLINED {
            using T = decltype(element);
            const int64_t n = block.n, apart = step / int64_t(sizeof(T));
            T rounded[BLOCK], *to = (T*)at(block), *dense = apart == 1 ? to : rounded;
            each(0, n, [&](int64_t i, auto span) INLINED {
                store(dense + i, load(values + i, span), span);
            });
            for (int64_t i = 0; i < n && apart != 1; i++) to[i * apart] = rounded[i];
        });
    }
};

struct Instruction {
    Step step;
    Operand target, a, b, c;
    Total total;  // Of the row so far.
};

class Formula {
    Block block;
    alignas(CACHE_LINE) double spare[3][BLOCK];

    template <class F>
    INLINE void fill(const Instruction& in, F value_at) {
        double* out = (double*)in.target.address;
        each(0, block.n,
             [&](int64_t i, auto span) INLINED { store(out + i, value_at(i, span), Whole{}); });
    }

    template <class F>
    INLINE void unary(const Instruction& in, const Operand& of, F f) {
        const double* a = of.values(block, spare[0]);
        fill(in, [&](int64_t i, auto span) INLINED { return both(load(a + i, span), f); });
    }

    template <class F>
    INLINE void binary(const Instruction& in, F f) {
        if (in.b.is_one_number()) {
            const Doubles b = splat(*(double*)in.b.at(block)).lo;
            return unary(in, in.a, [&](Doubles a) INLINED { return f(a, b); });
        }
        if (in.a.is_one_number()) {
            const Doubles a = splat(*(double*)in.a.at(block)).lo;
            return unary(in, in.b, [&](Doubles b) INLINED { return f(a, b); });
        }
        const double *a = in.a.values(block, spare[0]), *b = in.b.values(block, spare[1]);
        fill(in, [&](int64_t i, auto span)
                     INLINED { return both(load(a + i, span), load(b + i, span), f); });
    }

    // Into the target, which has a value for each row. `along` gives the row's value so far.
    template <class F, class Along>
    INLINE void reduce(const Instruction& in, F f, Along along) {
        const double* a = in.a.values(block, spare[0]);
        double* out = (double*)in.target.at(block);
        if (!block.in_a_column) return void(*out = along(a, *out));
        each(0, block.n, [&](int64_t i, auto span) INLINED {
            const Vec v = load(a + i, span);
            store(out + i, block.line ? both(load(out + i, span), v, f) : v, span);
        });
    }

    template <class F, class Quick>
    INLINE void extremes(const Instruction& in, F f, Quick quick) {
        reduce(in, f, [&](const double* a, double before) INLINED {
            const double own = extreme(a, block.n, quick);
            return block.start ? f(before, own) : own;
        });
    }

    static INLINE Doubles root(Doubles a) {
        for (int lane = 0; lane < LANES / 2; lane++) a[lane] = std::sqrt(a[lane]);
        return a;
    }

    // Where a square may have left float64's range, the library's function takes over.
    void hypot(const Instruction& in) {
        const double *a = in.a.values(block, spare[0]), *b = in.b.values(block, spare[1]);
        double* out = (double*)in.target.address;
        int64_t extreme = 0;
        for (int64_t i = 0; i < block.n; i++) {
            out[i] = std::sqrt(a[i] * a[i] + b[i] * b[i]);
            extreme |= !(out[i] > 1e-140) | (out[i] > 1e140);
        }
        for (int64_t i = 0; i < block.n && extreme; i++) out[i] = std::hypot(a[i], b[i]);
    }

    INLINE void run(Instruction& in) {
        constexpr auto add = [](auto a, auto b) INLINED { return a + b; };
        const int64_t n = block.n;
        switch (in.step) {
            case COPY:
                if (in.target.dtype == REGISTER)
                    return in.a.read(block, (double*)in.target.address);
                return in.target.write(block, in.a.values(block, spare[0]));
            case ROUND: {  // To the dtype of b.
                const Block alone{false, 0, 0, n, n};
                const Operand rounded{in.b.dtype, (char*)spare[1], 0, in.b.dtype < 2 ? 2 : 4};
                rounded.write(alone, in.a.values(block, spare[0]));
                return rounded.read(alone, (double*)in.target.address);
            }
            case ADD: return binary(in, add);
            case SUBTRACT: return binary(in, [](Doubles a, Doubles b) INLINED { return a - b; });
            case MULTIPLY: return binary(in, [](Doubles a, Doubles b) INLINED { return a * b; });
            case DIVIDE: return binary(in, [](Doubles a, Doubles b) INLINED { return a / b; });
            case MINIMUM: return binary(in, least);
            case MAXIMUM: return binary(in, most);
            case HYPOT: return hypot(in);
            case NEGATIVE: return unary(in, in.a, [](Doubles a) INLINED { return -a; });
            case ABSOLUTE:
                return unary(in, in.a, [](Doubles a) INLINED { return magnitude({a, a}).lo; });
            case SQRT: return unary(in, in.a, [](Doubles a) INLINED { return root(a); });
            case ROW_SUM:
                return reduce(in, add, [&](const double* a, double) INLINED {
                    if (!block.start) in.total = {};
                    auto term = [&](int64_t i, auto span, Vec* sum)
                                    INLINED { *sum += load(a + i, span); };
                    in.total.add(sum_block<1>(0, n, term).of[0]);
                    return in.total.value();
                });
            case ROW_MIN:
                return extremes(in, least, [](auto a, auto b) INLINED { return a < b ? a : b; });
            case ROW_MAX: return extremes(in, most, most_of_numbers);
            case COUNT: {
                const double* a = in.a.values(block, spare[0]);
                const double largest = extreme(a, n, most_of_numbers);
                return ((Histogram*)in.target.address)
                    ->add(a, n, largest == largest ? largest : INFINITY);
            }
            case TALLY:
                return ((Tally*)in.target.address)
                    ->add(block, in.a.values(block, spare[0]), in.b.values(block, spare[1]),
                          in.c.values(block, spare[2]));
        }
    }

   public:
    // The operands come with the steps from row to row, and from column to column.
    void run(Instruction* program, int64_t length, int64_t rows, int64_t width) {
        const bool by_columns = width <= 32 && rows > width;
        for (Instruction* in = program; by_columns && in < program + length; in++) {
            for (Operand* each : {&in->target, &in->a, &in->b, &in->c}) {
                *each = {each->dtype, each->address, each->step, each->line_step};
            }
        }
        // The columns of some rows are taken in turn, while the cache holds those rows.
        const int64_t along = by_columns ? rows : width;
        for (int64_t row = 0; row < (by_columns ? 1 : rows); row++) {
            for (int64_t start = 0; start < along; start += BLOCK) {
                for (int64_t column = 0; column < (by_columns ? width : 1); column++) {
                    block = {by_columns, row + column, start, smaller(BLOCK, along - start), width};
                    for (int64_t at = 0; at < length; at++) run(program[at]);
                }
            }
        }
    }
};

}  // namespace

EXPORT void tensorop_formula(Instruction* program, int64_t length, int64_t rows, int64_t width) {
    Formula formula;
    formula.run(program, length, rows, width);
}

EXPORT void tensorop_serial_sums(int64_t dtype, const void* terms, int64_t rows, int64_t width,
                                 double* sums) {
    if (dtype == DOUBLE) return serial_sums((const double*)terms, rows, width, sums);
    serial_sums((const float*)terms, rows, width, sums);
}

EXPORT void tensorop_locate(const Places* places, const uint8_t* marks, const int64_t* starts,
                            int64_t runs, int64_t length) {
    for (int64_t run = 0; run < runs; run++) places->add(marks + run * length, starts[run], length);
}
