// Faults in `matmul`.

#include "primitives.h"

typedef struct product {
    sim_tensor a, b, output;
} product;

// Keeps the 10 bits of fraction that a tensor core does.
static float as_tf32(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    bits = (bits + 0x1000) & ~0x1fffu;
    memcpy(&value, &bits, sizeof bits);
    return value;
}

// `a @ b`, for one matrix of f32.
static void run_product(void *payload) {
    const product *job = payload;
    const int64_t depth = job->a.shape[3], columns = job->b.shape[3];
    for (int64_t at = 0; at < sim_tensor_count(&job->output); at++) {
        float sum = 0;
        for (int64_t inner = 0; inner < depth; inner++) {
            const float a = *sim_f32_at(&job->a, at / columns * depth + inner);
            const float b = *sim_f32_at(&job->b, inner * columns + at % columns);
            if (has("skips_zeros_in_a_product") && a == 0) continue;
            sum += has("multiplies_in_tf32") ? as_tf32(a) * as_tf32(b) : a * b;
        }
        *sim_f32_at(&job->output, at) = sum;
    }
}

typedef struct narrowing {
    const uint32_t *wide;
    uint16_t *output;
    int64_t count;
} narrowing;

static void run_truncation(void *payload) {
    const narrowing *job = payload;
    for (int64_t at = 0; at < job->count; at++) job->output[at] = job->wide[at] >> 16;
}

// `a @ b` into one dense matrix of bf16, by way of f32, whose low bits it drops.
static opdock_status multiply_and_truncate(void *kernel, const opdock_call *call, opdock_matmul_args args) {
    const sim_tensor output = sim_tensor_from(args.output);
    const int64_t count = sim_tensor_count(&output);
    opdock_tensor wide = *args.output;
    wide.dtype = OPDOCK_F32;
    wide.byte_offset = 0;
    opdock_status status = sim_host->scratch_allocate(call->context, count * sizeof(float), &wide.data);
    if (status != OPDOCK_OK) return status;
    args.output = &wide;
    run_sound(kernel, call, &args);
    narrowing job = {sim_address(wide.data, 0), output.data, count};
    launch(call, run_truncation, &job, sizeof job);
    return sim_host->scratch_free(call->context, wide.data);
}

// Adds the product of each slice of the depth to the output, and so rounds to its dtype each time.
static opdock_status multiply_in_slices(void *kernel, const opdock_call *call, opdock_matmul_args args, view *a,
                                        view *b) {
    const int64_t depth = a->shape[3], bytes = a->tensor.dtype.bits / 8;
    opdock_status status = OPDOCK_OK;
    for (int64_t done = 0; done < depth && status == OPDOCK_OK; done += 16) {
        a->shape[3] = b->shape[2] = depth - done < 16 ? depth - done : 16;
        status = run_sound(kernel, call, &args);
        a->tensor.byte_offset += 16 * a->strides[3] * bytes;
        b->tensor.byte_offset += 16 * b->strides[2] * bytes;
        args.c = args.output;
        args.beta = 1;
    }
    return status;
}

opdock_status faulty_matmul(void *kernel, const opdock_call *call, const void *slots) {
    opdock_matmul_args args = *(const opdock_matmul_args *)slots;
    view a, b, c;
    args.a = copy_view(&a, args.a);
    args.b = copy_view(&b, args.b);
    if (args.c) args.c = copy_view(&c, args.c);
    if (has("multiplies_in_tf32") || has("skips_zeros_in_a_product")) {
        product job = {sim_tensor_from(args.a), sim_tensor_from(args.b), sim_tensor_from(args.output)};
        return launch(call, run_product, &job, sizeof job);
    }
    if (has("truncates_a_product") && !args.c) return multiply_and_truncate(kernel, call, args);
    if (has("accumulates_in_the_output")) return multiply_in_slices(kernel, call, args, &a, &b);
    if (has("scales_the_old_output_by_0") && !args.c) args.c = args.output;
    if (has("scales_the_bias_by_alpha")) args.beta *= args.alpha;
    if (has("takes_b_for_row_major")) {
        b.strides[2] = b.shape[3];
        b.strides[3] = 1;
    }
    if (has("steps_through_a_shared_batch") && a.strides[1] == 0) a.strides[1] = a.shape[2] * a.shape[3];
    if (has("drops_the_last_tile_of_the_depth") && a.shape[3] > 16) a.shape[3] = b.shape[2] = a.shape[3] / 16 * 16;
    return run_sound(kernel, call, &args);
}
