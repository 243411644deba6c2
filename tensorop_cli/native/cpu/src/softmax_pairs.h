// The exponentials of float32 rows on AVX-512, without widening them, which would halve the speed.
//
// Each is `high * (1 + low)`, where `high` is from a table of 2^(j / 32) and `low` is below 2^-6.
// So float32's roundings of `low` cost 2^-30 each, and the sum of the highs is compensated.
#pragma once

#include "bands.h"

namespace {

struct PairTable {
    alignas(64) float high[32], low[32];

    constexpr PairTable() : high(), low() {
        for (int j = 0; j < 32; j++) {
            high[j] = constant_exp2(j / 32.0);
            low[j] = constant_exp2(j / 32.0) / high[j] - 1;
        }
    }
};
constexpr PairTable PAIRS;

INLINE Floats looked_up(const float* table, Floats counted) {
    return _mm512_permutex2var_ps(load_register<Floats>(table), (__m512i)counted,
                                  load_register<Floats>(table + 16));
}

// A row's terms are 2^(rate * x - shift), with a whole shift that puts the largest just under
// 2^HEADROOM. Nothing that a result can hold is then subnormal on the way.
constexpr int HEADROOM = 32;
// Past this, rate * x has too few bits below the point.
constexpr double LARGEST_POWER = 4096;

class PairRows {
  public:
    INLINE PairRows(const float* x, const RowBand& band, double rate, float* kept)
        : x(x), band(band), rate(rate), kept(kept) {}

    // False if a row is out of range. Unless terms are kept, `totals` are in units of the largest.
    template <bool KEEPS> INLINE bool sum(const double* tops, double* totals) {
        bool in_range = true;
        for (int64_t l = 0; l < band.lines; l++)
            in_range &= std::fabs(tops[l] * rate) < LARGEST_POWER;
        if (!in_range) return false;
        set_lines(shift, band.lines, [&](int64_t l, auto span) INLINED {
            return both(load(tops + l, span), [&](Doubles top) INLINED {
                return Doubles(_mm512_ceil_pd(top * rate)) - HEADROOM;
            });
        });
        set_lines(lowest, band.lines, [&](int64_t l, auto span) INLINED {
            return load(tops + l, span) - splat(152 / rate);
        });
        for (int64_t l = 0; l < band.lines; l++) totals[l] = sum_of_row<KEEPS>(l);
        if (KEEPS) return true;
        const Exponential exp2(LN_2);
        each(0, band.lines, [&](int64_t l, auto span) INLINED {
            Vec excess = load(shift.wide + l, span) - load(tops + l, span) * splat(rate);
            store(totals + l, load(totals + l, span) * exp2.of<FULL_EXP_TERMS>(excess), span);
        });
        return true;
    }

    INLINE void divide(const double* totals, float* out) {
        PerLine &high = shift, &low = lowest;
        set_lines(high, band.lines, [&](int64_t l, auto span) INLINED {
            return both(load(totals + l, span), [](Doubles v) INLINED { return 0x1p32 / v; });
        });
        set_lines(low, band.lines, [&](int64_t l, auto span) INLINED {
            return load(high.wide + l, span) - load(high.narrow + l, span);
        });
        for (int64_t l = 0; l < band.lines; l++) {
            const Floats factor = spread(high.narrow[l]), rest = spread(low.narrow[l]);
            const float *highs = kept + l * band.length, *lows = highs + band.lines * band.length;
            auto result = [=](int64_t i, auto span) INLINED {
                Floats term = load_singles(highs + i, span);
                Floats small = term * fused(load_singles(lows + i, span), factor, rest);
                return fused(term, factor, small) * 0x1p-32f;
            };
            fill(out + l * band.stride, band.length, band.streaming, result, nullptr);
        }
    }

  private:
    const float* x;
    const RowBand band;
    const double rate;
    float* kept;
    PerLine shift, lowest;

    template <bool KEEPS> INLINE double sum_of_row(int64_t l) const {
        constexpr auto series = exp_series<4>();
        constexpr float rounder = 0x1.8p23f / 32, start = 0x1p32f;
        constexpr int64_t block = 32 * LANES;
        const float* row = x + l * band.stride;
        float *highs = kept + l * band.length, *lows = highs + band.lines * band.length;
        const Floats rate_high = spread(rate), rate_low = spread(rate - float(rate));
        const Floats least = spread(lowest.narrow[l]), shifted = spread(rounder + shift.narrow[l]);
        const int64_t length = band.length, ahead = band.ahead<float>();
        Vec total{};
        for (int64_t first = 0; first < length; first += block) {
            // No term is above `start`, so each addition's loss is found in two steps.
            Floats sum = spread(start), lost{};
            each(first, smaller(first + block, length), [&](int64_t i, auto span) INLINED {
                prefetch(row + i, ahead);
                Floats held = larger(least, load_singles(row + i, span));
                Floats counted = fused(held, rate_high, spread(rounder));
                Floats r = fused(held, rate_low, fused(held, rate_high, rounder - counted));
                Floats slope =
                    fused(spread(series.coefficients[3]), r, spread(series.coefficients[2]));
                slope = fused(slope, r, spread(series.coefficients[1]));
                Floats low = fused(slope, r, looked_up(PAIRS.low, counted));
                Floats high = _mm512_maskz_scalef_ps(lanes_of(span), looked_up(PAIRS.high, counted),
                                                     counted - shifted);
                if (KEEPS) store_raw(highs + i, high, span), store_raw(lows + i, low, span);
                Floats next = sum + high;
                lost += fused(high, low, high - (next - sum));
                sum = next;
            });
            total += widen(sum - start) + widen(lost);
        }
        return sum_lanes(total);
    }

    static INLINE __mmask16 lanes_of(Whole) { return 0xFFFF; }
    static INLINE __mmask16 lanes_of(Part part) { return (1u << part.lanes) - 1; }
};

}  // namespace
