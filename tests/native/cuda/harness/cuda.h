// What CUDA C++ has built in, and what ptx.cuh offers, for a CPU.
#pragma once

#include <math.h>

#define __global__
#define __device__
#define __noinline__
#define __launch_bounds__(threads, blocks)
#define DEVICE inline

struct Dimensions {
    unsigned x;
};
extern Dimensions threadIdx, blockIdx, blockDim, gridDim;

void __syncthreads();
double __shfl_xor_sync(unsigned mask, double value, int lanes);
char* shared_memory();

inline double rsqrt(double value) { return 1 / sqrt(value); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
inline long long __double_as_longlong(double value) { return __builtin_bit_cast(long long, value); }
inline int __double2loint(double value) { return __double_as_longlong(value); }
inline int __double2hiint(double value) { return __double_as_longlong(value) >> 32; }
inline double __hiloint2double(int high, int low) {
    return __longlong_as_double((unsigned long long)high << 32 | unsigned(low));
}

// Read, so that the address is checked.
inline void prefetch_to_l2(const void* address) { (void)*(const volatile char*)address; }
inline unsigned afresh(unsigned value) { return value; }

inline double double_from_float_bits(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned nearest_float_bits(double value) {
    return __builtin_bit_cast(unsigned, float(value));
}
inline double double_from_half_bits(unsigned short bits) {
    return __builtin_bit_cast(_Float16, bits);
}
inline unsigned short nearest_half_bits(double value) {
    return __builtin_bit_cast(unsigned short, _Float16(value));
}
