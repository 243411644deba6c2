// Loading and storing a part of a register, for instruction sets without byte masks.
#pragma once

namespace {

// Every size is even and at most 32. Fixed-size pieces avoid a call to memcpy in the loop.
INLINE void copy_few(char* to, const char* from, int bytes) {
    int done = 0;
#pragma GCC unroll 5
    for (int piece = TENSOROP_REGISTER_BYTES; piece >= 2; piece /= 2) {
        if (bytes & piece) {
            memcpy(to + done, from + done, piece);
            done += piece;
        }
    }
}

template <class Register> INLINE Register load_bytes(const void* p, int bytes) {
    char padded[2 * TENSOROP_REGISTER_BYTES] = {};
    copy_few(padded, (const char*)p, bytes);
    return load_register<Register>(padded);
}

template <class Register> INLINE void store_bytes(void* p, Register v, int bytes) {
    char padded[2 * TENSOROP_REGISTER_BYTES] = {};
    store_register(padded, v);
    copy_few((char*)p, padded, bytes);
}

}  // namespace
