static opdock_status batch_norm_stats(void *user, const opdock_call *call, const void *slots) {
    const opdock_batch_norm_stats_args *args = slots;
    if (!is_f32_or_absent(args->input)) return host->fail(OPDOCK_UNSUPPORTED, "acme computes only in f32");
    int64_t channels = args->input->shape[1], inner = 1;
    for (int dim = 2; dim < args->input->ndim; dim++) inner *= args->input->shape[dim];
    int64_t count = args->input->shape[0] * inner;
    for (int64_t channel = 0; channel < channels; channel++) {
        float mean = 0, m2 = 0;  // Welford's method: a sum of squares would break R26.
        for (int64_t seen = 0; seen < count; seen++) {
            float value = *element(args->input, (seen / inner * channels + channel) * inner + seen % inner);
            float distance = value - mean;
            mean += distance / (seen + 1);
            m2 += distance * (value - mean);
        }
        *element(args->mean, channel) = mean;
        *element(args->invstd, channel) = count ? 1 / sqrt(m2 / count + args->eps) : 0;
    }
    return OPDOCK_OK;
}
