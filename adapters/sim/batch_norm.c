// Three of the batch-norm operators, in f32. The library computes the other operators and dtypes in another way.

#include <math.h>

#include "sim.h"

static opdock_status decline(void) { return sim_host->fail(OPDOCK_UNSUPPORTED, "sim computes only in f32"); }

// The part of `data` that belongs to one channel.
static sim_tensor channel_of(const sim_tensor *data, int64_t channel) {
    sim_tensor part = *data;
    part.shape[1] = 1;
    if (part.data) part.data = (float *)part.data + channel * part.strides[1];
    return part;
}

static double parameter_or(const sim_tensor *parameter, int64_t channel, double absent) {
    return parameter->data ? *sim_f32_at(parameter, channel) : absent;
}

typedef struct stats_job {
    sim_tensor input, mean, invstd;
    double eps;
} stats_job;

static void run_stats(void *payload) {
    stats_job *job = payload;
    for (int64_t channel = 0; channel < job->input.shape[1]; channel++) {
        sim_tensor input = channel_of(&job->input, channel);
        int64_t count = sim_tensor_count(&input);
        // Two passes: a sum of squares would lose a small variance around a large mean.
        double sum = 0, squares = 0;
        for (int64_t index = 0; index < count; index++) sum += *sim_f32_at(&input, index);
        double mean = count ? sum / (double)count : 0;
        for (int64_t index = 0; index < count; index++) {
            double distance = *sim_f32_at(&input, index) - mean;
            squares += distance * distance;
        }
        *sim_f32_at(&job->mean, channel) = (float)mean;
        *sim_f32_at(&job->invstd, channel) = count ? (float)(1 / sqrt(squares / (double)count + job->eps)) : 0;
    }
}

static opdock_status stats(void *user, const opdock_call *call, const void *slots) {
    (void)user;
    const opdock_batch_norm_stats_args *args = slots;
    if (!sim_is_f32(args->input)) return decline();
    stats_job job = {
        sim_tensor_from(args->input), sim_tensor_from(args->mean), sim_tensor_from(args->invstd), args->eps};
    return sim_queue(call->device_user, call->stream, run_stats, &job, sizeof job);
}

typedef struct elemt_job {
    sim_tensor input, weight, bias, mean, invstd, output;
} elemt_job;

static void run_elemt(void *payload) {
    elemt_job *job = payload;
    for (int64_t channel = 0; channel < job->input.shape[1]; channel++) {
        sim_tensor input = channel_of(&job->input, channel);
        sim_tensor output = channel_of(&job->output, channel);
        double mean = *sim_f32_at(&job->mean, channel);
        double bias = parameter_or(&job->bias, channel, 0);
        double scale = parameter_or(&job->weight, channel, 1) * *sim_f32_at(&job->invstd, channel);
        for (int64_t index = 0, count = sim_tensor_count(&input); index < count; index++) {
            *sim_f32_at(&output, index) = (float)((*sim_f32_at(&input, index) - mean) * scale + bias);
        }
    }
}

static opdock_status elemt(void *user, const opdock_call *call, const void *slots) {
    (void)user;
    const opdock_batch_norm_elemt_args *args = slots;
    if (!sim_is_f32(args->input) || !sim_is_f32(args->weight) || !sim_is_f32(args->bias)) return decline();
    elemt_job job = {sim_tensor_from(args->input), sim_tensor_from(args->weight), sim_tensor_from(args->bias),
                     sim_tensor_from(args->mean),  sim_tensor_from(args->invstd), sim_tensor_from(args->output)};
    return sim_queue(call->device_user, call->stream, run_elemt, &job, sizeof job);
}

typedef struct backward_elemt_job {
    sim_tensor grad_output, input, mean, invstd, weight, sum_dy, sum_dy_xmu, counts, grad_input;
} backward_elemt_job;

static void run_backward_elemt(void *payload) {
    backward_elemt_job *job = payload;
    double total = 0;
    for (int64_t rank = 0; rank < job->counts.shape[0]; rank++) {
        total += (double)((int64_t *)job->counts.data)[rank * job->counts.strides[0]];
    }
    for (int64_t channel = 0; channel < job->input.shape[1]; channel++) {
        sim_tensor input = channel_of(&job->input, channel);
        sim_tensor grad_output = channel_of(&job->grad_output, channel);
        sim_tensor grad_input = channel_of(&job->grad_input, channel);
        double mean = *sim_f32_at(&job->mean, channel);
        double invstd = *sim_f32_at(&job->invstd, channel);
        double mean_dy = *sim_f32_at(&job->sum_dy, channel) / total;
        double slope = invstd * invstd * *sim_f32_at(&job->sum_dy_xmu, channel) / total;
        double scale = parameter_or(&job->weight, channel, 1) * invstd;
        for (int64_t index = 0, count = sim_tensor_count(&input); index < count; index++) {
            double centred = *sim_f32_at(&input, index) - mean;
            double dy = *sim_f32_at(&grad_output, index);
            *sim_f32_at(&grad_input, index) = (float)((dy - mean_dy - centred * slope) * scale);
        }
    }
}

static opdock_status backward_elemt(void *user, const opdock_call *call, const void *slots) {
    (void)user;
    const opdock_batch_norm_backward_elemt_args *args = slots;
    if (!sim_is_f32(args->input) || !sim_is_f32(args->weight)) return decline();
    backward_elemt_job job = {
        sim_tensor_from(args->grad_output), sim_tensor_from(args->input),  sim_tensor_from(args->mean),
        sim_tensor_from(args->invstd),      sim_tensor_from(args->weight), sim_tensor_from(args->sum_dy),
        sim_tensor_from(args->sum_dy_xmu),  sim_tensor_from(args->counts), sim_tensor_from(args->grad_input)};
    return sim_queue(call->device_user, call->stream, run_backward_elemt, &job, sizeof job);
}

opdock_status sim_register_batch_norm(opdock_registrar *registrar) {
    // The host remembers a refused registration and fails the adapter for it, so only the last status is returned.
    sim_register_kernel(registrar, "batch_norm_stats", stats, sizeof(opdock_batch_norm_stats_args));
    sim_register_kernel(registrar, "batch_norm_elemt", elemt, sizeof(opdock_batch_norm_elemt_args));
    return sim_register_kernel(registrar, "batch_norm_backward_elemt", backward_elemt,
                               sizeof(opdock_batch_norm_backward_elemt_args));
}
