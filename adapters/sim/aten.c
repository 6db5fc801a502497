// A few of PyTorch's operators, in f32. Defining an operator under torch's name is all it takes to take it over:
// `opdock.device.kernel_schema(name)` prints the schema, and docs/pytorch-device.md explains it.

#include "sim.h"

static opdock_status decline(void) { return sim_host->fail(OPDOCK_UNSUPPORTED, "sim computes only in f32"); }

// Pointwise operators. Their inputs arrive broadcast to the shape of the result.

typedef struct pointwise_job {
    float (*function)(float first, float second, float constant);
    sim_tensor first, second, result;
    float constant;
} pointwise_job;

static void run_pointwise(void *payload) {
    pointwise_job *job = payload;
    for (int64_t index = 0, count = sim_tensor_count(&job->result); index < count; index++) {
        float first = job->first.data ? *sim_f32_at(&job->first, index) : 0;
        float second = job->second.data ? *sim_f32_at(&job->second, index) : 0;
        *sim_f32_at(&job->result, index) = job->function(first, second, job->constant);
    }
}

// `first`, `second` and `constant` may be NULL.
static opdock_status pointwise(const opdock_call *call, float (*function)(float, float, float),
                               const opdock_tensor *first, const opdock_tensor *second, const opdock_scalar *constant,
                               const opdock_tensor *result) {
    if (!sim_is_f32(first) || !sim_is_f32(second) || !sim_is_f32(result)) return decline();
    if (constant && constant->kind == OPDOCK_SCALAR_COMPLEX) return decline();
    pointwise_job job = {function, sim_tensor_from(first), sim_tensor_from(second), sim_tensor_from(result), 0};
    if (constant) job.constant = constant->kind == OPDOCK_SCALAR_REAL ? constant->real : (double)constant->integer;
    return sim_queue(call->device_user, call->stream, run_pointwise, &job, sizeof job);
}

// Torch turns `a + b` and `a += b` into this `out` variant, so one kernel serves all three.
#define ADD_SCHEMA "aten::add.out(tensor self, tensor other, scalar alpha, out tensor out aliases self|other)"

typedef struct add_args {
    uint64_t struct_size;
    const opdock_tensor *self, *other;
    const opdock_scalar *alpha;
    const opdock_tensor *out;
} add_args;

static float scaled_sum(float self, float other, float alpha) { return self + alpha * other; }

static opdock_status add(void *user, const opdock_call *call, const void *slots) {
    (void)user;
    const add_args *args = slots;
    return pointwise(call, scaled_sum, args->self, args->other, args->alpha, args->out);
}

// What torch returns comes last, already shaped.
#define RELU_SCHEMA "aten::relu(tensor self, out tensor result)"

typedef struct unary_args {
    uint64_t struct_size;
    const opdock_tensor *self, *result;
} unary_args;

static float rectified(float self, float unused, float floor) {
    (void)unused;
    return self < floor ? floor : self;
}

static opdock_status relu(void *user, const opdock_call *call, const void *slots) {
    (void)user;
    const unary_args *args = slots;
    return pointwise(call, rectified, args->self, NULL, NULL, args->result);
}

// In place.
#define FILL_SCHEMA "aten::fill_.Scalar(inout tensor self, scalar value)"

typedef struct fill_args {
    uint64_t struct_size;
    const opdock_tensor *self;
    const opdock_scalar *value;
} fill_args;

static float only_constant(float first, float second, float value) {
    (void)first, (void)second;
    return value;
}

static opdock_status fill(void *user, const opdock_call *call, const void *slots) {
    (void)user;
    const fill_args *args = slots;
    return pointwise(call, only_constant, NULL, NULL, args->value, args->self);
}

// Matrix product.

#define MM_SCHEMA "aten::mm.out(tensor self, tensor mat2, out tensor out)"

typedef struct mm_args {
    uint64_t struct_size;
    const opdock_tensor *self, *mat2, *out;
} mm_args;

typedef struct mm_job {
    sim_tensor left, right, out;
} mm_job;

static float *matrix_at(const sim_tensor *matrix, int64_t row, int64_t column) {
    return (float *)matrix->data + row * matrix->strides[0] + column * matrix->strides[1];
}

static void run_mm(void *payload) {
    mm_job *job = payload;
    for (int64_t row = 0; row < job->out.shape[0]; row++) {
        for (int64_t column = 0; column < job->out.shape[1]; column++) {
            double sum = 0;
            for (int64_t inner = 0; inner < job->left.shape[1]; inner++) {
                sum += (double)*matrix_at(&job->left, row, inner) * *matrix_at(&job->right, inner, column);
            }
            *matrix_at(&job->out, row, column) = (float)sum;
        }
    }
}

static opdock_status mm(void *user, const opdock_call *call, const void *slots) {
    (void)user;
    const mm_args *args = slots;
    if (!sim_is_f32(args->self) || !sim_is_f32(args->mat2) || !sim_is_f32(args->out)) return decline();
    mm_job job = {sim_tensor_from(args->self), sim_tensor_from(args->mat2), sim_tensor_from(args->out)};
    return sim_queue(call->device_user, call->stream, run_mm, &job, sizeof job);
}

// A result whose size depends on the data: count, wait, allocate, then fill in.

#define NONZERO_SCHEMA "aten::nonzero(tensor self, new tensor result)"

typedef struct nonzero_job {
    sim_tensor self;
    int64_t *count, *coordinates;  // either may be NULL
} nonzero_job;

static void run_nonzero(void *payload) {
    nonzero_job *job = payload;
    int64_t found = 0;
    for (int64_t index = 0, count = sim_tensor_count(&job->self); index < count; index++) {
        if (*sim_f32_at(&job->self, index) == 0) continue;
        for (int64_t dim = job->self.ndim - 1, rest = index; job->coordinates && dim >= 0; dim--) {
            job->coordinates[found * job->self.ndim + dim] = rest % job->self.shape[dim];
            rest /= job->self.shape[dim];
        }
        found++;
    }
    if (job->count) *job->count = found;
}

static opdock_status nonzero(void *user, const opdock_call *call, const void *slots) {
    (void)user;
    const unary_args *args = slots;
    if (!sim_is_f32(args->self)) return decline();
    int64_t shape[2] = {0, args->self->ndim}, strides[2];
    nonzero_job job = {sim_tensor_from(args->self), &shape[0], NULL};
    opdock_tensor result;
    opdock_status status = sim_queue(call->device_user, call->stream, run_nonzero, &job, sizeof job);
    if (status == OPDOCK_OK) status = sim_host->context_synchronize(call->context);
    if (status != OPDOCK_OK) return status;
    status = sim_host->output_allocate(call->context, 1, OPDOCK_I64, 2, shape, strides, &result);
    if (status != OPDOCK_OK) return status;
    job.count = NULL;
    job.coordinates = sim_address(result.data, result.byte_offset);
    return sim_queue(call->device_user, call->stream, run_nonzero, &job, sizeof job);
}

opdock_status sim_register_aten(opdock_registrar *registrar) {
    static const struct {
        const char *name, *schema;
        opdock_kernel_fn run;
        size_t args_size;
    } operators[] = {
        {"aten::add.out", ADD_SCHEMA, add, sizeof(add_args)},
        {"aten::relu", RELU_SCHEMA, relu, sizeof(unary_args)},
        {"aten::fill_.Scalar", FILL_SCHEMA, fill, sizeof(fill_args)},
        {"aten::mm.out", MM_SCHEMA, mm, sizeof(mm_args)},
        {"aten::nonzero", NONZERO_SCHEMA, nonzero, sizeof(unary_args)},
    };
    opdock_status status = OPDOCK_OK;
    for (size_t i = 0; i < sizeof operators / sizeof *operators && status == OPDOCK_OK; i++) {
        opdock_op_desc desc = {.struct_size = sizeof desc, .schema = operators[i].schema};
        status = sim_host->op_define(registrar, &desc);
        if (status != OPDOCK_OK) break;
        status = sim_register_kernel(registrar, operators[i].name, operators[i].run, operators[i].args_size);
    }
    return status;
}
