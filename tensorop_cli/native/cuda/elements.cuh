// The float formats, and moving them 16 bytes at a time. All arithmetic is in double.

using Index = long long;

struct Float16 {
    using Bits = unsigned short;
    using Word = unsigned;
    static DEVICE double widen(Bits bits) { return double_from_half_bits(bits); }
    static DEVICE Bits nearest(double value) { return nearest_half_bits(value); }
};

struct BFloat16 {
    using Bits = unsigned short;
    using Word = unsigned;
    static DEVICE double widen(Bits bits) { return double_from_float_bits(unsigned(bits) << 16); }
#ifdef HAS_BFLOAT_ROUNDING
    static DEVICE Bits nearest(double value) { return nearest_bfloat_bits(value); }
#else
    // Cut to float's precision, with the last bit set if anything was lost. Rounding that again
    // gives what rounding the double directly would.
    static DEVICE Bits nearest(double value) {
        constexpr unsigned BELOW_FLOAT = (1u << 29) - 1;
        unsigned low = __double2loint(value);
        low = (low | ((low & BELOW_FLOAT) + BELOW_FLOAT)) & ~BELOW_FLOAT;
        unsigned bits = nearest_float_bits(__hiloint2double(__double2hiint(value), low));
        bool is_nan = (bits & 0x7FFFFFFF) > 0x7F800000;
        return is_nan ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    }
#endif
};

struct Float32 {
    using Bits = unsigned;
    using Word = Bits;
    static DEVICE double widen(Bits bits) { return double_from_float_bits(bits); }
    static DEVICE Bits nearest(double value) { return nearest_float_bits(value); }
};

struct Float64 {
    using Bits = unsigned long long;
    using Word = Bits;
    static DEVICE double widen(Bits bits) { return __longlong_as_double(bits); }
    static DEVICE Bits nearest(double value) { return __double_as_longlong(value); }
};

template <class F> using Bits = typename F::Bits;
template <class F> constexpr int BYTES = sizeof(Bits<F>);
template <class F> constexpr int PACKED = 16 / BYTES<F>;

template <class T> DEVICE T smaller(T a, T b) { return a < b ? a : b; }

// Halves stay two to a word, so that a pack takes four registers.
template <class F> struct alignas(16) Pack {
    using Word = typename F::Word;
    static constexpr int PER_WORD = sizeof(Word) / BYTES<F>;
    Word words[16 / sizeof(Word)];

    DEVICE Bits<F> bits(int i) const { return words[i / PER_WORD] >> (i % PER_WORD * 16); }
    DEVICE double operator[](int i) const { return F::widen(bits(i)); }
    // The place must hold zero.
    DEVICE void put(int i, Bits<F> bits) {
        words[i / PER_WORD] |= Word(bits) << (i % PER_WORD * 16);
    }
};

// The columns of a matrix that one thread of a team keeps to, as it goes down the rows.
//
// If every row starts and ends on 16 bytes, each of its packs is a run of columns and takes one
// access. If not, neighbouring threads take neighbouring columns, one element at a time.
template <class F, int PACKS> struct Columns {
    static constexpr int COUNT = PACKS * PACKED<F>;
    bool aligned;
    int first, team;
    unsigned present = 0;

    DEVICE Columns(int lane, int team, int width, bool aligned)
        : aligned(aligned), first(aligned ? lane * PACKED<F> : lane), team(team) {
#pragma unroll
        for (int k = 0; k < COUNT; k++) present |= unsigned(at(k) < width) << k;
    }

    DEVICE int at(int k) const {
        return first + (aligned ? k / PACKED<F> * PACKED<F> * team + k % PACKED<F> : k * team);
    }
    DEVICE bool has(int k) const {
        return afresh(present) >> (aligned ? k - k % PACKED<F> : k) & 1;
    }

    // Columns past the end read as zero.
    DEVICE Pack<F> load(const Bits<F>* row, int pack) const {
        const int k = pack * PACKED<F>, team = afresh(this->team);
        const Bits<F>* start = row + first + k * team;
        Pack<F> values{};
        if (aligned) {
            if (has(k)) values = *(const Pack<F>*)start;
            return values;
        }
#pragma unroll
        for (int i = 0; i < PACKED<F>; i++, start += team) values.put(i, has(k + i) ? *start : 0);
        return values;
    }

    DEVICE void store(Bits<F>* row, int pack, const Pack<F>& values) const {
        const int k = pack * PACKED<F>, team = afresh(this->team);
        Bits<F>* start = row + first + k * team;
        if (aligned) {
            if (has(k)) *(Pack<F>*)start = values;
            return;
        }
#pragma unroll
        for (int i = 0; i < PACKED<F>; i++, start += team) {
            if (has(k + i)) *start = values.bits(i);
        }
    }
};
