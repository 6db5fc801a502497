// A device in host memory with a few kernels for torch's operators. ACME_FAULT names the mistake that they make.

#include <opdock_adapter.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const opdock_host *host;

static int has_fault(const char *name) { return getenv("ACME_FAULT") && strcmp(getenv("ACME_FAULT"), name) == 0; }

static int is_f32(const opdock_tensor *tensor) { return opdock_dtype_equal(tensor->dtype, OPDOCK_F32); }
static int is_f64(const opdock_tensor *tensor) { return opdock_dtype_equal(tensor->dtype, OPDOCK_F64); }

static int64_t count_of(const opdock_tensor *tensor) {
    int64_t count = 1;
    for (int dim = 0; dim < tensor->ndim; dim++) count *= tensor->shape[dim];
    return count;
}

static void *element(const opdock_tensor *tensor, int64_t index) {
    int64_t offset = 0, rest = index;
    for (int dim = tensor->ndim - 1; dim >= 0; rest /= tensor->shape[dim--]) {
        offset += rest % tensor->shape[dim] * tensor->strides[dim];
    }
    if (has_fault("ignores_gaps") && offset > index) offset = index;
    return (char *)tensor->data + tensor->byte_offset + offset * (tensor->dtype.bits / 8);
}

static double get(const opdock_tensor *tensor, int64_t index) {
    if (is_f32(tensor)) return *(float *)element(tensor, index);
    const double value = *(double *)element(tensor, index);
    return has_fault("narrow_f64") ? (float)value : value;
}

static void set(const opdock_tensor *tensor, int64_t index, double value) {
    if (is_f32(tensor)) *(float *)element(tensor, index) = (float)value;
    else *(double *)element(tensor, index) = value;
}

typedef struct {
    uint64_t size;
    const opdock_tensor *self, *out;
} neg_args;

static opdock_status neg(void *user, const opdock_call *call, const void *slots) {
    (void)user, (void)call;
    const neg_args *args = slots;
    if (!is_f32(args->self) && !is_f64(args->self)) return host->fail(OPDOCK_UNSUPPORTED, "only f32 and f64");
    if (is_f64(args->self) && has_fault("crashes")) raise(SIGSEGV);
    if (is_f64(args->self) && has_fault("hangs")) pause();
    if (is_f64(args->self) && has_fault("fails")) return host->fail(OPDOCK_DEVICE_ERROR, "<the chip> said \x01");
    for (int64_t index = 0; index < count_of(args->out); index++) set(args->out, index, -get(args->self, index));
    return OPDOCK_OK;
}

typedef struct {
    uint64_t size;
    const opdock_tensor *grad_output, *output, *grad_input;
} tanh_backward_args;

static opdock_status tanh_backward(void *user, const opdock_call *call, const void *slots) {
    (void)user, (void)call;
    const tanh_backward_args *args = slots;
    if (!is_f32(args->output) || !is_f32(args->grad_output)) return host->fail(OPDOCK_UNSUPPORTED, "only f32");
    for (int64_t index = 0; index < count_of(args->grad_input); index++) {
        const double output = get(args->output, index);
        const double slope = has_fault("wrong_gradient") ? 1 - output : 1 - output * output;
        set(args->grad_input, index, get(args->grad_output, index) * slope);
    }
    return OPDOCK_OK;
}

static opdock_status allocate(void *user, uint64_t bytes, uint64_t alignment, int32_t memory, void *stream, void **out) {
    (void)user, (void)memory, (void)stream;
    return posix_memalign(out, alignment, bytes) ? host->fail(OPDOCK_OUT_OF_MEMORY, "no memory") : OPDOCK_OK;
}

static opdock_status release(void *user, void *base, int32_t memory, void *stream) {
    (void)user, (void)memory, (void)stream;
    free(base);
    return OPDOCK_OK;
}

static opdock_status copy(void *user, void *to, uint64_t to_offset, const void *from, uint64_t from_offset,
                          uint64_t bytes, int32_t direction, void *stream) {
    (void)user, (void)direction, (void)stream;
    memmove((char *)to + to_offset, (const char *)from + from_offset, bytes);
    return OPDOCK_OK;
}

static void add_kernel(opdock_registrar *registrar, const char *name, const char *schema, opdock_kernel_fn run,
                       uint64_t args_size) {
    const opdock_op_desc op = {.struct_size = sizeof op, .schema = schema};
    const opdock_kernel_desc kernel = {
        .struct_size = sizeof kernel, .op = name, .device_kind = "acme", .run = run, .args_size = args_size};
    host->op_define(registrar, &op);
    host->kernel_register(registrar, &kernel);
}

// The library remembers a refused step, so their statuses need no check.
opdock_status opdock_adapter_init(const opdock_host *library, opdock_registrar *registrar) {
    host = library;
    host->adapter_declare(registrar, OPDOCK_ABI_MAJOR, OPDOCK_ABI_MINOR, "acme");
    const opdock_device_desc device = {
        .struct_size = sizeof device, .kind = "acme", .allocate = allocate, .free = release, .copy = copy};
    add_kernel(registrar, "aten::neg.out", "aten::neg.out(tensor self, out tensor out aliases self)", neg,
               sizeof(neg_args));
    add_kernel(registrar, "aten::tanh_backward.grad_input",
               "aten::tanh_backward.grad_input(tensor grad_output, tensor output, out tensor grad_input)",
               tanh_backward, sizeof(tanh_backward_args));
    return host->device_register(registrar, &device);
}
