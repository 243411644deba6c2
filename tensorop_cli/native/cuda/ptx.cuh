// All that is not plain C++. The tests' CPU harness replaces this file and no other.
//
// CuPy compiles with -ftz=true, under which a cast to or from float flushes subnormal values to
// zero. These instructions are spelt out so that they do not.

#define DEVICE __device__ __forceinline__

DEVICE double double_from_float_bits(unsigned bits) {
    double value;
    asm("cvt.f64.f32 %0, %1;" : "=d"(value) : "f"(__uint_as_float(bits)));
    return value;
}

DEVICE unsigned nearest_float_bits(double value) {
    float rounded;
    asm("cvt.rn.f32.f64 %0, %1;" : "=f"(rounded) : "d"(value));
    return __float_as_uint(rounded);
}

DEVICE double double_from_half_bits(unsigned short bits) {
    double value;
    asm("cvt.f64.f16 %0, %1;" : "=d"(value) : "h"(bits));
    return value;
}

DEVICE unsigned short nearest_half_bits(double value) {
    unsigned short bits;
    asm("cvt.rn.f16.f64 %0, %1;" : "=h"(bits) : "d"(value));
    return bits;
}

#if __CUDA_ARCH__ >= 900
#define HAS_BFLOAT_ROUNDING
DEVICE unsigned short nearest_bfloat_bits(double value) {
    unsigned short bits;
    asm("cvt.rn.bf16.f64 %0, %1;" : "=h"(bits) : "d"(value));
    return bits;
}
#endif

DEVICE void prefetch_to_l2(const void* address) {
    asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
}

// Hides that a value is the same in every turn of a loop. What follows from it is then worked out
// where it is used, and not kept in registers from before the loop.
DEVICE unsigned afresh(unsigned value) {
    asm volatile("" : "+r"(value));
    return value;
}

DEVICE char* shared_memory() {
    extern __shared__ __align__(16) char bytes[];
    return bytes;
}
