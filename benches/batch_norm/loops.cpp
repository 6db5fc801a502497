// What the benchmark needs in native code besides oneDNN: OpenMP's threads for opdock, and batch norm's bare passes.

#include <omp.h>

#include <cstdint>

namespace {

// One cache line. The tensors start on one.
using Line = float __attribute__((vector_size(64)));

#ifdef __x86_64__
#define FOR_EACH_ISA __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define FOR_EACH_ISA
#endif

// A sum and a sum of products, as both directions need. Four chains hide the latency of the additions.
FOR_EACH_ISA float sums(const Line *x, const Line *factors, int64_t lines, float center) {
    Line linear[4] = {}, quadratic[4] = {};
    for (int64_t line = 0; line + 4 <= lines; line += 4) {
#pragma GCC unroll 4
        for (int chain = 0; chain < 4; chain++) {
            const Line distance = x[line + chain] - center;
            const Line factor = factors ? factors[line + chain] : distance;
            linear[chain] += factor;
            quadratic[chain] += factor * distance;
        }
    }
    Line total = {};
#pragma GCC unroll 4
    for (int chain = 0; chain < 4; chain++) total += linear[chain] + quadratic[chain];
    float result = 0;
    for (int lane = 0; lane < 16; lane++) result += total[lane];
    return result;
}

FOR_EACH_ISA void scale(const Line *x, const Line *second, Line *result, Line *copy, int64_t lines, float factor) {
    if (copy) {
        for (int64_t line = 0; line < lines; line++) result[line] = (x[line] + (copy[line] = second[line])) * factor;
    } else if (second) {
        for (int64_t line = 0; line < lines; line++) result[line] = (x[line] + second[line]) * factor;
    } else {
        for (int64_t line = 0; line < lines; line++) result[line] = x[line] * factor;
    }
}

}  // namespace

// One direction: sums over `x` and any `dy`, then a result from `x` and any `second` input, and any `copy` of that one.
// There are no channels, conversions or waits between the passes, so this is what the traffic costs with plain stores.
extern "C" void bare_passes(const Line *x, const Line *dy, const Line *second, Line *result, Line *copy,
                            int64_t bytes) {
    const int64_t lines = bytes / sizeof(Line);
#pragma omp parallel if (lines > 2048)
    {
        const int64_t share = lines / omp_get_num_threads(), first = share * omp_get_thread_num();
        const auto own = [&](auto *tensor) { return tensor ? tensor + first : nullptr; };
        scale(own(x), own(second), own(result), own(copy), share, sums(own(x), own(dy), share, 0.5f));
    }
}

// An `opdock_context::parallel_for` like the PyTorch binding's, so that every side runs on the same threads.
extern "C" int32_t on_openmp_threads(void *, int64_t count, void (*task)(void *, int64_t), void *task_data) {
#pragma omp parallel for schedule(static)
    for (int64_t index = 0; index < count; index++) task(task_data, index);
    return 0;
}
