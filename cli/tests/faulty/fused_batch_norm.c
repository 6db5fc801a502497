// Faults of fused batch-norm kernels. Without one they are plain f32 code, which the tolerances must admit.

#include "faulty.h"

static opdock_status decline(void) { return sim_host->fail(OPDOCK_UNSUPPORTED, "only f32"); }

// A call's data as `[N, C, S]`, and its mask.
typedef struct bit_mask {
    sim_tensor bytes;
    int64_t rows, channels, positions;
} bit_mask;

static bit_mask mask_of(const opdock_tensor *input, const opdock_tensor *bytes) {
    bit_mask mask = {sim_tensor_from(bytes), input->shape[0], input->shape[1], 1};
    for (int dim = 2; dim < input->ndim; dim++) mask.positions *= input->shape[dim];
    if (has("assumes_a_dense_mask") && mask.bytes.strides[1] != 1) mask.bytes.strides[2] = 1;
    return mask;
}

// The byte of the element at a row-major index. `bit` is its bit in that byte.
static uint8_t *locate(const bit_mask *mask, int64_t index, int *bit) {
    int64_t position = index % mask->positions, channel = index / mask->positions % mask->channels;
    int64_t row = index / mask->positions / mask->channels;
    int packs_channels = mask->bytes.shape[1] == (mask->channels + 7) / 8 && mask->bytes.shape[2] == mask->positions;
    int64_t *packed = packs_channels ? &channel : &position;
    *bit = (int)(has("counts_bits_from_the_top") ? 7 - *packed % 8 : *packed % 8);
    *packed /= 8;
    const int64_t *strides = mask->bytes.strides;
    return (uint8_t *)mask->bytes.data + row * strides[0] + channel * strides[1] + position * strides[2];
}

static float value_or(const sim_tensor *tensor, int64_t index, float absent) {
    return tensor->data ? *sim_f32_at(tensor, index) : absent;
}

typedef struct elemt_job {
    sim_tensor input, residual, weight, bias, mean, invstd, output;
    bit_mask mask;
} elemt_job;

static void run_elemt(void *payload) {
    elemt_job *job = payload;
    int bit;
    for (int64_t index = 0, count = sim_tensor_count(&job->input); index < count; index++) {
        int64_t channel = index / job->mask.positions % job->mask.channels;
        float scale = value_or(&job->weight, channel, 1) * *sim_f32_at(&job->invstd, channel);
        float shift = value_or(&job->bias, channel, 0) - *sim_f32_at(&job->mean, channel) * scale;
        float residual = value_or(&job->residual, index, 0), late = has("adds_the_residual_after_relu") ? residual : 0;
        float sum = *sim_f32_at(&job->input, index) * scale + shift + (residual - late);
        int is_kept = has("drops_nan_in_relu") ? sum > 0 : !(sum <= 0);
        if (has("passes_the_gradient_at_zero") && sum == 0) is_kept = 1;
        *sim_f32_at(&job->output, index) = (is_kept ? sum : 0) + late;
        if (!job->mask.bytes.data) continue;
        uint8_t *byte = locate(&job->mask, index, &bit);
        if (bit == 0) *byte = has("leaves_unused_bits_set") ? 0xff : 0;
        *byte = (uint8_t)((*byte & ~(1 << bit)) | is_kept << bit);
    }
}

static opdock_status elemt(void *user, const opdock_call *call, const void *slots) {
    const opdock_fused_batch_norm_elemt_args *args = slots;
    if (!sim_is_f32(args->input) || !sim_is_f32(args->weight) || !sim_is_f32(args->bias)) return decline();
    elemt_job job = {sim_tensor_from(args->input),  sim_tensor_from(args->residual), sim_tensor_from(args->weight),
                     sim_tensor_from(args->bias),   sim_tensor_from(args->mean),     sim_tensor_from(args->invstd),
                     sim_tensor_from(args->output), mask_of(args->input, args->mask)};
    return launch(call, run_elemt, &job, sizeof job);
}

typedef struct reduce_job {
    sim_tensor grad_output, input, mean, invstd, sum_dy, sum_dy_xmu, grad_weight, grad_bias;
    bit_mask mask;
} reduce_job;

static float masked_gradient(const reduce_job *job, int64_t index) {
    int bit;
    const uint8_t *byte = locate(&job->mask, index, &bit);
    int is_kept = *byte >> bit & 1;
    float gradient = *sim_f32_at(&job->grad_output, index);
    if (has("multiplies_by_the_mask")) return gradient * (float)is_kept;
    return is_kept ? gradient : 0;
}

static void store(const sim_tensor *optional, int64_t channel, float value) {
    if (optional->data) *sim_f32_at(optional, channel) = value;
}

static void run_reduce(void *payload) {
    reduce_job *job = payload;
    int64_t channels = job->mask.channels, positions = job->mask.positions;
    for (int64_t channel = 0; channel < channels; channel++) {
        float sum = 0, products = 0;
        for (int64_t seen = 0; seen < job->mask.rows * positions; seen++) {
            int64_t index = (seen / positions * channels + channel) * positions + seen % positions;
            float gradient = masked_gradient(job, index);
            sum += gradient;
            products += gradient * (*sim_f32_at(&job->input, index) - *sim_f32_at(&job->mean, channel));
        }
        store(&job->sum_dy, channel, sum);
        store(&job->sum_dy_xmu, channel, products);
        store(&job->grad_weight, channel, products * *sim_f32_at(&job->invstd, channel));
        store(&job->grad_bias, channel, sum);
    }
}

static opdock_status reduce(void *user, const opdock_call *call, const void *slots) {
    const opdock_fused_batch_norm_backward_reduce_args *args = slots;
    if (!sim_is_f32(args->input) || !sim_is_f32(args->grad_weight) || !sim_is_f32(args->grad_bias)) return decline();
    reduce_job job = {
        sim_tensor_from(args->grad_output), sim_tensor_from(args->input),     sim_tensor_from(args->mean),
        sim_tensor_from(args->invstd),      sim_tensor_from(args->sum_dy),    sim_tensor_from(args->sum_dy_xmu),
        sim_tensor_from(args->grad_weight), sim_tensor_from(args->grad_bias), mask_of(args->input, args->mask)};
    return launch(call, run_reduce, &job, sizeof job);
}

void register_fused_batch_norm(opdock_registrar *registrar) {
    sim_register_kernel(registrar, "fused_batch_norm_elemt", elemt, sizeof(opdock_fused_batch_norm_elemt_args));
    sim_register_kernel(registrar, "fused_batch_norm_backward_reduce", reduce,
                        sizeof(opdock_fused_batch_norm_backward_reduce_args));
}
