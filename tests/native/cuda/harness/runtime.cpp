// Runs a CUDA kernel on one core: a fibre for each thread, and one block at a time.
//
// Kernels are compiled with GCC's sanitizer instrumentation, but linked to the hooks below. So
// every access is checked: for its bounds and alignment, and in shared memory for races and for
// reading what was never written.

#include <setjmp.h>
#include <ucontext.h>

#include <cstdint>
#include <cstring>

#include "cuda.h"

Dimensions threadIdx, blockIdx, blockDim, gridDim;
extern "C" __attribute__((visibility("hidden"))) char __ehdr_start, _end;  // Of this library.

namespace {

constexpr unsigned WARP = 32, MAX_THREADS = 1024, MAX_SHARED = 256 << 10, STACK = 32 << 10;
constexpr int NOBODY = -1, SEVERAL = -2;

enum class Waiting { SHUFFLE, BARRIER, FINISHED };

struct Fibre {
    jmp_buf place;
    Waiting waiting;
    unsigned shuffles;
    double offered[2];  // Alternately, so that a lane may run one shuffle ahead of the next.
    alignas(16) char stack[STACK];
};

// Who has touched two bytes of shared memory since the last barrier.
struct Use {
    uint64_t interval;
    int writer, reader;
};

struct Range {
    uintptr_t start, size;
    bool holds(uintptr_t at, size_t count) const {
        return at >= start && at + count <= start + size;
    }
};

Fibre fibres[MAX_THREADS];
unsigned started;
jmp_buf scheduler, abandoned;
void (*body)(const void*);
alignas(16) char argument[512], shared[MAX_SHARED];
Use uses[MAX_SHARED / 2];
bool written[MAX_SHARED / 2];
uint64_t interval;
unsigned shared_bytes, range_count;
const Range* ranges;
const char* fault;

[[noreturn]] void fail(const char* why) {
    fault = why;
    started = 0;  // The fibres are left in mid-kernel.
    _longjmp(abandoned, 1);
}

void wait_for(Waiting what) {
    Fibre& self = fibres[threadIdx.x];
    self.waiting = what;
    if (!_setjmp(self.place)) _longjmp(scheduler, 1);
}

void fibre_main() {
    for (;;) {
        wait_for(Waiting::FINISHED);
        body(argument);
    }
}

// swapcontext makes a system call, so a context serves only to get onto the new stack.
void start(unsigned thread) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {fibres[thread].stack, 0, STACK};
    makecontext(&context, fibre_main, 0);
    threadIdx.x = thread;
    if (!_setjmp(scheduler)) setcontext(&context);
}

void resume(unsigned thread) {
    threadIdx.x = thread;
    if (!_setjmp(scheduler)) _longjmp(fibres[thread].place, 1);
}

Waiting run_warp(unsigned first) {
    for (;;) {
        for (unsigned lane = 0; lane < WARP; lane++) resume(first + lane);
        const Waiting waiting = fibres[first].waiting;
        for (unsigned lane = 1; lane < WARP; lane++) {
            if (fibres[first + lane].waiting != waiting) {
                fail("a warp diverged at a shuffle or barrier");
            }
        }
        if (waiting != Waiting::SHUFFLE) return waiting;
    }
}

void run_block() {
    memset(written, 0, shared_bytes / 2);
    for (unsigned thread = 0; thread < blockDim.x; thread++) fibres[thread].shuffles = 0;
    for (Waiting waiting = Waiting::BARRIER; waiting == Waiting::BARRIER;) {
        interval++;
        waiting = run_warp(0);
        for (unsigned first = WARP; first < blockDim.x; first += WARP) {
            if (run_warp(first) != waiting) fail("a warp missed a barrier");
        }
    }
}

void check_shared(unsigned at, size_t count, bool writes) {
    if (at + count > shared_bytes) fail("out of bounds in shared memory");
    const int self = threadIdx.x;
    for (unsigned i = at / 2; i < (at + count + 1) / 2; i++) {
        Use& use = uses[i];
        if (use.interval != interval) use = {interval, NOBODY, NOBODY};
        const bool others_read = use.reader != NOBODY && use.reader != self;
        if ((use.writer != NOBODY && use.writer != self) || (writes && others_read)) {
            fail("a race in shared memory");
        }
        if (!writes && !written[i]) fail("a read of shared memory that was never written");
        if (writes) use.writer = self, written[i] = true;
        else use.reader = others_read ? SEVERAL : self;
    }
}

inline void check(void* address, size_t count, bool writes) {
    const uintptr_t at = (uintptr_t)address, in_shared = at - (uintptr_t)shared;
    if (in_shared < MAX_SHARED) return check_shared(in_shared, count, writes);
    if (address >= &__ehdr_start && address < &_end) return;
    for (unsigned i = 0; i < range_count; i++) {
        if (ranges[i].holds(at, count)) return;
    }
    fail("out of bounds in global memory");
}

}  // namespace

void __syncthreads() { wait_for(Waiting::BARRIER); }

double __shfl_xor_sync(unsigned mask, double value, int lanes) {
    if (mask != ~0u || lanes >= int(WARP)) fail("a shuffle that is not within one whole warp");
    const unsigned self = threadIdx.x, turn = fibres[self].shuffles++ % 2;
    fibres[self].offered[turn] = value;
    wait_for(Waiting::SHUFFLE);
    return fibres[self ^ lanes].offered[turn];
}

char* shared_memory() { return shared; }

extern "C" {

struct Launch {
    void (*kernel)(const void*);
    const void* argument;
    const Range* ranges;  // The allocations that the argument points into.
    unsigned argument_bytes, range_count, first_block, blocks, threads, shared_bytes;
};

// Returns the first fault, or null. Blocks run last to first: no kernel may count on their order.
__attribute__((visibility("default"))) const char* launch(const Launch* l) {
    if (l->threads % WARP || l->threads > MAX_THREADS) return "a block that is not whole warps";
    memcpy(argument, l->argument, l->argument_bytes);
    body = l->kernel, ranges = l->ranges, range_count = l->range_count;
    gridDim.x = l->blocks, blockDim.x = l->threads, shared_bytes = l->shared_bytes;
    if (_setjmp(abandoned)) return fault;
    for (; started < l->threads; started++) start(started);
    for (blockIdx.x = l->blocks; blockIdx.x-- > l->first_block;) run_block();
    return nullptr;
}

#define HOOKS(size)                                                 \
    void __tsan_read##size(void* at) { check(at, size, false); }    \
    void __tsan_write##size(void* at) { check(at, size, true); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(void* at, size_t size) { check(at, size, false); }
void __tsan_write_range(void* at, size_t size) { check(at, size, true); }
void __tsan_init() {}
void __ubsan_handle_type_mismatch_v1(void*, void*) { fail("a misaligned access"); }
}
