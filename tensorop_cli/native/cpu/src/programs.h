// Runs the calls that engine/recording/ recorded, on the arrays of a later job.
#pragma once

#include <cfenv>
#include <cstdlib>

#include "threads.h"

// Mirrors `_Program` in native/cpu/program.py, which describes the words.
struct Program {
    int64_t stages, given, threads, shared_bytes, own_bytes;
    const int64_t *first_tiles, *first_words;
    const uint64_t* words;
};

namespace {

constexpr int OWN = 1, FIRST_GIVEN = 3, REGION_SHIFT = 56, MOST_ARGUMENTS = 64;

// The tiles of a stage do not depend on one another. `scratch` holds the shared region, each
// thread's own, and then a flag for each tile.
struct Stage final : Task {
    const Program& program;
    char* const* given;
    char* scratch;
    std::atomic<bool>* taken;
    int64_t first, tiles, threads;
    std::atomic<bool> overflowed{false};

    Stage(const Program& program, int64_t number, char* const* given, char* scratch)
        : program(program),
          given(given),
          scratch(scratch),
          taken((std::atomic<bool>*)(scratch + program.shared_bytes +
                                     program.threads * program.own_bytes)),
          first(program.first_tiles[number]),
          tiles(program.first_tiles[number + 1] - first),
          threads(smaller(program.threads, tiles)) {
        for (int64_t tile = 0; tile < tiles; tile++) new (taken + tile) std::atomic<bool>(false);
    }

    // A thread starts at the same tile each time, which its cache may still hold.
    void work(int thread) override {
        // The caller may flush subnormals to zero, and the bits must not depend on the thread.
        std::fenv_t before;
        std::fegetenv(&before);
        std::fesetenv(FE_DFL_ENV);
        for (int64_t i = 0; i < tiles; i++) {
            const int64_t tile = (thread * tiles / threads + i) % tiles;
            if (!taken[tile] && !taken[tile].exchange(true)) run(first + tile, thread);
        }
        if (std::fetestexcept(FE_OVERFLOW)) overflowed = true;
        std::fesetenv(&before);
    }

    void run(int64_t tile, int thread) const {
        const uint64_t* call = program.words + program.first_words[tile];
        for (; call < program.words + program.first_words[tile + 1]; call += 3 + call[1]) {
            uint64_t arguments[MOST_ARGUMENTS];
            for (uint64_t i = 0; i < call[1]; i++) {
                arguments[i] = call[2] >> i & 1 ? address(call[3 + i], thread) : call[3 + i];
            }
            ((void (*)(const void*))call[0])(arguments);
        }
    }

    uintptr_t address(uint64_t place, int thread) const {
        // Rounded, since an offset may be negative.
        const uint64_t region = (place + (1ull << (REGION_SHIFT - 1))) >> REGION_SHIFT;
        const char* start = region >= FIRST_GIVEN ? given[region - FIRST_GIVEN] : scratch;
        if (region == OWN) start += program.shared_bytes + thread * program.own_bytes;
        return (uintptr_t)start + (place - (region << REGION_SHIFT));
    }
};

}  // namespace

// Gives the flags that start the shared region. UNFINISHED if a kernel overflowed, there is no
// memory, or an array is not in the host's memory.
EXPORT int64_t tensorop_run_program(const Program* program, char* const* given) {
    constexpr int64_t UNFINISHED = -1;
    for (int64_t i = 0; i < program->given; i++) {
        if (!given[i]) return UNFINISHED;
    }
    const int64_t tiles = program->first_tiles[program->stages];
    const int64_t bytes = program->shared_bytes + program->threads * program->own_bytes + tiles;
    char* block = (char*)std::malloc(bytes + CACHE_LINE);
    if (!block) return UNFINISHED;
    char* scratch = block + -(uintptr_t)block % CACHE_LINE;
    store_register(scratch, int64_t(0));
    bool finished = true;
    for (int64_t number = 0; finished && number < program->stages; number++) {
        Stage stage(*program, number, given, scratch);
        helpers.share(stage, stage.threads);
        finished = !stage.overflowed;
    }
    const int64_t flags = load_register<int64_t>(scratch);
    std::free(block);
    return finished ? flags : UNFINISHED;
}
