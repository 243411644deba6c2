// Reading and writing evenly spaced runs of a file. From Python, threads would pass the
// interpreter's lock back and forth at every system call.
#pragma once

#include <unistd.h>

// Stops at the first run that is not moved whole, and returns how many were. The caller takes over
// from there, and finds out why.
EXPORT int64_t tensorop_move_runs(int descriptor, int writing, char* runs, int64_t count,
                                  int64_t bytes, int64_t position, int64_t stride) {
    for (int64_t i = 0; i < count; i++, runs += bytes, position += stride) {
        ssize_t moved = writing ? pwrite(descriptor, runs, bytes, position)
                                : pread(descriptor, runs, bytes, position);
        if (moved != bytes) return i;
    }
    return count;
}
