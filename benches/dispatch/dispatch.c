// Dispatches a three-tensor call to an empty kernel. Usage: dispatch DIMENSIONS CALLS

#define _POSIX_C_SOURCE 200809L

#include <time.h>

#include "../../tests/c/check.h"

static opdock_status empty(void *user, const opdock_call *call, const void *args) {
    (void)user, (void)call, (void)args;
    return OPDOCK_OK;
}

// The profiler counts from here, so that set-up is left out.
__attribute__((noinline)) void measured(const opdock_op *op, const opdock_context *context, void *args, long calls) {
    while (calls--) OK(opdock_dispatch(op, context, args));
}

int main(int count, char **arguments) {
    CHECK(count == 3);
    const int32_t ndim = atoi(arguments[1]);
    const long calls = atol(arguments[2]);
    const opdock_op *op = define("bench::add(tensor left, tensor right, out tensor sum)");
    const opdock_kernel_desc desc = kernel("bench::add", "cpu", empty, 3);
    OK(opdock_kernel_register(&desc));

    static float data[3][120];
    const int64_t shape[] = {2, 3, 4, 5}, strides[] = {60, 20, 5, 1};
    const opdock_context context = context_on("cpu");
    opdock_tensor tensors[3];
    for (int index = 0; index < 3; index++) {
        tensors[index] = f32_on(&context, data[index], ndim, shape + 4 - ndim);
        tensors[index].strides = strides + 4 - ndim;
    }
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    measured(op, &context, ARGS(SLOT(&tensors[0]), SLOT(&tensors[1]), SLOT(&tensors[2])), calls);
    clock_gettime(CLOCK_MONOTONIC, &end);
    printf("%.1f\n", (1e9 * (double)(end.tv_sec - start.tv_sec) + (double)(end.tv_nsec - start.tv_nsec)) / calls);
    return 0;
}
