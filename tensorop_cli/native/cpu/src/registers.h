// Vector types as wide as the including file's TENSOROP_REGISTER_BYTES.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

typedef double Doubles __attribute__((vector_size(TENSOROP_REGISTER_BYTES)));
typedef uint64_t Longs __attribute__((vector_size(TENSOROP_REGISTER_BYTES)));
typedef float Floats __attribute__((vector_size(TENSOROP_REGISTER_BYTES)));
typedef uint32_t Words __attribute__((vector_size(TENSOROP_REGISTER_BYTES)));
typedef uint16_t Shorts __attribute__((vector_size(TENSOROP_REGISTER_BYTES / 2)));

// What one register of floats widens to. All arithmetic is done on these.
struct Vec {
    Doubles lo, hi;
};

struct Float16 {
    uint16_t bits;
};
struct BFloat16 {
    uint16_t bits;
};

constexpr int LANES = sizeof(Vec) / sizeof(double);

template <class Register> INLINE Register load_register(const void* p) {
    Register v;
    memcpy(&v, p, sizeof v);
    return v;
}
template <class Register> INLINE void store_register(void* p, Register v) {
    memcpy(p, &v, sizeof v);
}

}  // namespace
