// Threads that stay alive between calls, and help the calling thread with its task.
#pragma once

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>

#include <atomic>
#include <new>

namespace {

struct Task {
    // Takes parts of the task until none is left, so any one thread can do all of it.
    virtual void work(int thread) = 0;
};

// Waking a thread takes about as long as an op on a megabyte, so it stays awake for the next task.
constexpr int64_t NANOSECONDS_AWAKE = 300'000;
constexpr int MOST_HELPERS = 1023;
constexpr size_t STACK_BYTES = 8 << 20;

inline int64_t nanoseconds() {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1'000'000'000LL + now.tv_nsec;
}

class alignas(128) Helper {
  public:
    explicit Helper(int number) : number(number) {}

    bool start() {
        // Signals are for the interpreter's own threads. A new thread inherits this mask.
        sigset_t all, before;
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &before);
        pthread_attr_t attributes;
        pthread_attr_init(&attributes);
        pthread_attr_setstacksize(&attributes, STACK_BYTES);
        pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
        pthread_t thread;
        auto serve = [](void* self) -> void* { ((Helper*)self)->serve(); };
        const bool started = pthread_create(&thread, &attributes, serve, this) == 0;
        pthread_attr_destroy(&attributes);
        pthread_sigmask(SIG_SETMASK, &before, nullptr);
        return started;
    }

    void ask(Task& wanted) {
        task = &wanted;
        state = ASKED;
        if (!asleep) return;
        // Once the lock is free, the helper has either seen the state or begun to wait.
        pthread_mutex_lock(&lock);
        pthread_mutex_unlock(&lock);
        pthread_cond_signal(&woken);
    }

    // Withdraws the task if the helper has not begun it, and otherwise waits.
    void finish() {
        State expected = ASKED;
        if (state.compare_exchange_strong(expected, IDLE)) return;
        while (state != IDLE) sched_yield();
    }

  private:
    enum State { IDLE, ASKED, WORKING };

    const int number;
    Task* task = nullptr;
    std::atomic<State> state{IDLE};
    std::atomic<bool> asleep{false};
    pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_cond_t woken = PTHREAD_COND_INITIALIZER;

    [[noreturn]] void serve() {
        for (;;) {
            const int64_t end = nanoseconds() + NANOSECONDS_AWAKE;
            while (state != ASKED && nanoseconds() < end) sched_yield();
            State expected = ASKED;
            if (!state.compare_exchange_strong(expected, WORKING)) {
                sleep();
                continue;
            }
            task->work(number);
            state = IDLE;
        }
    }

    void sleep() {
        pthread_mutex_lock(&lock);
        asleep = true;
        if (state != ASKED) pthread_cond_wait(&woken, &lock);
        asleep = false;
        pthread_mutex_unlock(&lock);
    }
};

class Helpers {
  public:
    // A fork's child has none of the threads, and starts its own.
    Helpers() {
        pthread_atfork(nullptr, nullptr, [] { count = 0, in_use = false; });
    }

    // While another caller has the helpers, this one works alone.
    void share(Task& task, int threads) {
        if (threads == 1 || in_use.exchange(true)) return task.work(0);
        while (count < threads - 1 && count < MOST_HELPERS && add()) count++;
        const int asked = count < threads - 1 ? count : threads - 1;
        for (int i = 0; i < asked; i++) at(i)->ask(task);
        task.work(0);
        for (int i = 0; i < asked; i++) at(i)->finish();
        in_use = false;
    }

  private:
    static inline int count = 0;
    static inline std::atomic<bool> in_use{false};
    alignas(Helper) static inline char room[MOST_HELPERS][sizeof(Helper)];

    static Helper* at(int i) { return (Helper*)room[i]; }
    static bool add() { return (new (room[count]) Helper(count + 1))->start(); }
} helpers;

}  // namespace
