// Built without sanitizers, which would take a switch of stacks for an exception.
#include "fibers.h"

#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <numeric>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include <sys/mman.h>

namespace stand_in {

Dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace {

constexpr unsigned WARP = 32, MAX_THREADS = 1024;
constexpr size_t STACK_BYTES = 128 << 10, GUARD_BYTES = 64 << 10;

enum class State { RUNNABLE, AT_WARP, AT_BARRIER, DONE };

struct Fiber {
    void *resume[5];
    bool started;
    State state;
    unsigned mask;
    unsigned long long offered, received[WARP];
};

Fiber fibers[MAX_THREADS];
void *scheduler[5];
const Kernel *running;
const void *running_params;
int barrier_line;
std::minstd_rand order_source;

std::map<std::string, Kernel> &kernels() {
    static auto &all = *new std::map<std::string, Kernel>;
    return all;
}

[[noreturn]] void fail(const std::string &what) {
    std::fprintf(stderr, "stand-in: %s, in block (%u, %u) of %s\n", what.c_str(), blockIdx.x, blockIdx.y,
                 running->name);
    std::abort();
}

// The builtins are far cheaper than swapcontext, which makes a system call.
__attribute__((noipa)) void jump(void **to) { __builtin_longjmp(to, 1); }

__attribute__((noipa)) void switch_fibers(void **from, void **to) {
    if (__builtin_setjmp(from) == 0) jump(to);
}

void suspend(State state) {
    Fiber &fiber = fibers[threadIdx.x];
    fiber.state = state;
    switch_fibers(fiber.resume, scheduler);
}

void fiber_main() {
    for (;;) {
        running->run(running_params);
        suspend(State::DONE);
    }
}

__attribute__((noipa)) void start_fiber() {
    void *mapping = mmap(nullptr, GUARD_BYTES + STACK_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char *stack = static_cast<char *>(mapping) + GUARD_BYTES;
    if (mapping == MAP_FAILED || mprotect(stack, STACK_BYTES, PROT_READ | PROT_WRITE) != 0) fail("no stack");
    static ucontext_t context;
    getcontext(&context);
    // Staggered, or the tops of all stacks would compete for the same cache sets.
    context.uc_stack = {stack, 0, STACK_BYTES - threadIdx.x % 64 * 448};
    makecontext(&context, fiber_main, 0);
    if (__builtin_setjmp(scheduler) == 0) setcontext(&context);
}

void resume(unsigned thread) {
    threadIdx = {thread, 0, 0};
    if (std::exchange(fibers[thread].started, true)) return switch_fibers(scheduler, fibers[thread].resume);
    start_fiber();
}

// Rising, falling or shuffled.
std::vector<unsigned long> some_order(unsigned long count) {
    std::vector<unsigned long> order(count);
    std::iota(order.begin(), order.end(), 0);
    const auto choice = order_source() % 3;
    if (choice == 1) std::reverse(order.begin(), order.end());
    if (choice == 2) std::shuffle(order.begin(), order.end(), order_source);
    return order;
}

// Completes one warp operation whose lanes have all arrived. Lanes that have left the kernel are not waited for.
bool release_lanes(Fiber *lanes, unsigned count) {
    bool waiting = false;
    for (unsigned lead = 0; lead < count; ++lead) {
        if (lanes[lead].state != State::AT_WARP) continue;
        waiting = true;
        unsigned arrived = 0, missing = 0;
        unsigned long long values[WARP];
        std::fill_n(values, WARP, ~0ull);
        for (unsigned lane = 0; lane < count; ++lane) {
            if (!(lanes[lead].mask >> lane & 1) || lanes[lane].state == State::DONE) continue;
            (lanes[lane].state == State::AT_WARP && lanes[lane].mask == lanes[lead].mask ? arrived : missing) |=
                1u << lane;
            values[lane] = lanes[lane].offered;
        }
        if (missing) continue;
        for (unsigned lane = 0; lane < count; ++lane) {
            if (!(arrived >> lane & 1)) continue;
            std::copy_n(values, WARP, lanes[lane].received);
            lanes[lane].state = State::RUNNABLE;
        }
        return true;
    }
    if (waiting) fail("a lane named in a warp operation's mask never arrives");
    return false;
}

void run_block() {
    const unsigned threads = blockDim.x;
    const auto lane_order = some_order(WARP);
    for (unsigned thread = 0; thread < threads; ++thread) fibers[thread].state = State::RUNNABLE;
    do {
        barrier_line = 0;
        for (const auto warp : some_order((threads + WARP - 1) / WARP)) {
            const unsigned first = warp * WARP, count = std::min(WARP, threads - first);
            do {
                for (const auto lane : lane_order) {
                    if (lane < count && fibers[first + lane].state == State::RUNNABLE) resume(first + lane);
                }
            } while (release_lanes(fibers + first, count));
        }
        for (unsigned thread = 0; thread < threads; ++thread) {
            if (fibers[thread].state == State::AT_BARRIER) fibers[thread].state = State::RUNNABLE;
        }
    } while (barrier_line != 0);
}

}  // namespace

bool add_kernel(const Kernel &kernel) { return kernels().emplace(kernel.name, kernel).second; }

const Kernel *find_kernel(const char *name) {
    const auto found = kernels().find(name);
    return found == kernels().end() ? nullptr : &found->second;
}

void run_grid(const Kernel &kernel, Dim3 blocks, unsigned threads, const void *params) {
    static std::mutex one_at_a_time;
    const std::lock_guard lock(one_at_a_time);
    running = &kernel;
    running_params = params;
    gridDim = blocks;
    blockDim = {threads, 1, 1};
    for (const auto block : some_order(1ul * blocks.x * blocks.y)) {
        blockIdx = {unsigned(block % blocks.x), unsigned(block / blocks.x), 0};
        run_block();
    }
}

void block_barrier(const char *file, int line) {
    if (barrier_line != 0 && barrier_line != line) {
        fail(std::string(file) + ": threads wait at different barriers, on lines " + std::to_string(barrier_line) +
             " and " + std::to_string(line));
    }
    barrier_line = line;
    suspend(State::AT_BARRIER);
}

const unsigned long long *warp_exchange(unsigned mask, unsigned long long value) {
    if (!(mask >> threadIdx.x % WARP & 1)) fail("a lane is not in the mask of its own warp operation");
    Fiber &fiber = fibers[threadIdx.x];
    fiber.mask = mask;
    fiber.offered = value;
    suspend(State::AT_WARP);
    return fiber.received;
}

}  // namespace stand_in
