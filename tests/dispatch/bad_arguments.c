// Bad arguments get a status and a message that names the cause, and nothing is written.

#include "../support/check.h"

// Integers and floats travel apart, so these cover every function's parameters.
typedef opdock_status (*any_function)(void *, void *, void *, void *, void *, void *, void *, void *, void *, void *,
                                      void *, void *, double, double);

static void call_with_zeros(const char *name, void (*function)(void)) {
    // These return no status, or do something useful with NULL.
    const char *accepting[] = {"_abi_",    "_last_error", "_status_name", "_fail",
                               "_destroy", "_logger_set", "_tolerance",   "_on_demand"};
    int accepts = 0;
    for (size_t index = 0; index < sizeof accepting / sizeof *accepting; index++) {
        accepts |= strstr(name, accepting[index]) != NULL;
    }
    opdock_fail(OPDOCK_INTERNAL, "an older failure");
    opdock_status status = ((any_function)function)(0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0);
    const char *message = opdock_last_error();
    int names_cause = strstr(message, "NULL") || strstr(message, "unknown");
    CHECK(accepts || (status == OPDOCK_INVALID_ARGUMENT && names_cause), "%s", name);
}

static void every_function_survives_nulls(void) {
#define CALL_WITH_ZEROS(name) call_with_zeros(#name, (void (*)(void))name);
    OPDOCK_FUNCTIONS(CALL_WITH_ZEROS)
}

static void tensors(void) {
    opdock_context cpu = context_on("cpu"), sim = context_on("sim:1");
    float data[6] = {1, 2, 3, 4, 5, 6}, results[6] = {7, 7, 7, 7, 7, 7};
    const opdock_tensor input = f32_on(&cpu, data, 2, DIMS(2, 3));
    const opdock_tensor mean = f32_on(&cpu, results, 1, DIMS(3)), invstd = f32_on(&cpu, results + 3, 1, DIMS(3));
    opdock_tensor bad;
#define BAD_INPUT(change, text) \
    bad = input, change;        \
    REFUSED(opdock_batch_norm_stats(&cpu, &bad, 1e-5, &mean, &invstd), "batch_norm_stats: argument 'input': " text)
#define BAD_MEAN(change, text) \
    bad = mean, change;        \
    REFUSED(opdock_batch_norm_stats(&cpu, &input, 1e-5, &bad, &invstd), text)

    REFUSED(opdock_batch_norm_stats(&cpu, NULL, 1e-5, &mean, &invstd), "argument 'input': it is NULL");
    BAD_INPUT(bad.data = NULL, "its data is NULL");
    BAD_INPUT(bad.shape = NULL, "its shape is NULL");
    BAD_INPUT(bad.ndim = -1, "expected 0 to 16 dimensions, got -1");
    BAD_INPUT(bad.ndim = 1, "expected f16, bf16, f32 or f64 with 2 to 5 dimensions, got f32[2]");
    BAD_INPUT(bad.dtype = OPDOCK_I32, "expected f16, bf16, f32 or f64 with 2 to 5 dimensions, got i32[2, 3]");
    BAD_INPUT(bad.dtype.lanes = 4, "expected a dtype of one lane");
    BAD_INPUT(bad.dtype.bits = 0, "expected a dtype of one lane");
    BAD_INPUT(bad.device.device_type = OPDOCK_LOCATION_CUDA, "expected a tensor on the host");
    BAD_INPUT(bad.byte_offset = 2, "f32 needs 4-byte alignment");
    BAD_INPUT(bad.shape = DIMS(-2, 3), "its shape [-2, 3] has a negative size");
    BAD_INPUT(bad.shape = DIMS(INT64_MAX / 2, 3), "the size of its shape");
    BAD_INPUT((bad.shape = DIMS(1LL << 61, 3), bad.strides = DIMS(0, 0)), "the size of its shape");
    BAD_INPUT(bad.strides = DIMS(INT64_MAX, 1), "its shape [2, 3], strides");
    BAD_INPUT(bad.strides = DIMS(INT64_MIN, 1), "its shape [2, 3], strides");
    BAD_INPUT(bad.byte_offset = UINT64_MAX - 3, "its shape [2, 3], strides");
    BAD_MEAN(bad.shape = DIMS(2), "argument 'mean': expected f32[3], got f32[2]");
    BAD_MEAN(bad.dtype = OPDOCK_F16, "argument 'mean': expected f32[3], got f16[3]");
    BAD_MEAN(bad.strides = DIMS(0), "argument 'mean': it is written, but its strides put several elements");
    BAD_MEAN(bad.data = results + 2, "arguments 'mean' and 'invstd' overlap in memory");
    BAD_MEAN(bad.data = data + 3, "arguments 'input' and 'mean' overlap in memory");
    REFUSED(opdock_batch_norm_stats(&cpu, &input, -1, &mean, &invstd), "argument 'eps': expected a finite number");
    REFUSED(opdock_batch_norm_stats(&sim, &input, 1e-5, &mean, &invstd), "expected a tensor on sim:1");

    bad = input, bad.strides = DIMS(1, 2);
    REFUSED(opdock_batch_norm_elemt(&cpu, &input, NULL, NULL, &mean, &invstd, &bad), "without being the same view");
    for (int index = 0; index < 6; index++) CHECK(data[index] == (float)index + 1 && results[index] == 7);
}

static void handles_and_structs(void) {
    opdock_context cpu = context_on("cpu"), bad = cpu;
    const opdock_op *op = NULL;
    FAILS(opdock_op_find("batch_norm", &op), OPDOCK_NOT_FOUND, "no operator is named \"batch_norm\"");
    FAILS(opdock_device_find("sim:9", &bad.device), OPDOCK_NOT_FOUND, "the devices are cpu:0");
    FAILS(opdock_device_at(-1, &bad.device), OPDOCK_NOT_FOUND, "there is no device -1");
    REFUSED(opdock_op_find("\xff", &op), "not UTF-8");
    OK(opdock_op_find("batch_norm_stats", &op));
    REFUSED(opdock_dispatch(op, &cpu, NULL), "args is NULL");
    REFUSED(opdock_dispatch(op, &cpu, ARGS(0)), "which is 40 for this operator; got 16");
    REFUSED(opdock_dispatch((const opdock_op *)cpu.device, &cpu, ARGS(0)), "op is not an opdock_op");
    bad.struct_size = 0;
    REFUSED(opdock_context_synchronize(&bad), "context.struct_size must be");

    struct {
        opdock_context known;
        uint64_t newer;
    } later = {cpu, 0};
    later.known.struct_size = sizeof later;
    OK(opdock_context_synchronize(&later.known));
    later.newer = 1;
    FAILS(opdock_context_synchronize(&later.known), OPDOCK_UNSUPPORTED, "newer than this library");

    struct {
        opdock_op_info known;
        uint64_t newer, beyond;
    } info = {{.struct_size = sizeof info.known + 8}, 1, 1};
    OK(opdock_op_describe(op, &info.known));
    CHECK(info.known.struct_size == sizeof info.known + 8 && info.known.argument_count == 4);
    CHECK(info.newer == 0 && info.beyond == 1);
}

static void memory(void) {
    opdock_context sim = context_on("sim");
    void *base = NULL;
    char host[8];
    REFUSED(opdock_memory_allocate(&sim, 8, 48, OPDOCK_MEMORY_DEVICE, &base), "power of two");
    REFUSED(opdock_memory_allocate(&sim, 8, 0, 7, &base), "unknown memory kind 7");
    FAILS(opdock_memory_allocate(&sim, UINT64_MAX, 0, 0, &base), OPDOCK_OUT_OF_MEMORY, "cannot allocate");
    FAILS(opdock_memory_allocate(&sim, 1ULL << 50, 0, 0, &base), OPDOCK_OUT_OF_MEMORY, "sim:0 allocate: cannot");
    OK(opdock_memory_allocate(&sim, 8, 0, OPDOCK_MEMORY_DEVICE, &base));
    REFUSED(opdock_memory_copy(&sim, base, 0, host, 0, 8, 0), "unknown copy direction");
    REFUSED(opdock_memory_copy(&sim, base, 0, NULL, 0, 8, OPDOCK_COPY_TO_DEVICE), "from NULL");
    REFUSED(opdock_memory_copy(&sim, base, UINT64_MAX, host, 0, 8, OPDOCK_COPY_TO_DEVICE), "overflow");
    REFUSED(opdock_memory_copy(&sim, base, 2, base, 0, 4, OPDOCK_COPY_ON_DEVICE), "overlap");
    const opdock_device *peer = context_on("sim:1").device, *cpu = context_on("cpu").device;
    REFUSED(opdock_memory_copy_from_peer(&sim, base, 0, NULL, base, 0, 8), "peer");
    REFUSED(opdock_memory_copy_from_peer(&sim, base, 0, sim.device, base, 0, 8), "the context's own device");
    REFUSED(opdock_memory_copy_from_peer(&sim, base, 0, peer, NULL, 0, 8), "from NULL");
    FAILS(opdock_memory_copy_from_peer(&sim, base, 0, cpu, host, 0, 8), OPDOCK_UNSUPPORTED, "no direct copy from cpu");
    OK(opdock_memory_free(&sim, base, OPDOCK_MEMORY_DEVICE));
    OK(opdock_context_synchronize(&sim));
}

int main(void) {
    every_function_survives_nulls();
    tensors();
    handles_and_structs();
    memory();
    return 0;
}
