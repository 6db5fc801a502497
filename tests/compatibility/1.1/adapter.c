// An adapter as it was written for ABI 1.1: two devices that reach each other, a fixed library for `map`, a kernel for
// a layer, and a composite of its own. It declines all but f32.

#define _POSIX_C_SOURCE 200809L

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "opdock_adapter.h"

static const opdock_host *host;

static opdock_status allocate(void *user, uint64_t bytes, uint64_t alignment, int32_t kind, void *stream, void **out) {
    (void)user, (void)kind, (void)stream;
    if (posix_memalign(out, alignment < 16 ? 16 : alignment, bytes) == 0) return OPDOCK_OK;
    return host->fail(OPDOCK_OUT_OF_MEMORY, "no memory is left");
}

static opdock_status release(void *user, void *base, int32_t kind, void *stream) {
    (void)user, (void)kind, (void)stream;
    free(base);
    return OPDOCK_OK;
}

static opdock_status copy(void *user, void *to, uint64_t to_offset, const void *from, uint64_t from_offset,
                          uint64_t bytes, int32_t direction, void *stream) {
    (void)user, (void)direction, (void)stream;
    memcpy((char *)to + to_offset, (const char *)from + from_offset, bytes);
    return OPDOCK_OK;
}

static opdock_status copy_from_peer(void *user, void *to, uint64_t to_offset, void *peer, const void *from,
                                    uint64_t from_offset, uint64_t bytes, void *stream) {
    (void)peer;
    return copy(user, to, to_offset, from, from_offset, bytes, OPDOCK_COPY_ON_DEVICE, stream);
}

static const opdock_tensor *item(const opdock_list *tensors, int64_t index) {
    return ((const opdock_tensor *const *)tensors->items)[index];
}

static int is_f32(const opdock_tensor *tensor, int32_t ndim) {
    return tensor->ndim == ndim && opdock_dtype_equal(tensor->dtype, OPDOCK_F32);
}

static float *at(const opdock_tensor *tensor, int64_t first, int64_t second) {
    float *start = (float *)((char *)tensor->data + tensor->byte_offset);
    return start + first * tensor->strides[0] + (tensor->ndim > 1 ? second * tensor->strides[1] : 0);
}

#define OPCODES (OPDOCK_OPCODES_BASIC | OPDOCK_OPCODE_BIT(OPDOCK_OPCODE_TANH))

static opdock_status map_step(void *user, const opdock_call *call, const void *slots) {
    (void)user, (void)call;
    const opdock_map_args *args = slots;
    const opdock_program *program = args->program;
    if (program->outputs != 1 || program->count > program->inputs + 2 || (program->opcodes & ~OPCODES)) {
        return host->fail(OPDOCK_INTERNAL, "this is not a single step of the opcodes that were named");
    }
    const opdock_tensor *output = item(args->outputs, 0);
    const int32_t opcode = program->instructions[program->inputs].opcode;
    int is_known = is_f32(output, 1) && (opcode == OPDOCK_OPCODE_SCALAR || opcode == OPDOCK_OPCODE_ADD ||
                                         opcode == OPDOCK_OPCODE_MULTIPLY || opcode == OPDOCK_OPCODE_TANH);
    for (int64_t slot = 0; slot < program->inputs; slot++) is_known &= is_f32(item(args->inputs, slot), 1);
    if (!is_known) return host->fail(OPDOCK_UNSUPPORTED, "only fills, sums, products and tanh of f32 vectors");

    for (int64_t index = 0; index < output->shape[0]; index++) {
        float operands[2] = {0, 0}, *result = at(output, index, 0);
        for (int64_t slot = 0; slot < program->inputs; slot++) operands[slot] = *at(item(args->inputs, slot), index, 0);
        if (opcode == OPDOCK_OPCODE_SCALAR) *result = (float)*(const double *)args->reals->items;
        if (opcode == OPDOCK_OPCODE_ADD) *result = operands[0] + operands[1];
        if (opcode == OPDOCK_OPCODE_MULTIPLY) *result = operands[0] * operands[1];
        if (opcode == OPDOCK_OPCODE_TANH) *result = tanhf(operands[0]);
    }
    return OPDOCK_OK;
}

static opdock_status softmax(void *user, const opdock_call *call, const void *slots) {
    (void)user, (void)call;
    const opdock_softmax_args *args = slots;
    if (!is_f32(args->input, 2) || !is_f32(args->output, 2) || args->dimension != 1 || args->flags) {
        return host->fail(OPDOCK_UNSUPPORTED, "only the rows of an f32 matrix");
    }
    const int64_t columns = args->input->shape[1];
    for (int64_t row = 0; row < args->input->shape[0]; row++) {
        double largest = -INFINITY, sum = 0;
        for (int64_t column = 0; column < columns; column++) largest = fmax(largest, *at(args->input, row, column));
        for (int64_t column = 0; column < columns; column++) sum += exp(*at(args->input, row, column) - largest);
        for (int64_t column = 0; column < columns; column++) {
            *at(args->output, row, column) = (float)(exp(*at(args->input, row, column) - largest) / sum);
        }
    }
    return OPDOCK_OK;
}

typedef struct fourth_power_args {
    uint64_t size;
    const opdock_tensor *input, *output;
} fourth_power_args;

// Squares a row-major f32 vector into scratch memory, and that into the output.
static opdock_status fourth_power(void *user, const opdock_call *call, const void *slots) {
    (void)user;
    const fourth_power_args *args = slots;
    const opdock_instruction square[] = {{.opcode = OPDOCK_OPCODE_LOAD, .dtype = OPDOCK_F32},
                                         {.opcode = OPDOCK_OPCODE_MULTIPLY, .dtype = OPDOCK_F32},
                                         {.opcode = OPDOCK_OPCODE_STORE, .dtype = OPDOCK_F32, .operands = {1}}};
    opdock_tensor middle = {.ndim = 1, .dtype = OPDOCK_F32, .shape = args->input->shape};
    const opdock_tensor *chain[] = {args->input, &middle, args->output};
    opdock_map_args step = {.struct_size = sizeof step};
    const opdock_op *map;
    opdock_status status = host->op_find("map", &map);
    if (status == OPDOCK_OK) status = host->program_create(square, 3, &step.program);
    if (status == OPDOCK_OK) status = host->context_location(call->context, &middle.device);
    if (status == OPDOCK_OK) status = host->scratch_allocate(call->context, 4 * middle.shape[0], &middle.data);
    if (status != OPDOCK_OK) return status;
    for (int link = 0; link < 2 && status == OPDOCK_OK; link++) {
        const opdock_list inputs = {sizeof inputs, 1, &chain[link]}, outputs = {sizeof outputs, 1, &chain[link + 1]};
        step.inputs = &inputs;
        step.outputs = &outputs;
        status = host->dispatch(map, call->context, &step);
    }
    host->scratch_free(call->context, middle.data);
    return status;
}

opdock_status opdock_adapter_init(const opdock_host *library, opdock_registrar *registrar) {
    host = library;
    opdock_status status = host->adapter_declare(registrar, OPDOCK_ABI_MAJOR, OPDOCK_ABI_MINOR, "frozen");
    if (status != OPDOCK_OK) return status;
    const opdock_device_desc device = {.struct_size = sizeof device,
                                       .kind = "frozen",
                                       .allocate = allocate,
                                       .free = release,
                                       .copy = copy,
                                       .copy_from_peer = copy_from_peer};
    const opdock_op_desc op = {.struct_size = sizeof op,
                               .schema = "frozen::fourth_power(tensor input, out tensor output)"};
    opdock_kernel_desc kernels[] = {
        {.op = "map", .device_kind = "frozen", .run = map_step, .args_size = sizeof(opdock_map_args),
         .flags = OPDOCK_KERNEL_SINGLE_STEPS, .opcodes = OPCODES},
        {.op = "softmax", .device_kind = "frozen", .run = softmax, .args_size = sizeof(opdock_softmax_args)},
        {.op = "frozen::fourth_power", .run = fourth_power, .args_size = sizeof(fourth_power_args)},
    };
    host->device_register(registrar, &device);
    host->device_register(registrar, &device);
    host->op_define(registrar, &op);
    for (size_t index = 0; index < sizeof kernels / sizeof *kernels; index++) {
        kernels[index].struct_size = sizeof *kernels;
        status = host->kernel_register(registrar, &kernels[index]);
    }
    return status;
}
