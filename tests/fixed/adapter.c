// A chip that has only a fixed library: one basic operation at a time, no f64, and handles for memory. The reference
// kernels do its arithmetic, once this file has found the call to be one that the header promises. Any other call fails
// with OPDOCK_INTERNAL, and a tensor that leaves its allocation aborts.
//
// -DHAS_F64 and -DWHOLE_PROGRAMS each lift one of the limits. With the latter, -DLIMITED adds limits of another kind:
// it declines long programs, outputs at an odd element, and matrices that are not row-major.

#define _POSIX_C_SOURCE 200809L

#include "../../adapters/reference/reference.h"

#ifndef NAME
#define NAME "fixed"
#endif
#ifndef HAS_F64
#define HAS_F64 0
#endif
#ifndef WHOLE_PROGRAMS
#define WHOLE_PROGRAMS 0
#endif
#ifndef LIMITED
#define LIMITED 0
#endif

// The device is the three-function one.
#define MAX_HANDLES 65536
#define opdock_adapter_init register_device
#include "../support/handles.c"
#undef opdock_adapter_init

// The tensors of one call, with addresses for their handles.
typedef struct mapping {
    opdock_tensor tensors[OPDOCK_MAX_INPUTS + OPDOCK_MAX_OUTPUTS + 1];
    const opdock_tensor *items[OPDOCK_MAX_INPUTS + OPDOCK_MAX_OUTPUTS + 1];
    opdock_list lists[2];
    int tensor_count, list_count, has_f64;
} mapping;

static const opdock_tensor *mapped(mapping *call, const opdock_tensor *tensor) {
    if (!tensor) return NULL;
    int64_t bytes = tensor->dtype.bits / 8, low = tensor->byte_offset, high = low + bytes;
    for (int dim = 0; dim < tensor->ndim; dim++) {
        int64_t reach = (tensor->shape[dim] - 1) * tensor->strides[dim] * bytes;
        *(reach < 0 ? &low : &high) += reach;
    }
    if (low < 0) abort();
    opdock_tensor *copy = &call->tensors[call->tensor_count];
    *copy = *tensor;
    copy->data = range(tensor->data, low, high - low) - low;
    call->has_f64 |= type_of(tensor->dtype) == F64;
    return call->items[call->tensor_count++] = copy;
}

static const opdock_list *all_mapped(mapping *call, const opdock_list *tensors) {
    opdock_list *copy = &call->lists[call->list_count++];
    *copy = (opdock_list){sizeof *copy, tensors->count, call->items + call->tensor_count};
    for (int64_t index = 0; index < tensors->count; index++) mapped(call, tensor_at(tensors, index));
    return copy;
}

static opdock_status run(opdock_kernel_fn kernel, const opdock_call *call, const mapping *tensors, const void *args) {
    if (tensors->has_f64 && !HAS_F64) return host->fail(OPDOCK_UNSUPPORTED, NAME " has no f64");
    return kernel(NULL, call, args);
}

static int is_narrow(const opdock_instruction *step) { return widened(type_of(step->dtype)) != type_of(step->dtype); }

static int is_load_and_store(const opdock_program *program) { return program->count == 2 && program->inputs == 1; }

// The forms in the comment of OPDOCK_KERNEL_SINGLE_STEPS.
static int is_single_step(const opdock_program *program) {
    if (is_load_and_store(program)) return 1;
    if (program->outputs != 1 || program->count != program->inputs + 2) return 0;
    const opdock_instruction *loads = program->instructions, *step = loads + program->inputs, *last = step + 1;
    if (last->operands[0] != program->inputs || is_narrow(step) || step->opcode == OPDOCK_OPCODE_CONSTANT) return 0;
    if (step->opcode == OPDOCK_OPCODE_CAST) {
        return program->inputs == 1 && widened(type_of(loads->dtype)) != type_of(step->dtype);
    }
    for (int operand = 0; operand < 3; operand++) {
        int is_given = operand < program->inputs;
        if (step->operands[operand] != (is_given ? operand : 0) || (is_given && is_narrow(&loads[operand]))) return 0;
    }
    return program->inputs <= 3 && !is_narrow(last);
}

// A single element may lie anywhere, as the temporaries that hold scalars do.
static int starts_at_odd_element(const opdock_tensor *tensor) {
    const int is_one_element = tensor->ndim == 1 && tensor->shape[0] == 1;
    return !is_one_element && tensor->byte_offset / (tensor->dtype.bits / 8) % 2;
}

static int is_row_major(const opdock_tensor *matrices) {
    return !matrices || (matrices->strides[2] == matrices->shape[3] && matrices->strides[3] == 1);
}

static opdock_status check_limits(const opdock_program *program, const opdock_list *outputs) {
    // The longest single step is a select.
    if (program->count > 5) return host->fail(OPDOCK_UNSUPPORTED, "out of registers");
    for (int64_t index = 0; index < outputs->count; index++) {
        if (starts_at_odd_element(tensor_at(outputs, index))) return host->fail(OPDOCK_UNSUPPORTED, "an odd output");
    }
    return OPDOCK_OK;
}

static opdock_status check(const opdock_program *program, const opdock_list *outputs, int has_the_form) {
    if (program->opcodes & ~(uint64_t)OPDOCK_OPCODES_BASIC) return host->fail(OPDOCK_INTERNAL, "given a later opcode");
    if (program->count > OPDOCK_MAX_INSTRUCTIONS) return host->fail(OPDOCK_INTERNAL, "given too long a program");
    if (!has_the_form && !WHOLE_PROGRAMS) return host->fail(OPDOCK_INTERNAL, "given more than a single step");
    return LIMITED ? check_limits(program, outputs) : OPDOCK_OK;
}

static opdock_status map(void *user, const opdock_call *call, const void *slots) {
    (void)user;
    opdock_map_args args = *(const opdock_map_args *)slots;
    opdock_status status = check(args.program, args.outputs, is_single_step(args.program));
    mapping tensors = {.has_f64 = (args.program->flags & OPDOCK_PROGRAM_USES_F64) != 0};
    args.inputs = all_mapped(&tensors, args.inputs);
    args.outputs = all_mapped(&tensors, args.outputs);
    return status != OPDOCK_OK ? status : run(reference_map, call, &tensors, &args);
}

static opdock_status map_reduce(void *user, const opdock_call *call, const void *slots) {
    (void)user;
    opdock_map_reduce_args args = *(const opdock_map_reduce_args *)slots;
    opdock_status status = check(args.program, args.outputs, is_load_and_store(args.program));
    mapping tensors = {.has_f64 = (args.program->flags & OPDOCK_PROGRAM_USES_F64) != 0};
    args.positions = mapped(&tensors, args.positions);
    args.outputs = all_mapped(&tensors, args.outputs);
    args.inputs = all_mapped(&tensors, args.inputs);
    return status != OPDOCK_OK ? status : run(reference_map_reduce, call, &tensors, &args);
}

static opdock_status matmul(void *user, const opdock_call *call, const void *slots) {
    (void)user;
    opdock_matmul_args args = *(const opdock_matmul_args *)slots;
    const int are_row_major =
        is_row_major(args.a) && is_row_major(args.b) && is_row_major(args.c) && is_row_major(args.output);
    if (LIMITED && !are_row_major) return host->fail(OPDOCK_UNSUPPORTED, "only row-major matrices");
    mapping tensors = {0};
    args.a = mapped(&tensors, args.a);
    args.b = mapped(&tensors, args.b);
    args.c = mapped(&tensors, args.c);
    args.output = mapped(&tensors, args.output);
    return run(reference_matmul, call, &tensors, &args);
}

static opdock_status gather(void *user, const opdock_call *call, const void *slots) {
    (void)user;
    opdock_gather_args args = *(const opdock_gather_args *)slots;
    mapping tensors = {0};
    args.input = mapped(&tensors, args.input);
    args.indices = all_mapped(&tensors, args.indices);
    args.output = mapped(&tensors, args.output);
    return run(reference_gather, call, &tensors, &args);
}

static opdock_status scatter(void *user, const opdock_call *call, const void *slots) {
    (void)user;
    opdock_scatter_args args = *(const opdock_scatter_args *)slots;
    mapping tensors = {0};
    args.input = mapped(&tensors, args.input);
    args.indices = all_mapped(&tensors, args.indices);
    args.output = mapped(&tensors, args.output);
    return run(reference_scatter, call, &tensors, &args);
}

opdock_status opdock_adapter_init(const opdock_host *library, opdock_registrar *registrar) {
    const uint64_t flags = WHOLE_PROGRAMS ? 0 : OPDOCK_KERNEL_SINGLE_STEPS;
    // An `opcodes` of 0 means the basic ones.
    opdock_kernel_desc kernels[] = {
        {.op = "map", .run = map, .args_size = sizeof(opdock_map_args), .flags = flags},
        {.op = "map_reduce", .run = map_reduce, .args_size = sizeof(opdock_map_reduce_args), .flags = flags},
        {.op = "matmul", .run = matmul, .args_size = sizeof(opdock_matmul_args)},
        {.op = "gather", .run = gather, .args_size = sizeof(opdock_gather_args)},
        {.op = "scatter", .run = scatter, .args_size = sizeof(opdock_scatter_args)},
    };
    opdock_status status = register_device(library, registrar);
    // A library of version 1.0 does not know the primitives.
    if (library->abi_minor < 1) return status;
    for (size_t index = 0; index < sizeof kernels / sizeof *kernels && status == OPDOCK_OK; index++) {
        kernels[index].struct_size = sizeof *kernels;
        kernels[index].device_kind = NAME;
        status = host->kernel_register(registrar, &kernels[index]);
    }
    return status;
}
