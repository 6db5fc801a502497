// The element at `index` in row-major order, whatever the strides.
static float *f32_at(const opdock_tensor *tensor, int64_t index) {
    float *address = (float *)((char *)tensor->data + tensor->byte_offset);
    for (int dim = tensor->ndim - 1; dim >= 0; index /= tensor->shape[dim--]) {
        address += index % tensor->shape[dim] * tensor->strides[dim];
    }
    return address;
}

static opdock_status batch_norm_stats(void *user, const opdock_call *call, const void *slots) {
    const opdock_batch_norm_stats_args *args = slots;
    if (!opdock_dtype_equal(args->input->dtype, OPDOCK_F32)) return host->fail(OPDOCK_UNSUPPORTED, "only in f32");
    int64_t channels = args->input->shape[1], inner = 1;
    for (int dim = 2; dim < args->input->ndim; dim++) inner *= args->input->shape[dim];
    int64_t count = args->input->shape[0] * inner;
    for (int64_t channel = 0; channel < channels; channel++) {
        float mean = 0, m2 = 0;  // Welford's method: a sum of squares would break R26.
        for (int64_t seen = 0; seen < count; seen++) {
            float value = *f32_at(args->input, (seen / inner * channels + channel) * inner + seen % inner);
            float distance = value - mean;
            mean += distance / (seen + 1);
            m2 += distance * (value - mean);
        }
        *f32_at(args->mean, channel) = mean;
        *f32_at(args->invstd, channel) = count ? 1 / sqrt(m2 / count + args->eps) : 0;
    }
    return OPDOCK_OK;
}
