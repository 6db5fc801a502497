// The bare loop of the embedding benchmark, and the threads that it shares with both libraries.

#include <stdbool.h>
#include <stdint.h>

enum { LINE = 64, BURST = 64, TO_LEVEL_2 = 2 };

// A context's `parallel_for` on torch's OpenMP threads, as in the Python package.
int32_t parallel_for(void *user, int64_t count, void (*task)(void *, int64_t), void *data) {
    (void)user;
#pragma omp parallel for schedule(dynamic)
    for (int64_t index = 0; index < count; index++) task(data, index);
    return 0;
}

// The least that a kernel asks of memory: one byte of each cache line of some rows, with no arithmetic.
void visit_rows(const uintptr_t *rows, int64_t count, int64_t bytes, bool write) {
#pragma omp parallel for schedule(static)
    for (int64_t start = 0; start < count; start += BURST) {
        for (int64_t at = start + BURST; at < start + 2 * BURST && at < count; at++) {
            for (int64_t offset = 0; offset < bytes; offset += LINE) {
                __builtin_prefetch((const void *)(rows[at] + offset), 0, TO_LEVEL_2);
            }
            __builtin_prefetch((const void *)(rows[at] + bytes - 1), 0, TO_LEVEL_2);
        }
        for (int64_t at = start; at < start + BURST && at < count; at++) {
            volatile char *row = (volatile char *)rows[at];
            for (int64_t offset = 0; offset < bytes; offset += LINE) {
                const char value = row[offset];
                if (write) row[offset] = value;
            }
        }
    }
}
