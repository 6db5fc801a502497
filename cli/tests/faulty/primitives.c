// Puts a faulty kernel in front of each of sim's.

#include "primitives.h"

static const opdock_host *real_host;

static struct {
    const char *op;
    opdock_kernel_fn faulty;
    opdock_kernel_desc sound;
} kernels[] = {
    {.op = "map", .faulty = faulty_map},         {.op = "map_reduce", .faulty = faulty_map_reduce},
    {.op = "matmul", .faulty = faulty_matmul},   {.op = "gather", .faulty = faulty_gather},
    {.op = "scatter", .faulty = faulty_scatter},
};

static opdock_status register_in_front(opdock_registrar *registrar, const opdock_kernel_desc *desc) {
    size_t at = 0;
    while (strcmp(kernels[at].op, desc->op) != 0) at++;
    kernels[at].sound = *desc;
    opdock_kernel_desc spoiled = *desc;
    spoiled.device_kind = "faulty";
    if (has("has_no_cosine")) spoiled.opcodes &= ~OPDOCK_OPCODE_BIT(OPDOCK_OPCODE_COS);
    spoiled.run = kernels[at].faulty;
    spoiled.user = &kernels[at].sound;
    return real_host->kernel_register(registrar, &spoiled);
}

void register_primitives(opdock_registrar *registrar) {
    real_host = sim_host;
    opdock_host intercepted = *real_host;
    intercepted.kernel_register = register_in_front;
    sim_host = &intercepted;
    sim_register_primitives(registrar);
    sim_host = real_host;
}

opdock_status run_sound(void *kernel, const opdock_call *call, const void *args) {
    const opdock_kernel_desc *desc = kernel;
    return desc->run(desc->user, call, args);
}

const opdock_tensor *copy_view(view *copy, const opdock_tensor *original) {
    copy->tensor = *original;
    copy->tensor.shape = memcpy(copy->shape, original->shape, original->ndim * sizeof(int64_t));
    copy->tensor.strides = memcpy(copy->strides, original->strides, original->ndim * sizeof(int64_t));
    if (has("keeps_24_bits_of_an_offset")) copy->tensor.byte_offset %= 1 << 24;
    for (int dim = 0; dim < original->ndim && has("keeps_24_bits_of_a_stride"); dim++) copy->strides[dim] %= 1 << 24;
    return &copy->tensor;
}

void flip(view *copy, int dim) {
    copy->tensor.byte_offset += (copy->shape[dim] - 1) * copy->strides[dim] * (copy->tensor.dtype.bits / 8);
    copy->strides[dim] *= -1;
}

const opdock_list *copy_views(views *copy, const opdock_list *original) {
    const opdock_tensor *const *items = original->items;
    for (int64_t at = 0; at < original->count; at++) copy->items[at] = copy_view(&copy->views[at], items[at]);
    copy->list = (opdock_list){sizeof copy->list, original->count, copy->items};
    return &copy->list;
}
